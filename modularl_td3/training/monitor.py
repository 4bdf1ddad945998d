"""Sums up returns and losses on the device, and remembers what first stopped being finite."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.nn import functional as F

from modularl_td3.errors import RunError

NEVER = 2**62
ENV_MEND = "Fix the environment"
LEARNING_MEND = "Learning has diverged: lower lr, or scale the rewards down"


class Monitor:
    """Only `check` and `take` read the host."""

    def __init__(
        self, num_envs: int, observation_keys: Sequence[NestedKey], device: torch.device
    ) -> None:
        def observations(*prefix: str) -> list[tuple[Any, str, str]]:
            return [((*prefix, k), f"the environment's {k!r}", ENV_MEND) for k in observation_keys]

        # In the order in which a step makes them, so that a cause is named before its effects.
        self._sources = [
            *observations(),
            ("action", "the policy's action", LEARNING_MEND),
            *observations("next"),
            (("next", "reward"), "the environment's reward", ENV_MEND),
        ]
        self._faults: dict[tuple[int, str, str], Tensor] = {}  # the first step of each
        self._unfinished = torch.zeros(num_envs, dtype=torch.float64, device=device)
        self._ended = torch.zeros(2, dtype=torch.float64, device=device)  # episodes, their returns
        self._episodes = 0
        self._sums: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()

    def watch_batch(self, batch: TensorDictBase, step: int) -> None:
        """Take the [env, time] batch that brought the run to `step`."""
        num_envs, length = batch.shape
        time = torch.arange(1, length + 1, device=self._ended.device)
        steps = step - num_envs * (length - time)
        for order, (key, source, mend) in enumerate(self._sources):
            finite = batch[key].isfinite().reshape(num_envs, length, -1).all(dim=(0, 2))
            self._note((order, source, mend), steps.masked_fill(finite, NEVER).amin())

        reward, done = (batch["next", key].reshape(num_envs, length) for key in ("reward", "done"))
        totals = reward.cumsum(1, dtype=torch.float64) + self._unfinished[:, None]
        last_end = (done * time).amax(1, keepdim=True)  # 0 where no episode ended
        finished = F.pad(totals, (1, 0)).gather(1, last_end).squeeze(1)
        self._unfinished = totals[:, -1] - finished
        self._ended += torch.stack([done.sum(dtype=torch.float64), finished.sum()])

    def watch_metrics(self, metrics: Mapping[str, Tensor], step: int) -> None:
        for name, value in metrics.items():
            self._sums[name] = self._sums[name] + value if name in self._sums else value
            self._counts[name] += 1
            if name.startswith("loss"):
                fault = (len(self._sources) + (name == "loss_actor"), name, LEARNING_MEND)
                self._note(fault, torch.where(value.isfinite(), NEVER, step))

    def check(self) -> None:
        """Raise `RunError` if anything has been NaN or infinite."""
        steps = torch.stack(list(self._faults.values())).tolist() if self._faults else []
        if min(steps, default=NEVER) < NEVER:
            step, (_, source, mend) = min(zip(steps, self._faults, strict=True))
            raise RunError(f"At step {step:,}, {source} is NaN or infinite. {mend}.")

    def take(self) -> dict[str, float]:
        """Return the means since the last call."""
        episodes, returns = self._ended.tolist()
        self._episodes += int(episodes)
        row = {name: total.item() / self._counts[name] for name, total in self._sums.items()}
        row["episodes"] = self._episodes
        if episodes:
            row["episode_return"] = returns / episodes
        self._ended.zero_()
        self._sums, self._counts = {}, Counter()
        return row

    def cut(self) -> None:
        """Forget the episodes that are under way."""
        self._unfinished.zero_()

    def state_dict(self) -> dict[str, Any]:
        return {
            "unfinished": self._unfinished,
            "ended": self._ended,
            "episodes": self._episodes,
            "sums": self._sums,
            "counts": self._counts,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unfinished.copy_(state["unfinished"])
        self._ended.copy_(state["ended"])
        self._episodes = state["episodes"]
        self._sums = {name: total.to(self._ended.device) for name, total in state["sums"].items()}
        self._counts = Counter(state["counts"])

    def _note(self, fault: tuple[int, str, str], step: Tensor) -> None:
        self._faults[fault] = torch.minimum(self._faults.get(fault, step), step)
