"""A run's collector, and the steps that it has collected since the run last learned."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from modularl_td3.collectors.device import DeviceCollector
from modularl_td3.collectors.pool import WorkerPool
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.replay.steps import columns_of, end_episodes


class Experience:
    def __init__(
        self,
        collector: DeviceCollector | WorkerPool,
        window: HistoryWindow | None,
        *,
        seed: int,
        device: torch.device,
    ) -> None:
        self.collector, self._window, self._seed, self._device = collector, window, seed, device
        self._held: TensorDictBase | None = None

    def collect(self, frames: int) -> TensorDictBase:
        batch = self.collector.collect(frames)
        self._held = batch if self._held is None else torch.cat([self._held, batch], dim=1)
        return batch

    def take(self) -> TensorDictBase:
        """Return the held steps as one [env, time] batch, with their next windows."""
        assert self._held is not None
        batch, self._held = self._held, None
        return batch if self._window is None else self._window.add_next(batch)

    def cut(self, step: int) -> None:
        """Note that the environments were reset after the held steps, if any."""
        if isinstance(self.collector, DeviceCollector):  # or the run's first episodes would recur
            entropy = np.random.SeedSequence([self._seed, step])
            self.collector.set_seed(int(entropy.generate_state(1)[0] >> 1))
        if self._held is not None:
            end_episodes(columns_of(self._held))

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
