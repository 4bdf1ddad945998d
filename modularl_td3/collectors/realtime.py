"""A collector whose env is stepped by a thread of its own, which never waits for learning."""

import copy
import gc
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from modularl_td3.collectors.device import DeviceCollector
from modularl_td3.devices import copy_all
from modularl_td3.envs.info import InfoMeans
from modularl_td3.errors import NotFinite
from modularl_td3.replay.steps import DONE, columns_of, end_episodes

LATE = 1.5  # usual intervals between steps; a missed sample makes 2
SWITCH_SECONDS = 1e-4  # the longest that another thread may hold the GIL while this one waits


class RealtimeCollector:
    """Acts with a copy of the policy, which takes over the weights at each `collect`.

    The env sets the pace: its `step` returns when the plant's next sample is there.
    """

    restorable = False

    def __init__(self, env: EnvBase, policy: nn.Module, *, last_step: int, **options: Any) -> None:
        self._policy, self._acting = policy, copy.deepcopy(policy)
        self._inner = DeviceCollector(env, self._acting, **options)
        self._inner.rehearse()
        self._inner.check_readings()
        self.num_envs, self.controller = self._inner.num_envs, None
        self.unfinished: TensorDictBase | None = None
        self.stops_at_an_end = False  # of an episode, so that evaluation can use the env
        self._last_step = last_step
        self._frames = 0  # steps that `collect` has returned
        self._taken = 0  # steps that the thread has taken
        self._steps: deque[TensorDictBase] = deque()
        self._news: deque[tuple] = deque(maxlen=1)  # the latest weights, and who is to act
        self._notes: deque[tuple[dict[str, float], float | None]] = deque()  # info and interval
        self._intervals: list[float] = []  # of the steps returned since `take_info`
        self._means = InfoMeans()
        self._progress = threading.Event()
        self._thread: threading.Thread | None = None
        self._running = ExitStack()
        self._is_stopping = False
        self.failure: BaseException | None = None

    @property
    def backlog(self) -> int:
        """The steps that the envs have taken, and that `collect` has not returned yet."""
        return len(self._steps) * self.num_envs

    @property
    def is_idle(self) -> bool:
        return not (self._is_acting() or self._steps)

    def collect(self, frames: int) -> TensorDictBase:
        self._news.append(
            ([one.detach().clone() for one in _tensors(self._policy)], self.controller)
        )
        self.unfinished = None
        while self.backlog < frames:
            if not self._is_acting() and self.backlog < frames:
                if self.failure is not None:
                    if isinstance(self.failure, NotFinite):
                        self.failure.steps += len(self._steps)
                    self.unfinished = self._take(self.backlog) if self._steps else None
                    raise self.failure
                if self._taken >= self._last_step:
                    raise RuntimeError(f"The run ends at step {self._last_step:,}.")
                self._start()
            self._progress.wait(0.05)
            self._progress.clear()
        return self._take(frames)

    def pause(self) -> None:
        """Stop after the step that is under way. The next `collect` that needs a step goes on."""
        with self._running:
            if self._thread is not None:
                self._is_stopping = True
                self._thread.join()
                self._thread = None

    def lend(self, function: Callable[[EnvBase], Any], seed: int) -> Any:
        self.pause()
        if self._steps:
            end_episodes(columns_of(self._steps[-1]))
        return self._inner.lend(function, seed)

    def set_seed(self, seed: int) -> None:
        self._inner.set_seed(seed)

    def take_info(self) -> dict[str, float]:
        """Return the means of the env's info, and the count of late steps, since the last call."""
        intervals, self._intervals = np.array(self._intervals), []
        late = (intervals > LATE * np.median(intervals)).sum() if intervals.size else 0
        return self._means.take() | {"late_steps": int(late) * self.num_envs}

    def check_health(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        """The policy's step counts are current. Its weights are replaced before it next acts."""
        policy = copy.deepcopy(self._acting.state_dict())
        frames, ids = self._frames, torch.arange(self.num_envs)
        return {"frames": frames, "traj_ids": ids, "policy": dict(policy), "env": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._inner.load_state_dict(state)
        self._frames = self._taken = state["frames"]

    def _is_acting(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _take(self, frames: int) -> TensorDictBase:
        self._frames += frames
        for _ in range(min(frames // self.num_envs, len(self._notes))):
            info, interval = self._notes.popleft()
            self._means.add({key.removeprefix("info/"): value for key, value in info.items()})
            self._intervals += [] if interval is None else [interval]
        return torch.cat([self._steps.popleft() for _ in range(frames // self.num_envs)], dim=1)

    def _start(self) -> None:
        self.pause()
        # A full garbage collection would visit all that was imported, and stop every thread.
        if not gc.get_freeze_count():
            gc.freeze()
            self._running.callback(gc.unfreeze)
        self._running.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(SWITCH_SECONDS)
        self._is_stopping = False
        self._thread = threading.Thread(target=self._act, name="acting", daemon=True)
        self._thread.start()

    def _act(self) -> None:
        try:
            with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM, thread_local=True):
                self._keep_acting()
        except BaseException as error:
            if self._inner.unfinished is not None:  # the step was whole, and its reset failed
                self._steps.append(self._inner.unfinished)
            self.failure = error
        self._progress.set()

    def _keep_acting(self) -> None:
        own, before = _tensors(self._acting), None
        while not self._is_stopping and self._taken < self._last_step:
            if self._news:
                weights, self._inner.controller = self._news.popleft()
                copy_all(own, weights)
            step = self._inner.collect(self.num_envs)
            self._taken += self.num_envs
            now, has_ended = perf_counter(), step[DONE].numpy().any()
            # A reset takes its own time.
            self._notes.append(
                (self._inner.take_info(), None if before is None or has_ended else now - before)
            )
            before = None if has_ended else now
            self._steps.append(step)
            self._progress.set()
            if has_ended and self.stops_at_an_end:
                return


def _tensors(policy: nn.Module) -> list[Tensor]:
    return [*policy.parameters(), *policy.buffers()]
