"""A sweep's folder. It records the settings that its runs share, so that no others get mixed in."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from modularl_td3.errors import InputError
from modularl_td3.launch.resolve import Values, without
from modularl_td3.launch.sweep.plan import PlannedRun, recordable
from modularl_td3.paths import user_path
from modularl_td3.storage.atomic import atomic_write, writing
from modularl_td3.storage.folder import LOCK_NAME, SWEEP_SETTINGS, RunFolder, folder_name
from modularl_td3.storage.settings_file import read_settings, write_settings

# What the same sweep may be given differently the next time.
ADJUSTABLE = ("steps", "device", "quiet", "seed")
FINISHED = ".finished"


@contextmanager
def sweep_folder(
    out: str | Path | None, shared: Values, runs: Sequence[PlannedRun]
) -> Iterator[Path]:
    """Lock the folder. The default is the first under `runs/` that has no other settings."""
    shared = {name: recordable(value) for name, value in without(shared, ADJUSTABLE).items()}
    if out is None:
        path = next(path for path in _default_paths(shared) if not _conflict(path, shared, runs))
    else:
        path = user_path(out)
    _require_no_conflict(path, shared, runs)  # before locking, to leave nothing in a stranger's
    is_new = not path.exists()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The folder {path} cannot be created ({error.strerror}). Choose another --out."
        ) from error
    try:
        with _locked(path):
            _require_no_conflict(path, shared, runs)
            write_settings(path / SWEEP_SETTINGS, {"shared": shared})
            try:
                yield path
            finally:
                if not _has_runs(path):
                    (path / SWEEP_SETTINGS).unlink(missing_ok=True)
    finally:
        if is_new and not (path / SWEEP_SETTINGS).exists():
            with suppress(OSError):
                (path / LOCK_NAME).unlink(missing_ok=True)
                path.rmdir()


def is_finished(run: Path, steps: int) -> bool:
    """Metrics cannot tell: the last row is written before the last checkpoint."""
    with suppress(OSError):
        return (run / FINISHED).read_bytes().strip() == b"%d" % steps
    return False


def mark_finished(run: Path, steps: int) -> None:
    with atomic_write(run / FINISHED) as file:
        file.write(b"%d\n" % steps)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path.absolute() / LOCK_NAME, timeout=0)
    with writing(path):
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another process is running the sweep in {path}. Wait for it or stop it, "
                "or choose another --out."
            ) from None
    try:
        yield
    finally:
        lock.release()


def _default_paths(shared: Values) -> Iterator[Path]:
    task = shared.get("env") or Path(shared.get("dataset", "")).stem
    name = folder_name(f"{str(task)[:100]}-sweep")
    yield Path("runs", name)
    yield from (Path("runs", f"{name}-{attempt}") for attempt in itertools.count(2))


def _require_no_conflict(path: Path, shared: Values, runs: Sequence[PlannedRun]) -> None:
    if conflict := _conflict(path, shared, runs):
        raise InputError(f"{path} {conflict}, or choose another --out.")


def _conflict(path: Path, shared: Values, runs: Sequence[PlannedRun]) -> str | None:
    if RunFolder(path).is_run():
        return "holds a single run. Remove it"
    if not (path / SWEEP_SETTINGS).is_file():
        strangers = (run.name for run in runs if RunFolder(path / run.name).is_run())
        stranger = next(strangers, None)
        return stranger and f"has a run {stranger}, but no {SWEEP_SETTINGS}. Put that file back"
    if not _has_runs(path):
        return None
    before = read_settings(path / SWEEP_SETTINGS).get("shared")
    if not isinstance(before, dict):
        return f"has a {SWEEP_SETTINGS} without [shared] settings. Put those back"
    for name in sorted(before.keys() | shared.keys()):
        then, now = (repr(s[name]) if name in s else "not given" for s in (before, shared))
        if then != now and before.get(name) != shared.get(name):  # NaN is not itself
            return f"holds a sweep in which {name} was {then}, and now it is {now}. Repeat that one"
    return None


def _has_runs(path: Path) -> bool:
    return any(path.glob("seed=*/settings.toml")) or any(path.glob("*/seed=*/settings.toml"))
