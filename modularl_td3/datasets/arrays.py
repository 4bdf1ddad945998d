"""Logs as named arrays, in .npz and HDF5 files."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modularl_td3.datasets.recording import Field, Recording, cast, counted_row, stored_type
from modularl_td3.datasets.roles import OBSERVATIONS, Names, Slot, assign
from modularl_td3.errors import InputError, import_extra
from modularl_td3.memory import require_memory

NESTING = "[/.]"  # "observations/goal" and "observations.goal" are entries of a Dict


def read_npz(path: Path, given: Names) -> Recording:
    def read(name: str) -> np.ndarray:
        try:
            return np.asarray(archive[name])
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise InputError(
                f"{name!r} in {path} holds pickled objects, which could run code. Save plain "
                f"arrays: episodes end to end, and a Dict's entries as '{name}/KEY'."
            ) from None

    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return _gather(path, given, archive.files, read)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read as .npz ({error}). Use a whole copy of what numpy.savez wrote."
        ) from error


def read_hdf5(path: Path, given: Names) -> Recording:
    def read(name: str) -> np.ndarray:
        what = f"{name!r} in {path}"
        require_memory(file[name].nbytes, "cpu", what=what, fix="Use a part of the log")
        return np.asarray(file[name][()])

    h5py = import_extra("h5py", extra="data", purpose=f"reading {path.name}")
    try:
        with h5py.File(path, "r") as file:
            return _gather(path, given, own_arrays(file), read)
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(
            f"{path} cannot be read as HDF5 ({error}). Use a whole copy of the file."
        ) from error


def own_arrays(file: Any) -> list[str]:
    """List an open HDF5 file's arrays, and refuse it if reading them would open other files."""
    from h5py import h5d, h5l, h5o

    links: list[tuple[bytes, int]] = []
    file.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
    foreign = [name for name, kind in links if kind not in (h5l.TYPE_HARD, h5l.TYPE_SOFT)]
    arrays = []
    for name, _ in () if foreign else links:  # a soft link may lead to an external one
        if isinstance(opened := h5o.open(file.id, name), h5d.DatasetID):
            layout = opened.get_create_plist()
            if layout.get_external_count() or layout.get_layout() == h5d.VIRTUAL:
                foreign.append(name)
            arrays.append(name.decode(errors="replace"))
    if foreign:
        raise InputError(
            f"{foreign[0].decode(errors='replace')!r} in {file.filename} refers to another file, "
            "and a log may not open others. Copy the values into this one."
        )
    return arrays


def _gather(
    path: Path, given: Names, arrays: Sequence[str], read: Callable[[str], np.ndarray]
) -> Recording:
    def find(name: str) -> list[str]:
        return [name] if name in known else [k for k in known if k.lower() == name.lower()]

    groups = [name[: cut.start()] for name in arrays for cut in re.finditer(NESTING, name)]
    known = list(dict.fromkeys([*arrays, *groups]))
    fields = {}
    for slot, names in _with_entries(assign(given, find, known, path), arrays, path):
        parts = [_field(slot[0], name, read(name), path) for name in names]
        fields[slot] = parts[0] if len(parts) == 1 else _side_by_side(slot[0], parts, path)
    return Recording(str(path), fields, partial(counted_row, path))


def _with_entries(found: Names, arrays: Sequence[str], path: Path) -> Iterator[tuple[Slot, list]]:
    """Replace a group by the arrays in it, in the order of a Gymnasium Dict."""
    for slot, names in found.items():
        if not (groups := [name for name in names if name not in arrays]):
            yield slot, names
        elif len(names) == 1 and slot[0] in OBSERVATIONS:
            for name in sorted(arrays):
                if inside := re.fullmatch(f"{re.escape(names[0])}{NESTING}(.+)", name):
                    yield (*slot, *re.split(NESTING, inside[1])), [name]
        else:
            raise InputError(
                f"{groups[0]!r} in {path} is a group of arrays. Name those that hold the "
                f"{slot[0]}, as in columns={{{slot[0]!r}: ['{groups[0]}/NAME']}}."
            )


def _field(role: str, name: str, values: np.ndarray, path: Path) -> Field:
    if role == "episode" and values.ndim == 1 and values.dtype.kind in "SUO":
        values = np.unique(values, return_inverse=True)[1]
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise InputError(
            f"{name!r} in {path} is of type {values.dtype} and shape {list(values.shape)}, but "
            "must be an array of real numbers with one row a step."
        )
    values = cast(values, stored_type(role, values.dtype))
    return Field(values if values.ndim > 1 else values[:, None], [name])


def _side_by_side(role: str, parts: list[Field], path: Path) -> Field:
    if len({len(part.values) for part in parts}) > 1 or not len(parts[0].values):
        rows = ", ".join(f"{len(part.values):,} of {part.names[0]!r}" for part in parts)
        raise InputError(f"{path} has these rows: {rows}. Give each one row a step.")
    values = np.hstack([part.values.reshape(len(part.values), -1) for part in parts])
    labels = [part.label(index) for part in parts for index in range(part.values[0].size)]
    return Field(
        cast(values, stored_type(role, values.dtype)), [x.replace("'", "") for x in labels]
    )
