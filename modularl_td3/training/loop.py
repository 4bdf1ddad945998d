"""The one training loop: collect, store, learn, then log, evaluate and save as they fall due."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.checkpoint import GlobalRNGState

from modularl_td3 import devices
from modularl_td3.collectors.device import DeviceCollector
from modularl_td3.collectors.pool import WorkerPool
from modularl_td3.console import console
from modularl_td3.errors import InputError, RunError
from modularl_td3.replay.steps import DONE, TERMINATED, TRUNCATED
from modularl_td3.storage import versions
from modularl_td3.storage.folder import RunFolder, resume_command
from modularl_td3.training.algorithms import Algorithm, Scalars
from modularl_td3.training.checkpoints import Checkpoints
from modularl_td3.training.generators import restore_generators
from modularl_td3.training.monitor import LEARNING_FIX, Monitor
from modularl_td3.training.offline import NoCollector
from modularl_td3.training.progress import Progress
from modularl_td3.training.records import Records, require_own_names
from modularl_td3.training.run import Run
from modularl_td3.training.signals import DeferredSignals

Collector = DeviceCollector | WorkerPool | NoCollector
Callback = Callable[[Run], object]


@dataclass(frozen=True)
class Cadence:
    """When a run does what. Intervals are in steps, and 0 means never."""

    steps: int
    frames_per_batch: int
    log_every: int
    eval_every: int
    eval_episodes: int
    checkpoint_every: int
    stop_at_return: float | None


def read_state(checkpoints: Checkpoints, step: int | None) -> dict[str, Any]:
    """Return a loop's state in the current format. The first had no version number."""
    state = checkpoints.load(step)
    source = f"The checkpoint in {checkpoints.directory}"
    return versions.upgrade("loop", state, state.get("format_version", 1), source=source)


