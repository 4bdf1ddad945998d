"""Judging a policy from a log alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from scipy import stats
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn import functional as F

from modularl_td3 import checks
from modularl_td3.columns import flat
from modularl_td3.console import muted
from modularl_td3.datasets.fitted_q import CRITICS, FittedQ
from modularl_td3.datasets.fitting import fitted
from modularl_td3.datasets.loading import Log, read_log
from modularl_td3.datasets.replaying import along_the_log
from modularl_td3.defaults import LinearDecay
from modularl_td3.errors import InputError
from modularl_td3.generators import generators_kept, seed_everything
from modularl_td3.learners.learner import Learner
from modularl_td3.modules.entries import dotted
from modularl_td3.policies.predicting import architecture_of
from modularl_td3.replay.ring import RingBuffer
from modularl_td3.replay.steps import REWARD, TERMINATED

UPDATES_FOR_A_STEP, FEWEST_UPDATES = 150, 6000  # for each step of the horizon, and in all
MOST_INPUTS = 2000
UNSEEN = 2.5  # standard deviations of the logged actions
MOST_UNSEEN = 0.2  # of the log's steps


@dataclass(frozen=True)
class Estimate:
    """A policy's discounted return over episodes like those of a log.

    Attributes:
        mean: The estimate, or NaN if the log cannot judge the policy.
        low, high: Its 95% interval, which is infinite in that case.
        logged: The mean discounted return of the log's own episodes.
        gain: The 95% interval of `mean - logged`. It is narrower, as both have the same starts.
        unseen: The share of the log's steps at which the policy's action is unlike the logged ones.
        doubt: Why the log cannot judge the policy, or None.
    """

    mean: float
    low: float
    high: float
    logged: float
    gain: tuple[float, float]
    unseen: float
    doubt: str | None = None

    def __str__(self) -> str:
        logged = f"The logged controller's discounted return is {self.logged:.4g}."
        if self.doubt:
            return f"{self.doubt} {logged}"
        least, most = self.gain
        verdict = "better" if least > 0 else "worse" if most < 0 else "not clearly better or worse"
        return (
            f"Estimated discounted return {self.mean:.4g} (95% interval {self.low:.4g} to "
            f"{self.high:.4g}). {logged} The policy is {verdict}: "
            f"it gains {least:.3g} to {most:.3g}."
        )


def estimate_return(
    policy: Any,
    dataset: Any,
    *,
    gamma: float = 0.99,
    seed: int = 0,
    updates: int | None = None,
    compile: bool = True,
    **options: Any,
) -> Estimate:
    """Estimate what a policy would have earned in a log's episodes, by fitted Q evaluation.

    The log must show what other actions do: its controller needs some noise or variety.

    Args:
        policy: Any TensorDict module that reads the observation and writes "action".
        dataset: What `load_transitions` takes.
        gamma: The discount. With 1, the return is the plain sum over an episode.
        seed: Fixes the critics' weights and batches.
        updates: Of the critics. By default 150 for each step of the horizon, and at least 6,000.
        compile: False runs plain eager PyTorch.
        options: Those of `load_transitions`, such as `columns` and `reward`.

    >>> estimate = estimate_return(load_policy("runs/brake"), "log.csv")  # doctest: +SKIP
    >>> estimate.gain[0] > 0  # doctest: +SKIP
    """
    gamma = checks.fraction("gamma", gamma)
    if not hasattr(policy, "in_keys"):
        raise InputError(
            f"policy is a {type(policy).__name__}, but must be a TensorDict module. Wrap it in "
            "tensordict.nn.TensorDictModule(policy, ['observation'], ['action'])."
        )
    return estimate_on(policy, read_log(dataset, **options), gamma, seed, updates, compile)


def estimate_on(
    policy: Any, log: Log, gamma: float, seed: int, updates: int | None = None, compile: bool = True
) -> Estimate:
    if log.unlinked:
        raise InputError(f"The rows of {log.source} are not in order. Give whole episodes.")
    episode = log.transitions["is_init"].flatten().cumsum(0) - 1
    time = torch.arange(len(episode)) - torch.searchsorted(episode, episode)
    lengths, rewards = episode.bincount(), log.transitions[REWARD].flatten()
    longest, unit = int(lengths.max()), float(rewards.square().mean().sqrt()) or 1
    # An episode that terminated might have lasted as long as any.
    lengths[episode[log.transitions[TERMINATED].flatten()]] = longest
    horizon = min(longest, 1 / (1 - gamma) if gamma < 1 else longest)
    usual = max(FEWEST_UPDATES, round(UPDATES_FOR_A_STEP * horizon))
    updates = usual if updates is None else checks.count("updates", updates, least=1)

    with generators_kept():
        seed_everything(checks.count("seed", seed, least=0) % 2**32)
        rows = _rows(policy, log).set("reward", rewards / unit)
        loss = FittedQ(rows["state"].shape[1], rows["offset"].shape[1], gamma=gamma, length=longest)
        buffer = RingBuffer(len(rows), like=flat(rows[0]))
        buffer.append(flat(rows))
        rate = LinearDecay(2e-3, 0.99, updates)
        Learner(loss, lr=rate, batch_size=128, compile=compile).learn(buffer, updates)

    left, discounts = (lengths[episode] - time).float(), gamma ** time.double()
    parts = zip(rows.split(2**14), left.split(2**14), strict=True)
    gains, is_unseen = (
        torch.cat(p, -1) for p in zip(*(_judged(loss, *p) for p in parts), strict=True)
    )

    def by_episode(values: Tensor) -> Tensor:
        totals = discounts.new_zeros(*values.shape[:-1], len(lengths))
        return totals.index_add_(-1, episode, discounts * values)

    unseen = float((discounts * is_unseen).sum() / discounts.sum())
    estimate = _summed_up(by_episode(rewards), by_episode(gains * unit), unseen)
    lowest, highest = (
        float(end * horizon) for end in (rewards.min().clamp(max=0), rewards.max().clamp(min=0))
    )
    if unseen > MOST_UNSEEN:
        cause = f"at {unseen:.0%} of the log's steps, its action is unlike any that was logged"
    elif not (estimate.high >= lowest and estimate.low <= highest):
        cause = "the critics' values leave the range that its rewards allow"
    else:
        return estimate
    doubt = (
        f"The policy is too far from the log to judge: {cause}. Train one that stays nearer, as "
        "td3-bc does with a lower bc_alpha, or log a controller with more noise."
    )
    return Estimate(
        math.nan, -math.inf, math.inf, estimate.logged, (-math.inf, math.inf), unseen, doubt
    )


def _rows(policy: Any, log: Log) -> TensorDict:
    """A state is the observation, the policy's action and its memory, each standardised."""
    steps = seen = log.transitions
    if (architecture := architecture_of(policy)) is not None:
        with muted():  # the critics do read what the policy leaves out
            seen = fitted(log, architecture)
    decided = along_the_log(policy, seen)
    logged = seen["action"].reshape(len(steps), -1)
    size, keys = (
        logged.shape[1],
        sorted(flat(steps.exclude("next", "action", "is_init")), key=dotted),
    )
    now, after = (
        torch.cat([*(side[key].reshape(len(steps), -1).float() for key in keys), own], -1)
        for side, own in zip((steps, steps["next"]), decided, strict=True)
    )
    if not (now.isfinite().all() and after.isfinite().all()):
        raise InputError("The policy's action is NaN or infinite on this log. Check the policy.")
    if now.shape[1] > MOST_INPUTS:
        raise InputError(
            f"An observation and the policy's memory have {now.shape[1]:,} numbers, but the "
            f"critics take {MOST_INPUTS:,} at most, and no images. Evaluate it on an env."
        )
    own = decided[0][:, :size]
    if not logged.is_floating_point():
        count = int(max(logged.max(), own.max())) + 1
        logged, own = (F.one_hot(one.flatten().long(), count).float() for one in (logged, own))
    scale = (logged.amax(0) - logged.amin(0)).maximum((logged - own).abs().amax(0)) / 2
    spread, mean = torch.std_mean(now, 0, correction=0)
    spread = spread.where(spread > 1e-6 * mean.abs(), math.inf)
    entries = {
        "state": (now - mean) / spread,
        "next_state": (after - mean) / spread,
        "offset": (logged - own) / scale.where(scale > 0, 1),
        "goes_on": (~steps[TERMINATED]).flatten().float(),
        "weights": torch.empty(len(steps), CRITICS).exponential_(),  # a bootstrap for each critic
    }
    return TensorDict(entries, [len(steps)])


