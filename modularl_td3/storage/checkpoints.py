"""A run's last two checkpoints, each a `torchrl.checkpoint` directory.

TorchRL gives the container and its manifest. Added here: checksums, syncing before a checkpoint
becomes visible, and an order by time of saving, since a resumed run may go back in steps.
"""

import re
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from torchrl.checkpoint import Checkpoint, CheckpointAdapter, CheckpointError

from modularl_td3.errors import InputError
from modularl_td3.storage import tensor_file, versions
from modularl_td3.storage.atomic import sync, writing
from modularl_td3.storage.folder import resume_command
from modularl_td3.storage.tensor_file import UnreadableFile

MANIFEST = "manifest.json"
MANIFEST_CHECKSUM = "manifest.crc32"
STATE_FILE = "state.td3"


class _Saved(NamedTuple):
    number: int  # counts saves, so that publishing one never has to replace another
    step: int

    @property
    def name(self) -> str:
        return f"{self.number:06d}-step-{self.step}"


class _StateAdapter(CheckpointAdapter):
    adapter_id = "modularl_td3.state"
    format_version = versions.current("checkpoint")

    def save(self, component: Any, path: Path, **options: Any) -> None:
        path.mkdir(parents=True)
        tensor_file.write_tree(path / STATE_FILE, "checkpoint", component)

    def load(self, component: Any, path: Path, **options: Any) -> Any:
        return tensor_file.read_tree(path / STATE_FILE, "checkpoint")


class Checkpoints:
    """Saves and loads nested dicts, lists and tuples of tensors, arrays and plain values.

    Only the holder of the run folder's lock may save.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     checkpoints = Checkpoints(directory)
    ...     for step in (100, 200, 300):
    ...         checkpoints.save({"updates": step // 2}, step)
    ...     checkpoints.steps(), checkpoints.load()
    ([200, 300], {'updates': 150})
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        # Whatever is half written or half deleted lies here, where no reader looks.
        self._scratch = self.directory / ".scratch"
        self._loaded: _Saved | None = None

    def steps(self) -> list[int]:
        """Return the steps that can be asked of `load`, the latest last."""
        return [saved.step for saved in self._history()]

    def save(self, state: Any, step: int) -> None:
        """Make `state` the latest checkpoint. Those at or beyond `step` are superseded."""
        if step < 0:
            raise ValueError(f"A checkpoint's step cannot be negative, but it is {step}.")
        with writing(self.directory):
            shutil.rmtree(self._scratch, ignore_errors=True)
            try:
                self._prune(self._publish(state, step))
            finally:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def load(self, step: int | None = None) -> Any:
        """Return the state saved at `step`, or the latest one, with its tensors on the CPU."""
        saved = self._find(step)
        try:
            state = _read(self.directory / saved.name)
        except UnreadableFile as error:
            raise InputError(
                f"The checkpoint of step {saved.step} in {self.directory} {error}. "
                f"Restore it from a copy. {self._way_back(saved)}"
            ) from error
        except versions.NewerFormat as error:
            raise InputError(f"{error} {self._way_back(saved)}") from error
        self._loaded = saved
        return state

    def load_loop(self, step: int | None = None) -> dict[str, Any]:
        """Return a training loop's state in the current format. The first had no version number."""
        state, source = self.load(step), f"The checkpoint in {self.directory}"
        return versions.upgrade("loop", state, state.get("format_version", 1), source=source)

    def _publish(self, state: Any, step: int) -> _Saved:
        new = _Saved(max((saved.number for saved in self._on_disk()), default=0) + 1, step)
        checkpoint = Checkpoint().register("state", state, adapter=_StateAdapter())
        staged = checkpoint.save(self._scratch / new.name, metadata={"step": step})
        (staged / MANIFEST_CHECKSUM).write_bytes(_checksum(staged / MANIFEST))
        for path in [*staged.rglob("*"), staged]:
            sync(path)
        staged.rename(self.directory / new.name)
        sync(self.directory)
        return new

    def _prune(self, latest: _Saved) -> None:
        earlier = self._history()[:-1]
        # After a step back, what the run resumed from is worth more than what it passed over.
        keep = [latest, self._loaded] if self._loaded in earlier else [latest, *earlier[-1:]]
        self._loaded = None
        for saved in self._on_disk():
            if saved not in keep:
                (self.directory / saved.name).rename(self._scratch / saved.name)

    def _on_disk(self) -> list[_Saved]:
        names = (re.fullmatch(r"(\d{6,})-step-(\d+)", p.name) for p in self.directory.glob("*"))
        return sorted(_Saved(int(name[1]), int(name[2])) for name in names if name)

    def _history(self) -> list[_Saved]:
        """Leave out superseded checkpoints, which a kill before pruning leaves on the disk."""
        history: list[_Saved] = []
        for saved in self._on_disk():
            history = [*(earlier for earlier in history if earlier.step < saved.step), saved]
        return history

    def _find(self, step: int | None) -> _Saved:
        history = self._history()
        if not history:
            raise InputError(
                f"{self.directory} holds no checkpoint. "
                "Restore it from a copy, or train again with another --out."
            )
        for saved in reversed(history):
            if step in (None, saved.step):
                return saved
        raise InputError(
            f"{self.directory} holds no checkpoint of step {step}. "
            f"Choose {' or '.join(str(saved.step) for saved in history)}."
        )

    def _way_back(self, unreadable: _Saved) -> str:
        earlier = [step for step in self.steps() if step < unreadable.step]
        if not earlier:
            return "There is no checkpoint before it."
        command = f"{resume_command(self.directory.parent)} --checkpoint {earlier[-1]}"
        return f"Or go on from the checkpoint before it: `{command}`."


def _read(path: Path) -> Any:
    # `Checkpoint.load` would log a warning after every upgrade of torch, on which this format
    # does not depend.
    try:
        if _checksum(path / MANIFEST) != (path / MANIFEST_CHECKSUM).read_bytes():
            raise UnreadableFile(f"is damaged: {MANIFEST} does not match its checksum")
        record = Checkpoint.manifest(path)["components"]["state"]
        versions.check("checkpoint", record["adapter_version"], source=f"The checkpoint {path}")
        return _StateAdapter().load(None, path / record["path"])
    except FileNotFoundError as error:
        raise UnreadableFile(f"is damaged: {Path(error.filename).name} is missing") from error
    except OSError as error:
        raise UnreadableFile(f"cannot be read ({error.strerror})") from error
    except CheckpointError as error:
        raise UnreadableFile(f"needs a newer TorchRL ({error})") from error


def _checksum(path: Path) -> bytes:
    return b"%08x\n" % zlib.crc32(path.read_bytes())
