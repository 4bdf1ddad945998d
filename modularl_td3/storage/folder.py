"""The folder of a run: where its files lie, and who may write them."""

import itertools
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from modularl_td3.errors import InputError, RunError
from modularl_td3.paths import as_argument, user_path
from modularl_td3.storage.atomic import PARTIAL_FILES, writing
from modularl_td3.storage.settings_file import read_settings

LOCK_NAME, OWNER_NAME = ".lock", ".owner"
SWEEP_SETTINGS = "sweep.toml"
INHERITED_COLUMNS = "inherited_columns"  # an entry of inputs.toml


class RunFolder:
    """The paths of one run. Whoever writes to them does so inside `with folder:`.

    The lock is the operating system's, so it ends with its process however that ends.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as path, RunFolder.create(path) as folder:
    ...     folder.metrics.name
    'metrics.csv'
    """

    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path).absolute()  # the working folder may change during a run
        self.settings = self.path / "settings.toml"
        self.metrics = self.path / "metrics.csv"
        self.policy = self.path / "policy.td3"
        self.best_policy = self.path / "best-policy.td3"
        self.checkpoints = self.path / "checkpoints"
        self.prefill = self.path / "prefill.pt"
        self.inputs = self.path / "inputs.toml"
        self._token = uuid.uuid4().hex
        self._lock = FileLock(self.path / LOCK_NAME, timeout=0, thread_local=False)

    @classmethod
    def create(cls, path: str | Path) -> Self:
        """Claim a new or empty folder. It is locked from now until its `with` block ends."""
        folder = cls(path)
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            folder._require_empty()  # before locking, to leave nothing in a stranger's folder
        except OSError as error:
            raise InputError(
                f"The run folder {folder.path} cannot be created ({error.strerror}). "
                "Choose another --out."
            ) from error
        folder._acquire()
        try:
            folder._require_empty()  # another process may have come and gone in between
        except InputError:
            folder._lock.release()
            raise
        return folder

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Find an existing run. Reading takes no lock, so a run in progress can be read."""
        folder = cls(path)
        if not folder.is_run():
            reason = "holds no settings.toml" if folder.path.is_dir() else "is not a folder"
            raise InputError(
                f"{folder.path} is not a run: it {reason}. "
                "Give the folder that `modularl-td3 train` wrote."
            )
        return folder

    @classmethod
    def of_policy(cls, path: Path) -> Self | None:
        """Find the run that a path names, by its folder or by a policy file that is still in it."""
        folder = cls(path if path.is_dir() else path.parent)
        is_own = path.is_dir() or path.name in (folder.policy.name, folder.best_policy.name)
        return folder if is_own and folder.is_run() else None

    @property
    def name(self) -> str:
        """For a run of a sweep, its path from the sweep's folder on."""
        path = self.path
        sweeps = (above for above in path.parents[:2] if (above / SWEEP_SETTINGS).exists())
        return path.relative_to(next(sweeps, path).parent).as_posix()

    def is_run(self) -> bool:
        return os.path.isfile(self.settings)  # noqa: PTH113  (Path's raises without permission)

    def read_inputs(self) -> dict[str, Any]:
        return read_settings(self.inputs) if self.inputs.exists() else {}

    def dataset_columns(self) -> dict[str, Any] | None:
        """Those of the run's log, or else of the log that its `init_from` had learned from."""
        own = read_settings(self.settings).get("dataset_columns")
        return own or self.read_inputs().get(INHERITED_COLUMNS)

    def is_busy(self) -> bool:
        """Whether another process is writing the run just now."""
        if not (self.path / LOCK_NAME).exists():
            return False
        with writing(self.path), suppress(Timeout), self._lock:
            return False
        return True

    def __enter__(self) -> Self:
        if not self._lock.is_locked:
            self._acquire()
        for leftover in self.path.glob(PARTIAL_FILES):
            leftover.unlink(missing_ok=True)
        with writing(self.path):
            (self.path / OWNER_NAME).write_text(self._token)
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError, RunError):
            self.require_own()
            (self.path / OWNER_NAME).unlink()
        self._lock.release()

    def require_own(self) -> None:
        """Call it before each write. A lock does not notice that its folder has gone."""
        with suppress(OSError):
            if (self.path / OWNER_NAME).read_text() == self._token:
                return
        raise RunError(
            f"{self.path} was moved, deleted or replaced during the run, which stops so as to "
            "overwrite nothing. If it was moved, resume it there."
        )

    def _acquire(self) -> None:
        with writing(self.path):
            try:
                self._lock.acquire()
            except Timeout:
                raise InputError(
                    f"Another process is writing the run in {self.path}. "
                    "Wait for it or stop it, or train with another --out."
                ) from None

    def _require_empty(self) -> None:
        if self.is_run():
            raise InputError(
                f"{self.path} already holds a run. Continue it with "
                f"`{resume_command(self.path)}`, or choose another --out."
            )
        # A lock or a half-written file is all that a run killed at its very start leaves.
        leftovers = (LOCK_NAME, OWNER_NAME, PARTIAL_FILES)
        if not all(any(map(file.match, leftovers)) for file in self.path.iterdir()):
            raise InputError(
                f"{self.path} is not empty, and holds no run to resume. Choose another --out."
            )


def default_path(env_name: str, recipe: str, seed: int) -> Path:
    """Reserve an unused folder under `runs/`, so that runs started together get one each."""
    name = folder_name(f"{env_name[:100]}-{recipe}-seed{seed}")
    with writing(Path("runs")):
        Path("runs").mkdir(exist_ok=True)
        for attempt in itertools.count(1):
            path = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
            with suppress(FileExistsError):
                path.mkdir()
                break
    return path


def folder_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text).strip("-.")


def resume_command(path: Path) -> str:
    return f"modularl-td3 resume {as_argument(path)}"