@torch.no_grad()
def _judged(loss: FittedQ, rows: TensorDictBase, left: Tensor) -> tuple[Tensor, Tensor]:
    """Return what the policy's action gains over the logged one, and where it is unlike those.

    The discounted gains along an episode sum to the difference of the two returns (Kakade and
    Langford, 2002). So a critic's error counts only as far as the policy differs from the log.
    """
    state, offset = rows["state"], rows["offset"]
    gains = loss.values(state, 0 * offset, left) - loss.values(state, offset, left)
    return gains, (loss.rarity(state) > UNSEEN).any(-1)


def _summed_up(logged: Tensor, gains: Tensor, unseen: float) -> Estimate:
    """`logged` is [episodes], and `gains` [critics, episodes]."""

    def margin(samples: Tensor, *, of_mean: bool) -> float:
        if (count := len(samples)) < 2:
            return 0
        return float(stats.t.ppf(0.975, count - 1) * samples.std() / (count**0.5 if of_mean else 1))

    gain, of_critics = float(gains.mean()), margin(gains.mean(1), of_mean=False)
    paired = math.hypot(of_critics, margin(gains.mean(0), of_mean=True))
    whole = math.hypot(of_critics, margin(logged + gains.mean(0), of_mean=True))
    mean = float(logged.mean()) + gain
    return Estimate(
        mean, mean - whole, mean + whole, mean - gain, (gain - paired, gain + paired), unseen
    )
