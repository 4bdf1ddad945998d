"""A run's collector, and the steps that it has collected since the run last learned."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from modularl_td3.collectors.device import DeviceCollector
from modularl_td3.collectors.pool import WorkerPool
from modularl_td3.collectors.realtime import RealtimeCollector
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.replay.steps import DONE, columns_of, end_episodes


class Experience:
    def __init__(
        self,
        collector: DeviceCollector | RealtimeCollector | WorkerPool,
        window: HistoryWindow | None,
        *,
        seed: int,
        device: torch.device,
    ) -> None:
        self.collector, self._window, self._seed, self._device = collector, window, seed, device
        self._held: TensorDictBase | None = None
        self._last_done: torch.Tensor | None = None
        if isinstance(collector, DeviceCollector):
            collector.check_readings()

    def collect(self, frames: int) -> TensorDictBase:
        return self._hold(self.collector.collect(frames))

    def salvage(self) -> TensorDictBase | None:
        """After `collect` has raised, keep the steps that came before the fault."""
        batch = None if isinstance(self.collector, WorkerPool) else self.collector.unfinished
        return None if batch is None else self._hold(batch)

    def _hold(self, batch: TensorDictBase) -> TensorDictBase:
        self._held = batch if self._held is None else torch.cat([self._held, batch], dim=1)
        self._last_done = batch[DONE]
        return batch

    def hand_over(self) -> bool:
        """Let the policy act. Return whether a controller has done so until now."""
        if isinstance(self.collector, WorkerPool) or self.collector.controller is None:
            return False
        self.collector.controller = None
        return True

    def take(self) -> TensorDictBase:
        """Return the held steps as one [env, time] batch, with their next windows."""
        assert self._held is not None
        batch, self._held = self._held, None
        return batch if self._window is None else self._window.add_next(batch)

    def has_ended_an_episode(self) -> bool:
        """Whether the latest step did, in any environment."""
        return self._last_done is None or bool(self._last_done[:, -1].any())

    def restart(self, step: int, function: Callable[[Any], Any] | None = None) -> Any:
        """Start new episodes, after calling `function` with the env. Held steps end theirs."""
        if self._held is not None:
            end_episodes(columns_of(self._held))
        self._last_done = None
        # By the step, or the run's first episodes would recur.
        seed = int(np.random.SeedSequence([self._seed, step]).generate_state(1)[0] >> 1)
        if function is not None:
            return self.collector.lend(function, seed)
        if not isinstance(self.collector, WorkerPool):  # workers have done so as they loaded
            self.collector.set_seed(seed)
        return None

    def state_dict(self) -> dict[str, Any]:
        return {
            "collector": self.collector.state_dict(),
            "restorable": self.collector.restorable,
            "unlearned": None if self._held is None else self._held.to_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Return whether the episodes go on."""
        self.collector.load_state_dict(state["collector"])
        if (held := state["unlearned"]) is not None:
            shape = held["action"].shape[:2]
            self._held = TensorDict(held, shape, device=self._device, names=[None, "time"])
        return state["restorable"] and self.collector.restorable
