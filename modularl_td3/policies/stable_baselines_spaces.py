"""The Gymnasium spaces in a model of Stable-Baselines3, read without loading their pickles."""

import base64
import math
import pickletools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from modularl_td3.internals.stable_baselines import space_shape
from modularl_td3.modules.entries import Entry

Stored = Mapping[str, Any]  # an object in "data": its type, its pickle and its fields as text


class Unsupported(Exception):
    """The message says what the model has, after the file's name."""


def space_kind(space: Stored) -> str:
    return space[":type:"].removesuffix("'>").rpartition(".")[2]


def observation_entries(space: Stored) -> tuple[Entry, ...]:
    """Return what `make_env` gives for this space."""
    kind = space_kind(space)
    if kind != "Dict":
        shape = [space["n"]] if kind == "Discrete" else space_shape(space)
        is_bytes = kind == "Box" and space["dtype"] == "uint8"
        is_bytes = is_bytes and [set(one.flat) for one in box_bounds(space)] == [{0}, {255}]
        return (_entry("observation", kind, shape, space.get("dtype", ""), is_bytes),)
    # As in "{'goal': Box(-1.0, 1.0, (3,), float32), 'mode': Discrete(2)}"
    _, *parts = re.split(r"""['"]([^'"]+)['"][:,] (\w+)\(""", space["spaces"])
    entries = []
    for key, kind, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        box = re.search(r"\(([\d, ]*)\), (\w+)\)", text)
        sizes, dtype = box.groups() if kind == "Box" and box else (re.split("[a-z)]", text)[0], "")
        entries.append(
            _entry(key, kind, re.findall(r"\d+", sizes), dtype, text.startswith("0, 255,"))
        )
    return tuple(entries)


def _entry(key: str, kind: str, sizes: Any, dtype: str, is_bytes: bool) -> Entry:
    dtypes = {"Box": dtype.replace("float64", "float32"), "Discrete": "float32"}
    dtypes["MultiBinary"] = "int8"
    if kind not in dtypes:
        raise Unsupported(f"has a {kind} for {key!r}")
    shape = tuple(map(int, sizes))
    if len(shape) == 3 and dtype == "uint8" and is_bytes:  # it is scaled, and maybe transposed
        raise Unsupported(f"has an image for {key!r}")
    return Entry(key, shape or (1,), np.dtype(dtypes[kind]).name)


def box_bounds(space: Stored) -> tuple[np.ndarray, np.ndarray]:
    """The text of the bounds has only the digits that NumPy was set to print, so take the bytes."""
    shape, dtype = space_shape(space), np.dtype(space["dtype"])
    size = math.prod(shape) * dtype.itemsize
    low, high = (
        [each for each in pickled_bytes(space, after=name) if len(each) == size][0]  # noqa: RUF015
        for name in ("low", "high")
    )
    return np.frombuffer(low, dtype).reshape(shape), np.frombuffer(high, dtype).reshape(shape)


def pickled_bytes(stored: Stored, after: str | None = None) -> list[bytes]:
    """List the byte strings in a pickle, from the text `after` on. Nothing in it is run."""
    values = [value for _, value, _ in pickletools.genops(base64.b64decode(stored[":serialized:"]))]
    values = values[values.index(after) :] if after else values
    return [bytes(value) for value in values if isinstance(value, bytes | bytearray)]
