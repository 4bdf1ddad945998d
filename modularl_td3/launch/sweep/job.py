"""One run of a sweep, inside the process or the Ray task that it was given."""

import os
import pickle
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import cloudpickle

from modularl_td3.console import muted
from modularl_td3.errors import InputError, RunError
from modularl_td3.launch.resolve import Values
from modularl_td3.launch.sweep.folder import mark_finished
from modularl_td3.recipes.base import Recipe
from modularl_td3.storage.folder import SWEEP_SETTINGS, RunFolder
from modularl_td3.storage.settings_file import read_settings
from modularl_td3.training.progress import SCORES

SECONDS_BETWEEN_REPORTS = 0.5
SECONDS_BETWEEN_SCORES = 3.0
# A run whose sweep was killed takes a moment to save, and NFS to release a lost node's lock.
SECONDS_FOR_LOCK = 120


class Status(NamedTuple):
    step: int
    scores: dict[str, float]


class Warned(NamedTuple):
    text: str


class Ended(NamedTuple):
    """`refused` is for an `InputError`, and `lost` for a process that ended without a word."""

    state: Literal["finished", "stopped", "failed", "refused", "lost"]
    reason: str = ""


Event = Status | Warned | Ended


class Line(Protocol):
    """A job's connection to its sweep."""

    def send(self, event: Event) -> None: ...

    def should_stop(self) -> bool: ...


class Job(NamedTuple):
    sweep: Path
    name: str
    working_directory: Path
    import_path: list[str]
    parts: bytes  # pickled apart, since they load only once the import path is set
    cores: int  # that the sweep leaves to this run

    @classmethod
    def of(
        cls, sweep: Path, name: str, recipe: Recipe, callback: Callable | None, cores: int
    ) -> "Job":
        # The id may be registered in this process only.
        gym, env = sys.modules.get("gymnasium"), recipe.env
        spec = gym.registry.get(env) if gym and isinstance(env, str) else None
        try:
            parts = cloudpickle.dumps((recipe, callback, spec))
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"The settings of {name} cannot be sent to another process ({error}). Open files, "
                "devices and connections inside the function that needs them."
            ) from error
        paths = [str(Path(entry).absolute()) for entry in sys.path]
        return cls(sweep.absolute(), name, Path.cwd(), paths, parts, cores)


def work(job: Job, line: Line) -> Ended:
    """Train the run, or resume it. Whatever happens is in the result."""
    with muted(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: line.send(Warned(str(message)))
        try:
            return Ended("finished" if _train(job, line) else "stopped")
        except InputError as error:
            return Ended("refused", str(error))
        except RunError as error:
            return Ended("failed", str(error))
        except BaseException as error:
            is_sigterm = isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM
            if is_sigterm or isinstance(error, KeyboardInterrupt):
                return Ended("stopped", "A signal stopped it.")
            return Ended("failed", traceback.format_exc().strip())


def _train(job: Job, line: Line) -> bool:
    if not (job.sweep / SWEEP_SETTINGS).exists():
        raise InputError(
            f"The machine of a run does not see {job.sweep}. Give an --out on storage that every "
            "node mounts at the same path."
        )
    sys.path[:] = dict.fromkeys([*job.import_path, *sys.path])
    with suppress(OSError):  # on another machine; a path that depends on it is then named
        os.chdir(job.working_directory)

    import gymnasium as gym
    import torch

    from modularl_td3.launch.runs import resume, start

    torch.set_num_threads(min(job.cores, torch.get_num_threads()))  # the most that a run takes
    recipe, callback, spec = pickle.loads(job.parts)
    if spec is not None:
        gym.registry[spec.id] = spec
    folder, watcher = RunFolder(job.sweep / job.name), _Watcher(line, callback)
    deadline = time.monotonic() + SECONDS_FOR_LOCK
    while folder.is_busy() and time.monotonic() < deadline and not line.should_stop():
        time.sleep(SECONDS_BETWEEN_REPORTS)
    if line.should_stop():
        return False

    if folder.is_run():
        run = resume(folder.path, callback=watcher, **_resume_options(recipe, folder))
    else:
        run = start(recipe, folder.path, watcher)
    line.send(Status(run.step, _latest_scores(run)))
    if watcher.has_stopped and run.step < recipe.steps:
        return False
    mark_finished(folder.path, recipe.steps)
    return True


class _Watcher:
    """The callback of a run. It calls the user's, and now and then talks to the sweep."""

    def __init__(self, line: Line, callback: Callable | None) -> None:
        self._line, self._callback = line, callback
        self._next_report = self._next_scores = 0.0
        self.has_stopped = False
        self.__wrapped__ = callback  # which is what the run records

    def __call__(self, run: Any) -> None:
        if self._callback is not None:
            self._callback(run)
        if (now := time.monotonic()) < self._next_report:
            return
        self._next_report, scores = now + SECONDS_BETWEEN_REPORTS, {}
        if now >= self._next_scores:
            self._next_scores, scores = now + SECONDS_BETWEEN_SCORES, _latest_scores(run)
        self._line.send(Status(run.step, scores))
        if self._line.should_stop() and not run.stopping:
            self.has_stopped = True
            run.stop()


def _latest_scores(run: Any) -> dict[str, float]:
    with suppress(InputError):  # no reason to end a run
        return {name: row[name] for row in run.metrics for name in SCORES if name in row}
    return {}


def _resume_options(recipe: Recipe, folder: RunFolder) -> Values:
    """Hand over again what the run's settings file cannot name."""
    saved = read_settings(folder.settings)
    given = vars(recipe) | {"recipe": type(recipe)}
    options = {
        name: given[name]
        for name, value in saved.items()
        if isinstance(value, str) and value.startswith(("<", "__main__:", "__mp_main__:"))
    }
    moved = {} if saved.get("device") == recipe.device else {"device": recipe.device}
    return options | moved | {"steps": recipe.steps}
