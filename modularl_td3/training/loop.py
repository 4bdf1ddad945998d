"""The one training loop: collect, store, learn, then log, evaluate and save as they fall due."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torchrl.checkpoint import GlobalRNGState

from modularl_td3 import devices
from modularl_td3.collectors.pool import WorkerPool
from modularl_td3.collectors.realtime import RealtimeCollector
from modularl_td3.console import console
from modularl_td3.errors import LEARNING_FIX, SAVED, InputError, NotFinite, RunError
from modularl_td3.generators import restore_generators
from modularl_td3.settings.run import RunSettings
from modularl_td3.storage import versions
from modularl_td3.storage.checkpoints import Checkpoints
from modularl_td3.storage.folder import resume_command
from modularl_td3.training.algorithms import Algorithm, OffPolicy, Scalars
from modularl_td3.training.experience import Experience
from modularl_td3.training.monitor import Monitor
from modularl_td3.training.progress import Progress
from modularl_td3.training.records import Records, require_own_names
from modularl_td3.training.run import Run
from modularl_td3.training.signals import DeferredSignals
from modularl_td3.warm_start.imitation import NotImitated

Callback = Callable[[Run], object]

MOST_STEPS_BEHIND = 1000  # of a plant that does not wait; beyond that, updates are skipped


class Loop:
    """Batches end at multiples of `frames_per_batch`, wherever a run stops and goes on.

    A last batch that falls short is therefore saved before it is learned from. A run that is
    extended fills it up, and so takes the very path of a run that never stopped.
    """

    def __init__(
        self,
        run: Run,
        algorithm: Algorithm,
        experience: Experience | None,  # an offline run has none
        settings: RunSettings,
        saved_settings: dict[str, Any],
        records: Records,
    ) -> None:
        self.run, self.algorithm, self.experience = run, algorithm, experience
        self.settings, self._saved_settings, self._records = settings, saved_settings, records
        self._device = next(algorithm.network.parameters()).device
        self._checkpoints = Checkpoints(records.folder.checkpoints)
        self._num_envs = experience.collector.num_envs if experience else 1
        keys = [entry.key for entry in algorithm.architecture.observations]
        self._monitor = Monitor(self._num_envs, keys, self._device, compile=settings.compile)
        collector = experience.collector if experience else None
        self._realtime = collector if isinstance(collector, RealtimeCollector) else None
        self._last_row = (0, 0)  # its step, and the updates by then
        self._pending = 0  # steps that have been taken, and not yet learned from
        self._lends = experience is not None and not settings.eval_envs
        self._awaits_an_end = False  # of an episode, to evaluate on the envs that collect
        self._saved_step: int | None = None
        self._latest_return: float | None = None  # of the kind that `stop_at_return` looks at

    def train(self, callback: Callback | None = None) -> None:
        self.run.lend = self._restart if self._lends else None
        try:
            self._train(callback)
        finally:
            self.run.lend = None

    def _train(self, callback: Callback | None) -> None:
        run, settings = self.run, self.settings
        with DeferredSignals() as signals:
            if self._saved_step is None:
                self._records.begin(0, keep_until=-1, seconds=0)
                self._save()
            self._records.repair_policy(run.step)
            self._last_row = (run.step - self._pending, self.algorithm.learner.critic_updates)
            if not self._has_steps_left():
                console.print(f"The run has done its {run.step:,} steps. Give --steps to go on.")
                return
            with Progress(settings.steps, run.step) as self._progress:
                while self._has_steps_left() and not self._has_reached_return():
                    self._advance()
                    if callback is not None:
                        self._call_back(callback, signals)
                    if (signals.received or run.stopping) and run.step < settings.steps:
                        self._stop()
                        console.print(f"Stopped and saved. Go on with: {resume_command(run.path)}")
                        return
            if self._has_steps_left():
                console.print(
                    f"The return is {self._latest_return:g}, which reaches stop_at_return, so the "
                    f"run ends at step {run.step:,}."
                )

    def _has_steps_left(self) -> bool:
        return self.run.step < self.settings.steps or self._pending > 0

    def _has_reached_return(self) -> bool:
        latest, enough = self._latest_return, self.settings.stop_at_return
        return latest is not None and enough is not None and latest >= enough

    def _call_back(self, callback: Callback, signals: DeferredSignals) -> None:
        try:
            callback(self.run)
        except BaseException:
            if not signals.is_urgent:
                self._stop()
            raise

    def _stop(self) -> None:
        if self._realtime:  # the plant is some steps ahead
            self._realtime.pause()
            if self._realtime.backlog:
                self._take_steps(self._realtime.backlog)
        self._save()
        if self._realtime and self._realtime.failure is not None:
            self._take_steps(self._num_envs)  # raises it, as any fault of the env

    def _advance(self) -> None:
        settings, size = self.settings, self.settings.frames_per_batch or 1
        left = settings.steps - self.run.step
        frames = min(size - self.run.step % size, left + -left % self._num_envs)
        if self.experience and not self._is_controlled() and self.experience.hand_over():
            self._announce_the_policy()
        while frames > 0:
            self._take_steps(some := self._num_envs if self._awaits_an_end else frames)
            if (frames := frames - some) and self._may_evaluate():
                self._log(evaluate=True)
        start, step = self.run.step - self._pending, self.run.step
        is_short, is_last = self._pending < size, step >= settings.steps

        def is_due(every: int | None) -> bool:
            return bool(every and (is_last or step // every > start // every))

        if is_short:
            self._save()
        self._pending = 0
        if self._realtime and isinstance(self.algorithm, OffPolicy):
            self.algorithm.is_behind = self._realtime.backlog > MOST_STEPS_BEHIND
        try:
            learned = self.algorithm.learn(self.experience and self.experience.take(), start, step)
        except NotImitated:  # the controller's steps are whole
            self._stop()
            raise
        for metrics in learned:
            self._watch(metrics)
        if not devices.is_accelerator(self._device):  # which a check would stall
            self._monitor.check()

        self._awaits_an_end |= is_due(settings.eval_every) and not self._is_controlled()
        if self._realtime:
            self._realtime.stops_at_an_end = self._awaits_an_end and self._lends
        evaluate = self._awaits_an_end and (is_last or self._may_evaluate())
        if evaluate or is_due(settings.log_every):
            self._log(evaluate=evaluate)
        self._progress.update(step, has_learned=bool(learned))
        if is_short:
            self._records.save_policy(step)
        elif self._has_reached_return():
            self._stop()
        elif is_last or is_due(settings.checkpoint_every):
            self._save()

    def _announce_the_policy(self) -> None:
        step = self.run.step + (self._realtime.backlog if self._realtime else 0)
        if step < self.settings.steps:
            console.print(f"The policy takes over at step {step:,}.")
        else:
            console.print("The controller drove every step, as the run ended during the imitation.")

    def _is_controlled(self) -> bool:
        """Whether the user's controller still acts. The untrained policy must then not."""
        return isinstance(self.algorithm, OffPolicy) and self.algorithm.imitates

    def _may_evaluate(self) -> bool:
        if self._realtime and self._lends and not self._realtime.is_idle:
            return False
        return not (self._lends and self.experience) or self.experience.has_ended_an_episode()

    def _watch(self, metrics: Scalars) -> None:
        try:
            require_own_names(metrics, self.algorithm)
        except InputError:  # no fault of what has been learned
            self._save()
            raise
        self._monitor.watch_metrics(metrics, self.run.step)

    def _take_steps(self, frames: int) -> None:
        if self.experience:
            collector = self.experience.collector
            try:
                batch = self.experience.collect(frames)
            except NotFinite as error:
                step = self.run.step + error.steps * self._num_envs
                fault = RunError(f"At step {step:,}, {error}")
                if not (isinstance(collector, WorkerPool) or collector.restorable):
                    self._save_from_a_broken_batch(self.experience, fault)
                raise fault from None
            except Exception as error:
                if not (isinstance(error, RunError) and isinstance(collector, WorkerPool)):
                    self._save_from_a_broken_batch(self.experience, error)
                    raise
                self._save()  # a pool's state is that of its last whole batch
                raise RunError(f"{error}\nGo on with: {resume_command(self.run.path)}") from error
            self._monitor.watch_batch(batch, self.run.step + frames)
        self.run.step += frames
        self._pending += frames

    def _save_from_a_broken_batch(self, experience: Experience, error: Exception) -> None:
        """An env that a resume resets anyway costs no earlier step, which a plant's user needs.

        One that could be restored is by now ahead of the run, so its last checkpoint stands.
        """
        with suppress(InputError, RunError):  # the first fault is the one to show
            if experience.collector.restorable:
                self._check()
                self._records.save_policy(self.run.step)
                return
            if (batch := experience.salvage()) is not None:
                self._monitor.watch_batch(batch, self.run.step + batch.numel())
                self.run.step += batch.numel()
                self._pending += batch.numel()
            self._save()
            error.add_note(
                f"{SAVED} {self.run.step:,}. Go on with: {resume_command(self.run.path)}"
            )

    def _log(self, *, evaluate: bool) -> None:
        self._check()
        row = self._monitor.take()
        row |= self.experience.collector.take_info() if self.experience else {}
        if self._realtime:
            (step, updates), now = self._last_row, self.algorithm.learner.critic_updates
            row["update_ratio"] = (now - updates) / max(1, self.run.step - step)
            self._last_row = (self.run.step, now)
            self._realtime.stops_at_an_end &= not evaluate
        if evaluate:
            self._awaits_an_end = False
            try:
                row |= self.run.score(self.settings.eval_episodes).metrics()
            except Exception:  # no fault of what has been learned
                self._records.log(self.run.step, row)
                self._save()
                raise
        row = self._records.log(self.run.step, row)
        watched = "eval_return" if self.settings.eval_every else "episode_return"
        self._latest_return = row.get(watched, self._latest_return)
        self._progress.note(row)

    def _check(self) -> None:
        if self.experience:
            self.experience.collector.check_health()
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
            "settings": self._saved_settings,
            "step": self.run.step,
            "seconds": self._records.seconds,
            "latest_return": self._latest_return,
            "algorithm": self.algorithm.state_dict(),
            **(self.experience.state_dict() if self.experience else {}),
            "pending": self._pending,
            "awaits_an_end": self._awaits_an_end,
            "monitor": self._monitor.state_dict(),
            "generators": GlobalRNGState().state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        step = self.run.step = self._saved_step = state["step"]
        self._latest_return = state.get("latest_return")
        self.algorithm.load_state_dict(state["algorithm"])
        self._last_row = (step, self.algorithm.learner.critic_updates)
        self._monitor.load_state_dict(state["monitor"])
        self._pending, self._awaits_an_end = state["pending"], state["awaits_an_end"]
        if self.experience and not self.experience.load_state_dict(state) and step:
            warnings.warn(
                "The environment's state cannot be restored, so it is reset, and the episodes that "
                "were under way count as truncated. What was learned and collected is kept.",
                stacklevel=1,
            )
            self._restart()
        last_row = step - 1 if self._pending else step
        self._records.begin(step, keep_until=last_row, seconds=state["seconds"])
        then = torch.device(state["settings"]["device"])
        restore_generators(state["generators"], then=then, now=self._device)

    def _restart(self, function: Callable[[Any], Any] | None = None) -> Any:
        """Cut off the episodes that are under way, and lend the envs to `function`."""
        assert self.experience is not None
        self._monitor.cut()
        if not self._pending:
            self.algorithm.cut(self._num_envs)
        return self.experience.restart(self.run.step, function)
