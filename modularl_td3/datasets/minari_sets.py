"""Minari's data sets, read from this machine alone and without building their environment."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from modularl_td3.datasets.arrays import own_arrays
from modularl_td3.datasets.recording import Field, Growing, Recording, cast
from modularl_td3.datasets.roles import Slot
from modularl_td3.errors import InputError, import_extra
from modularl_td3.leaves import Leaf, leaves

DATASET_ID = re.compile(r"[-\w]+(/[-\w]+)*-v\d+")


def local_folder(dataset_id: str) -> Path:
    _import_minari()
    from minari.storage.datasets_root_dir import get_dataset_path

    if not (folder := get_dataset_path(dataset_id)).is_dir():
        raise InputError(
            f"{dataset_id} is no file, and Minari has no such data set in {get_dataset_path()}. "
            f"Check the name, or fetch it first: minari download {dataset_id}"
        )
    return folder


def read_minari(folder: Path) -> Recording:
    """`folder` is the data set's, or the one named data inside it."""
    data = folder / "data" if (folder / "data").is_dir() else folder
    if not (data / "metadata.json").is_file():
        raise InputError(
            f"{folder} is a folder, but no Minari data set: it has no data/metadata.json. "
            "Name a data set's own folder, or a file."
        )
    minari = _import_minari()
    from minari.dataset.minari_storage import MinariStorage

    with _naming_faults(folder):
        if not {"observation_space", "action_space"} <= set(MinariStorage.read_raw_metadata(data)):
            raise InputError(
                f"{folder} does not state its spaces, and Minari would run the code that its "
                "env_spec names to find them. If you trust it, pass the MinariDataset itself."
            )
        dataset = minari.MinariDataset(data)
    return read_dataset(dataset, str(folder))


def read_dataset(dataset: Any, source: str) -> Recording:
    """Read an open `MinariDataset`, which may be a filtered one."""
    declared = _declared(dataset.action_space, source)
    entries = list(leaves(dataset.observation_space))
    lengths: dict[int, int] = {}
    with _naming_faults(source), _without_ghostscript():
        grown: dict[Slot, Growing] = defaultdict(partial(Growing, dataset.total_steps))
        if dataset.storage.FORMAT == "hdf5":
            import h5py

            with h5py.File(Path(dataset.storage.data_path, "main_data.hdf5"), "r") as file:
                own_arrays(file)
        for episode in dataset.iterate_episodes():
            where = f"{source}, episode {episode.id}"
            for slot, values in _steps(episode, entries, dataset.action_space, where):
                grown[slot].append(values)
            lengths[int(episode.id)] = len(episode.rewards)
    if not any(lengths.values()):
        raise InputError(f"{source} has no steps. Check the data set.")
    fields = {slot: Field(values.array(), [".".join(slot)]) for slot, values in grown.items()}
    ids = np.repeat(list(lengths), list(lengths.values()))
    fields["episode",] = Field(ids, ["episode"])

    def place(row: int) -> str:
        return f"{source}, episode {ids[row]}, step {row - np.argmax(ids == ids[row])}"

    return Recording(source, fields, place, declared, from_gymnasium=True)


def _steps(
    episode: Any, entries: list[Leaf], actions: Any, where: str
) -> Iterator[tuple[Slot, np.ndarray]]:
    def shaped(name: str, values: Any, rows: int, shape: tuple[int, ...]) -> np.ndarray:
        values = np.asarray(values)
        if values.shape not in [(rows, *shape), (rows,) if shape == (1,) else None]:
            raise InputError(
                f"{where}: the {name} have shape {list(values.shape)}, but {steps} steps in the "
                f"declared space need {[rows, *shape]}. Record the episode again or filter it out."
            )
        return values.reshape(rows, *shape)

    steps, floats = len(episode.rewards), np.dtype(np.float32)
    for leaf in entries:
        values = leaf.pick(episode.observations)
        if isinstance(leaf.space, spaces.Discrete):
            indices = shaped("observations", values, steps + 1, (1,)) - leaf.space.start
            values = indices == np.arange(leaf.space.n)
            _require(values.any(-1).all(), where, leaf)
        values = shaped("observations", values, steps + 1, leaf.shape)
        stored = cast(values, floats if leaf.dtype.kind == "f" else leaf.dtype)
        _require(
            stored is values or stored.dtype == floats or (stored == values).all(), where, leaf
        )
        keys = tuple(map(str, leaf.path))
        keys = ("observation", *keys) if keys and isinstance(leaf.path[0], int) else keys
        yield ("observation", *keys), stored[:-1]
        yield ("next_observation", *keys), stored[1:]
    taken = shaped("actions", episode.actions, steps, actions.shape or (1,))
    yield ("action",), cast(taken - actions.start if hasattr(actions, "start") else taken, floats)
    scalars = zip(
        ("reward", "terminated", "truncated"),
        (episode.rewards, episode.terminations, episode.truncations),
        strict=True,
    )
    for role, values in scalars:
        yield (role,), cast(shaped(f"values of {role}", values, steps, (1,)), floats)


def _require(holds: Any, where: str, leaf: Leaf) -> None:
    if not holds:
        raise InputError(
            f"{where}: {leaf.key!r} has values that its space, {leaf.space}, cannot hold. "
            "Record the data set with a space that fits them."
        )


def _declared(space: Any, source: str) -> dict[str, Any]:
    if isinstance(space, spaces.Discrete):
        return {"num_actions": int(space.n)}
    if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
        raise InputError(
            f"{source} has actions in {space}, but only a Box of floats or a Discrete can be used."
        )
    return {"action_low": space.low, "action_high": space.high} if space.is_bounded() else {}


def _import_minari() -> Any:
    return import_extra("minari", extra="data", purpose="reading a Minari data set")


@contextmanager
def _naming_faults(source: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{source} needs the 'data' extra: {error}") from error
    except (OSError, ValueError, LookupError, TypeError, AssertionError, RuntimeError) as error:
        raise InputError(
            f"Minari cannot read {source} ({type(error).__name__}: {error}). "
            "Use a whole copy of the data set."
        ) from error


@contextmanager
def _without_ghostscript() -> Iterator[None]:
    """Minari opens frames with Pillow, which would run one that is a PostScript program."""
    from PIL import EpsImagePlugin

    program, EpsImagePlugin.gs_binary = EpsImagePlugin.gs_binary, False
    try:
        yield
    finally:
        EpsImagePlugin.gs_binary = program
