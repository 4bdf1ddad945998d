"""Estimates over seeds, as Agarwal et al. (2021) recommend them for a handful of runs."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import combinations

import numpy as np
from scipy import stats

RESAMPLES = 9999
ENDS = [249, 9749]  # the 250th and the 9,750th of them bound the middle 95%
MOST_SPLITS = 200_000  # enough for ten seeds a side

Tasks = Sequence[np.ndarray]  # for each task, the scores of its seeds


def interquartile_mean(samples: np.ndarray, axis: int = 0) -> np.ndarray:
    """The mean without the lowest and the highest quarter; the plain mean below four samples."""
    return stats.trim_mean(samples, 0.25, axis=axis)


def bootstrap_interval(samples: np.ndarray) -> np.ndarray:
    """The 95% percentile interval of the interquartile mean of [seeds, ...], as [2, ...].

    Every call draws the same ranks, so a curve's band ends in the interval of its last values.
    """
    return _interval(np.sort(samples, 0).T @ _resampled_weights(len(samples)).T)


def pooled_interquartile_mean(tasks: Tasks) -> tuple[float, float, float]:
    """Over the runs of all tasks, with its interval. Each task weighs the same."""
    scores = np.concatenate(tasks)
    order, counts = scores.argsort(), _resampled_counts(tasks, seed=0)
    shares = np.hstack([one / len(one.T) / len(tasks) for one in counts])
    return _with_interval(_middle_half(shares[:, order]) @ scores[order])


def probability_of_improvement(tasks: Tasks, others: Tasks) -> tuple[float, float, float]:
    """The mean over the tasks of `chance_of_beating`, with its interval."""
    chances = []
    counts = _resampled_counts(tasks, seed=0), _resampled_counts(others, seed=1)
    for ours, theirs, our_counts, their_counts in zip(tasks, others, *counts, strict=True):
        wins = (1 + np.sign(np.subtract.outer(ours, theirs))) / 2
        chances.append((our_counts @ wins * their_counts).sum(-1) / wins.size)
    return _with_interval(np.mean(chances, axis=0))


def performance_profile(tasks: Tasks, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share of a task's runs above each threshold, averaged over the tasks, and its band."""
    pairs = zip(tasks, _resampled_counts(tasks, seed=0), strict=True)
    shares = np.mean(
        [(one > thresholds[:, None]) @ counts.T / len(one) for one, counts in pairs], 0
    )
    return shares[:, 0], _interval(shares[:, 1:])


def chance_of_beating(scores: np.ndarray, others: np.ndarray) -> tuple[float, float]:
    """The share of pairs in which a score is the higher, a tie counting half, and its p-value.

    >>> chance_of_beating(np.array([2, 4, 6]), np.array([1, 3]))[0] == 5 / 6
    True
    """
    wins, p_value = stats.mannwhitneyu(scores, others)
    fewer, more = sorted([scores, others], key=len)
    ranks = stats.rankdata(np.concatenate([fewer, more]))
    if np.ptp(ranks) == 0:
        p_value = 1
    elif len(set(ranks)) < len(ranks) and math.comb(len(ranks), len(fewer)) <= MOST_SPLITS:
        # With ties SciPy takes a normal approximation, whose p is too small for few seeds.
        sums = np.array([sum(split) for split in combinations(ranks.tolist(), len(fewer))])
        p_value = min(1, 2 * np.mean(sums >= sums[0]), 2 * np.mean(sums <= sums[0]))
    return float(wins) / (len(scores) * len(others)), float(p_value)


def running_mean(values: np.ndarray, window: int) -> np.ndarray:
    """The mean of each value and those before it, `window` at most.

    >>> running_mean(np.array([1.0, 3.0, 8.0]), 2).tolist()
    [1.0, 2.0, 5.5]
    """
    window = max(1, min(window, len(values)))
    sums = np.convolve(values, np.ones(window))[: len(values)]
    return sums / np.minimum(np.arange(1, len(values) + 1), window)


def _interval(resampled: np.ndarray) -> np.ndarray:
    """[..., RESAMPLES] -> [2, ...]"""
    return np.sort(resampled)[..., ENDS].T


def _with_interval(estimates: np.ndarray) -> tuple[float, float, float]:
    low, high = _interval(estimates[1:]).tolist()
    return float(estimates[0]), low, high


def _resampled_counts(tasks: Tasks, *, seed: int) -> list[np.ndarray]:
    """For each task, how often each run is drawn: [1 + RESAMPLES, runs]. Row 0 is the sample."""
    return _counts_of(tuple(map(len, tasks)), seed)


@lru_cache(maxsize=4)
def _counts_of(sizes: tuple[int, ...], seed: int) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    return [np.vstack([np.ones(n), random.multinomial(n, [1 / n] * n, RESAMPLES)]) for n in sizes]


@cache
def _resampled_weights(seeds: int) -> np.ndarray:
    return _middle_half(_resampled_counts([np.empty(seeds)], seed=0)[0][1:] / seeds)


def _middle_half(shares: np.ndarray) -> np.ndarray:
    """From the shares of sorted values, which sum to 1, to their weights in the trimmed mean."""
    cut = shares.shape[-1] // 4 / shares.shape[-1]
    return np.diff(shares.cumsum(-1).clip(cut, 1 - cut), prepend=cut) / (1 - 2 * cut)
