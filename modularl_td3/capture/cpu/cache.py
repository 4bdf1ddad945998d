"""Keeps compiled libraries on disk. A file's name is the hash of its source, then of its bytes."""

import ctypes
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from modularl_td3.capture.cpu.compiler import Compiler, Source
from modularl_td3.console import notify_once, working
from modularl_td3.internals import pytorch

MOST_BYTES = 256 * 2**20
ABANDONED_AFTER_SECONDS = 24 * 3600
SECONDS_TO_WAIT = 120  # for another process, which may be suspended
WORK_PREFIX = "building-"
OURS = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{32})?\.(so|pt2|lock)")  # with those of release 0.1


def cache_directory() -> Path:
    """Inductor's own default is a temporary folder, which a reboot would empty."""
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if not chosen or chosen == pytorch.default_inductor_cache():  # set by PyTorch if by nobody
        chosen = os.environ.get("XDG_CACHE_HOME")
    return Path(chosen or Path.home() / ".cache", "modularl_td3").absolute()


def load_libraries(sources: list[Source], compiler: Compiler, task: str) -> list[ctypes.CDLL]:
    folder = cache_directory()
    keys = [_hash(repr((s, compiler.command, compiler.version)).encode()) for s in sources]
    libraries = {key: library for key in keys if (library := _load(folder, key))}
    missing = {key: s for key, s in zip(keys, sources, strict=True) if key not in libraries}
    if missing:
        with (
            working(task, parts=len(missing)) as advance,
            _workplace(folder) as work,
            _claimed(folder, missing),
        ):
            libraries |= {key: library for key in missing if (library := _load(folder, key))}
            jobs = {Path(work, f"{k}.so"): s for k, s in missing.items() if k not in libraries}
            with closing(compiler.build(jobs)) as built:
                for file in built:
                    home = folder if file.parent.parent == folder else file.parent
                    kept = file.replace(home / f"{file.stem}-{_hash(file.read_bytes())}.so")
                    libraries[file.stem] = ctypes.CDLL(str(kept))
                    advance()
        _prune(folder)
    return [libraries[key] for key in keys]


def _load(folder: Path, key: str) -> ctypes.CDLL | None:
    """Loading a damaged library could crash the process, so its bytes are checked first."""
    with suppress(OSError):
        for file in sorted(folder.glob(f"{key}-*.so")):
            if file.stem == f"{key}-{_hash(file.read_bytes())}":
                with suppress(OSError):  # a read-only cache serves all the same
                    os.utime(file)
                return ctypes.CDLL(str(file))
    return None


def _workplace(folder: Path) -> tempfile.TemporaryDirectory:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=WORK_PREFIX, dir=folder)
    except OSError as error:
        notify_once(
            f"Cannot write to the cache {folder} ({error.strerror}), so each run compiles again. "
            "Set XDG_CACHE_HOME to a folder that can be written."
        )
        return tempfile.TemporaryDirectory(prefix=WORK_PREFIX, ignore_cleanup_errors=True)


@contextmanager
def _claimed(folder: Path, keys: Iterable[str]) -> Iterator[None]:
    """Wait for whoever is building these, so that processes which start together share the work."""
    with ExitStack() as stack:
        # A cache that is read-only or has no locks, or a timeout. Building twice does no harm.
        with suppress(OSError, NotImplementedError):
            for path in sorted(folder / f"{key}.lock" for key in keys):
                lock = FileLock(path, timeout=SECONDS_TO_WAIT)
                lock.acquire()
                stack.callback(_release, lock)
        yield


def _release(lock: FileLock) -> None:
    lock.release()
    with suppress(OSError):
        Path(lock.lock_file).unlink()


def _prune(folder: Path) -> None:
    """Remove the files that were used longest ago, and what killed processes left."""
    with suppress(OSError):  # another process may be at it too
        for work in folder.glob(f"{WORK_PREFIX}*"):
            if time.time() - work.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                shutil.rmtree(work, ignore_errors=True)
        files = [(file.stat(), file) for file in folder.iterdir() if OURS.fullmatch(file.name)]
        total = 0
        for status, file in sorted(files, key=lambda pair: -pair[0].st_mtime):
            total += status.st_size
            if total > MOST_BYTES:
                file.unlink()


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
