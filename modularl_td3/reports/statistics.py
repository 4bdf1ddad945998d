"""Estimates over seeds, as Agarwal et al. (2021) recommend them for a handful of runs."""

import numpy as np
from scipy import stats

RESAMPLES = 9999


def interquartile_mean(samples: np.ndarray, axis: int = 0) -> np.ndarray:
    """The mean without the lowest and the highest quarter; the plain mean below four samples."""
    return stats.trim_mean(samples, 0.25, axis=axis)


def bootstrap_interval(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile interval of the interquartile mean of [seeds, ...], for 2+ seeds.

    Every call draws the same seeds, so a curve's band ends in the interval of its last values.
    """
    low, high = stats.bootstrap(
        (samples,),
        interquartile_mean,
        n_resamples=RESAMPLES,
        batch=500,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return low, high


def chance_of_beating(scores: np.ndarray, others: np.ndarray) -> tuple[float, float]:
    """The share of pairs in which a score is the higher, a tie counting half, and its p-value.

    >>> chance_of_beating(np.array([2, 4, 6]), np.array([1, 3]))[0] == 5 / 6
    True
    """
    wins, p_value = stats.mannwhitneyu(scores, others)
    all_tie = np.ptp(np.concatenate([scores, others])) == 0
    return float(wins) / (len(scores) * len(others)), 1.0 if all_tie else float(p_value)


def running_mean(values: np.ndarray, window: int) -> np.ndarray:
    """The mean of each value and those before it, `window` at most.

    >>> running_mean(np.array([1.0, 3.0, 8.0]), 2).tolist()
    [1.0, 2.0, 5.5]
    """
    window = max(1, min(window, len(values)))
    sums = np.convolve(values, np.ones(window))[: len(values)]
    return sums / np.minimum(np.arange(1, len(values) + 1), window)