class Loop:
    """Batches end at multiples of `frames_per_batch`, wherever a run stops and goes on.

    A last batch that falls short is therefore saved before it is learned from. A run that is
    extended fills it up, and so takes the very path of a run that never stopped.
    """

    def __init__(
        self,
        run: Run,
        algorithm: Algorithm,
        collector: Collector,
        cadence: Cadence,
        settings: dict[str, Any],
        records: Records,
    ) -> None:
        self.run, self.algorithm, self.collector, self.cadence = run, algorithm, collector, cadence
        self._settings = settings
        self._device = next(algorithm.network.parameters()).device
        self._checkpoints = Checkpoints(RunFolder(run.path).checkpoints)
        self._records = records
        keys = [entry.key for entry in algorithm.architecture.observations]
        compile = settings.get("compile", True)
        self._monitor = Monitor(collector.num_envs, keys, self._device, compile=compile)
        self._unlearned: TensorDictBase | None = None
        self._saved_step: int | None = None
        self._latest_return: float | None = None  # of the kind that `stop_at_return` looks at

    def train(self, callback: Callback | None = None) -> None:
        run, cadence = self.run, self.cadence
        with DeferredSignals() as signals:
            if self._saved_step is None:
                self._records.begin(0, keep_until=-1, seconds=0)
                self._save()
            elif not self._has_steps_left():
                console.print(f"The run has done its {run.step:,} steps. Give --steps to go on.")
                return
            with Progress(cadence.steps, run.step) as self._progress:
                while self._has_steps_left() and not self._has_reached_return():
                    self._advance()
                    if callback is not None:
                        self._call_back(callback, signals)
                    if (signals.received or run.stopping) and run.step < cadence.steps:
                        self._save()
                        console.print(f"Stopped and saved. Go on with: {resume_command(run.path)}")
                        return
            if self._has_steps_left():
                console.print(
                    f"The return is {self._latest_return:g}, which reaches stop_at_return, so the "
                    f"run ends at step {run.step:,}."
                )

    def _has_steps_left(self) -> bool:
        return self.run.step < self.cadence.steps or self._unlearned is not None

    def _has_reached_return(self) -> bool:
        latest, enough = self._latest_return, self.cadence.stop_at_return
        return latest is not None and enough is not None and latest >= enough

    def _call_back(self, callback: Callback, signals: DeferredSignals) -> None:
        try:
            callback(self.run)
        except BaseException:
            if not signals.is_urgent:
                self._save()
            raise

    def _advance(self) -> None:
        cadence = self.cadence
        batch = self._collect()
        step = self.run.step
        is_short, is_last = batch.numel() < cadence.frames_per_batch, step >= cadence.steps

        def is_due(every: int) -> bool:
            return every > 0 and (is_last or step // every > (step - batch.numel()) // every)

        if is_short:
            self._save()
        self._unlearned = None
        learned = self.algorithm.learn(batch, step)
        for metrics in learned:
            self._watch(metrics)
        if not devices.is_accelerator(self._device):  # which a check would stall
            self._monitor.check()

        if is_due(cadence.log_every) or is_due(cadence.eval_every):
            self._log(evaluate=is_due(cadence.eval_every))
        self._progress.update(step, has_learned=bool(learned))
        if is_short:
            self._records.save_policy(step)
        elif is_last or is_due(cadence.checkpoint_every) or self._has_reached_return():
            self._save()

    def _watch(self, metrics: Scalars) -> None:
        try:
            require_own_names(metrics, self.algorithm)
        except InputError:  # no fault of what has been learned
            self._save()
            raise
        self._monitor.watch_metrics(metrics, self.run.step)

    def _collect(self) -> TensorDictBase:
        """Collect to the end of the current batch or of the run, and return that whole batch."""
        run, size = self.run, self.cadence.frames_per_batch
        left = self.cadence.steps - run.step
        frames = min(size - run.step % size, left + -left % self.collector.num_envs)
        if frames > 0:
            try:
                batch = self.collector.collect(frames)
            except Exception as error:
                if not (isinstance(error, RunError) and isinstance(self.collector, WorkerPool)):
                    self._save_from_a_broken_batch()
                    raise
                self._save()  # a pool's state is that of its last whole batch
                raise RunError(f"{error}\nGo on with: {resume_command(run.path)}") from error
            run.step += frames
            if not self.algorithm.offline:
                self._monitor.watch_batch(batch, run.step)
            held = self._unlearned
            self._unlearned = batch if held is None else torch.cat([held, batch], dim=1)
        return self._unlearned

    def _save_from_a_broken_batch(self) -> None:
        """An env that a resume resets anyway costs no earlier step, which a robot's user needs.

        One that could be restored is by now ahead of the run, so its last checkpoint stands.
        """
        with suppress(InputError, RunError):  # the first fault is the one to show
            if self.collector.restorable:
                self._check()
                self._records.save_policy(self.run.step)
            else:
                self._save()

    def _log(self, *, evaluate: bool) -> None:
        self._check()
        row = self._monitor.take() | self.collector.take_info()
        if evaluate:
            try:
                row |= self.run.score(self.cadence.eval_episodes).metrics()
            except Exception:  # no fault of what has been learned
                self._records.log(self.run.step, row)
                self._save()
                raise
        row = self._records.log(self.run.step, row)
        watched = "eval_return" if self.cadence.eval_every else "episode_return"
        self._latest_return = row.get(watched, self._latest_return)
        self._progress.note(row)

    def _check(self) -> None:
        self.collector.check_health()
        self._monitor.check()
        weights = self.algorithm.learner.loss.parameters()
        if not torch.stack([weight.isfinite().all() for weight in weights]).all():
            raise RunError(
                f"At step {self.run.step:,}, a weight is NaN or infinite. {LEARNING_FIX}."
            )

    def _save(self) -> None:
        if self._saved_step != self.run.step:
            self._check()
            self._records.save_policy(self.run.step)
            self._checkpoints.save(self.state_dict(), self.run.step)
            self._saved_step = self.run.step

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": versions.current("loop"),
            "settings": self._settings,
            "step": self.run.step,
            "seconds": self._records.seconds,
            "latest_return": self._latest_return,
            "algorithm": self.algorithm.state_dict(),
            "collector": self.collector.state_dict(),
            "restorable": self.collector.restorable,
            "monitor": self._monitor.state_dict(),
            "unlearned": None if self._unlearned is None else self._unlearned.to_dict(),
            "generators": GlobalRNGState().state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        step = self.run.step = self._saved_step = state["step"]
        self._latest_return = state.get("latest_return")
        self.algorithm.load_state_dict(state["algorithm"])
        self.collector.load_state_dict(state["collector"])
        self._monitor.load_state_dict(state["monitor"])
        if state["unlearned"] is not None:
            shape = state["unlearned"]["action"].shape[:2]
            self._unlearned = TensorDict(
                state["unlearned"], shape, device=self._device, names=[None, "time"]
            )
        if step and not (state["restorable"] and self.collector.restorable):
            self._cut_episodes()
        last_row = step if self._unlearned is None else step - 1
        self._records.begin(step, keep_until=last_row, seconds=state["seconds"])
        then = torch.device(state["settings"]["device"])
        restore_generators(state["generators"], then=then, now=self._device)

    def _cut_episodes(self) -> None:
        warnings.warn(
            "The environment's state cannot be restored, so it is reset, and the episodes that "
            "were under way count as truncated. What was learned and collected is kept.",
            stacklevel=1,
        )
        self._monitor.cut()
        if isinstance(self.collector, DeviceCollector):  # or the run's first episodes would recur
            entropy = np.random.SeedSequence([self._settings["seed"], self.run.step])
            self.collector.set_seed(int(entropy.generate_state(1)[0] >> 1))
        if self._unlearned is None:
            self.algorithm.cut(self.collector.num_envs)
        else:
            last = self._unlearned[:, -1]
            last[DONE].fill_(True)
            if TRUNCATED in last:
                last[TRUNCATED].logical_or_(~last[TERMINATED])
