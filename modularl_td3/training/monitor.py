"""Sums up returns and losses on the device, and remembers what first stopped being finite."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.nn import functional as F

from modularl_td3 import devices
from modularl_td3.capture import Captured
from modularl_td3.columns import Columns
from modularl_td3.errors import ENV_FIX, LEARNING_FIX, InputError, RunError
from modularl_td3.replay.steps import DONE, REWARD

NEVER = 2**62


class Monitor:
    """Only `check` and `take` wait for the GPU. Sums change in place, so that graphs can add."""

    def __init__(
        self,
        num_envs: int,
        observation_keys: Sequence[NestedKey],
        device: torch.device,
        *,
        compile: bool = True,
    ) -> None:
        def observations(*prefix: str) -> list[tuple[Any, str, str]]:
            return [((*prefix, k), f"the environment's {k!r}", ENV_FIX) for k in observation_keys]

        # In the order in which a step makes them, so that a cause is named before its effects.
        self._sources = [
            *observations(),
            ("action", "the policy's action", LEARNING_FIX),
            *observations("next"),
            (REWARD, "the environment's reward", ENV_FIX),
        ]
        self._keys = [*(key for key, *_ in self._sources), DONE]
        # The first step at which each source, and each loss, was not finite.
        self._faults = torch.full((len(self._sources),), NEVER, device=device)
        self._loss_faults: dict[str, Tensor] = {}
        self._step, self._known_step = self._faults.new_zeros(()), 0
        self._unfinished = torch.zeros(num_envs, dtype=torch.float64, device=device)
        self._ended = torch.zeros(2, dtype=torch.float64, device=device)  # episodes, their returns
        self._episodes = 0
        self._sums: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()
        # The CPU would spend longer on compiling these than they save.
        enabled = compile and devices.is_accelerator(device)
        self._add_batch = Captured(self._sum_returns, name="sum of returns", enabled=enabled)
        self._add_metrics = Captured(self._sum_metrics, name="sum of metrics", enabled=enabled)

    def watch_batch(self, batch: TensorDictBase, step: int) -> None:
        """Take the [env, time] batch that brought the run to `step`."""
        self._move_to(step)
        columns = {key: batch.get(key, None) for key in self._keys}
        for key in (REWARD, DONE):
            if columns[key] is None or columns[key].numel() != batch.numel():
                raise InputError(
                    f"The environment must give one {key[1]!r} for each step, under that very key. "
                    "Combine or rename what it gives with a transform."
                )
        self._add_batch(columns)

    def watch_metrics(self, metrics: Mapping[str, Tensor], step: int) -> None:
        self._move_to(step)
        for name, value in metrics.items():
            if name not in self._sums:
                self._begin(name, value)
            self._counts[name] += 1
        if metrics:
            self._add_metrics(dict(metrics))

    def check(self) -> None:
        """Raise `RunError` if anything has been NaN or infinite."""
        steps = torch.cat([self._faults, *self._loss_faults.values()]).tolist()
        if min(steps) < NEVER:
            faults = [(order, *texts) for order, (_, *texts) in enumerate(self._sources)]
            last = len(faults)
            faults += [(last + (n == "loss_actor"), n, LEARNING_FIX) for n in self._loss_faults]
            step, (_, source, fix) = min(zip(steps, faults, strict=True))
            raise RunError(f"At step {step:,}, {source} is NaN or infinite. {fix}.")

    def take(self) -> dict[str, float]:
        """Return the means since the last call."""
        episodes, returns = self._ended.tolist()
        self._episodes += int(episodes)
        row = {name: self._sums[name].item() / count for name, count in self._counts.items()}
        row["episodes"] = self._episodes
        if episodes:
            row["episode_return"] = returns / episodes
        self._ended.zero_()
        self._forget_metrics()
        return row

    def cut(self) -> None:
        """Forget the episodes that are under way."""
        self._unfinished.zero_()

    def state_dict(self) -> dict[str, Any]:
        return {
            "unfinished": self._unfinished,
            "ended": self._ended,
            "episodes": self._episodes,
            "sums": {name: self._sums[name] for name in self._counts},
            "counts": self._counts,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unfinished.copy_(state["unfinished"])
        self._ended.copy_(state["ended"])
        self._episodes = state["episodes"]
        self._forget_metrics()
        for name, total in state["sums"].items():
            if name not in self._sums:
                self._begin(name, total)
            self._sums[name].copy_(total)
        self._counts.update(state["counts"])

    def _move_to(self, step: int) -> None:
        if step != self._known_step:
            self._step.fill_(step)
            self._known_step = step

    def _begin(self, name: str, like: Tensor) -> None:
        dtype = torch.promote_types(like.dtype, torch.float32)
        self._sums[name] = self._ended.new_zeros(like.shape, dtype=dtype)
        if name.startswith("loss"):
            self._loss_faults[name] = self._faults.new_full((1,), NEVER)

    def _forget_metrics(self) -> None:
        for total in self._sums.values():
            total.zero_()
        self._counts.clear()

    def _sum_returns(self, batch: Columns) -> None:
        num_envs, length = batch[DONE].shape[:2]
        time = torch.arange(1, length + 1, device=self._ended.device)
        sources = [batch[key] for key, *_ in self._sources]
        # Eager code on a CPU can first ask whether there is a fault at all.
        may_ask = not (self._add_batch.enabled or devices.is_accelerator(self._ended.device))
        if not may_ask or not math.isfinite(sum(one.sum().item() for one in sources)):
            steps = self._step - num_envs * (length - time)
            finite = [
                one.isfinite().reshape(num_envs, length, -1).all(dim=(0, 2)) for one in sources
            ]
            self._faults.clamp_(max=torch.where(torch.stack(finite), NEVER, steps).amin(1))

        reward, done = (batch[key].reshape(num_envs, length) for key in (REWARD, DONE))
        totals = reward.cumsum(1, dtype=torch.float64) + self._unfinished[:, None]
        last_end = (done * time).amax(1, keepdim=True)  # 0 where no episode ended
        finished = F.pad(totals, (1, 0)).gather(1, last_end).squeeze(1)
        self._unfinished.copy_(totals[:, -1] - finished)
        self._ended.add_(torch.stack([done.sum(dtype=torch.float64), finished.sum()]))

    def _sum_metrics(self, metrics: dict[str, Tensor]) -> None:
        for name, value in metrics.items():
            self._sums[name].add_(value.detach())
            if (fault := self._loss_faults.get(name)) is not None:
                fault.clamp_(max=self._step.masked_fill(value.isfinite(), NEVER))
