"""Nested tensors and plain values in one checksummed file, with nothing pickled.

    modularl-td3 KIND VERSION\\n     every version starts with this line
    the tree, as JSON\\n             with each tensor's dtype and shape
    the tensors' bytes              in the tree's order, row-major, little-endian
    CRC-32 of all of the above      and every version ends with these 4 bytes

`torch.save` would write the whole storage behind a view, and TensorDict's memory maps answer a
full disk with SIGBUS. Neither checks what it reads.
"""

import itertools
import json
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from datetime import date, datetime, time
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from modularl_td3.storage import versions
from modularl_td3.storage.atomic import atomic_write

CHUNK_BYTES = 1 << 22
CHECKSUM_BYTES = 4
TIMES: dict[str, Any] = {"date": date, "datetime": datetime, "time": time}  # as TOML has them


class UnreadableFile(Exception):
    """The message completes a sentence that begins with the file's name."""


def write_tree(path: Path, kind: str, tree: Any) -> None:
    """Replace `path` atomically, using a few megabytes of memory whatever the tree's size."""
    tensors: list[Tensor] = []
    description = json.dumps(_encode(tree, tensors))
    header = f"modularl-td3 {kind} {versions.current(kind)}\n{description}\n"
    checksum = 0
    with atomic_write(path) as file:
        for chunk in itertools.chain([memoryview(header.encode())], *map(_chunks, tensors)):
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.write(checksum.to_bytes(CHECKSUM_BYTES, "little"))


def read_tree(path: Path, kind: str) -> Any:
    """Return what `write_tree` was given, in the current version, with tensors on the CPU."""
    with path.open("rb") as file:
        signature = f"modularl-td3 {kind} ".encode()
        first_line = file.readline(len(signature) + 10)
        if not signature.startswith(first_line[: len(signature)]):
            raise UnreadableFile(f"is not a modularl-td3 {kind} file, or its start is damaged")
        version = re.fullmatch(rb"(\d+)\n", first_line[len(signature) :])
        if not version or not _checksum_holds(file):
            raise UnreadableFile("is damaged: it was cut short or its bytes have changed")
        # Before decoding: a later version may lay out the rest otherwise.
        versions.check(kind, int(version[1]), source=path)
        file.seek(len(first_line))
        tree = _decode(json.loads(file.readline()), file)
    return versions.upgrade(kind, tree, int(version[1]), source=path)


def _checksum_holds(file: BinaryIO) -> bool:
    size = file.seek(-CHECKSUM_BYTES, 2)
    expected = int.from_bytes(file.read(), "little")
    file.seek(0)
    checksum = 0
    for start in range(0, size, CHUNK_BYTES):
        checksum = zlib.crc32(file.read(min(CHUNK_BYTES, size - start)), checksum)
    return checksum == expected


def _encode(value: Any, tensors: list[Tensor]) -> Any:
    """Describe `value` in JSON's types, and add its tensors to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value.detach())
        return {"tensor": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
    if isinstance(value, np.ndarray | np.number | np.bool_):  # np.float64 would pass as a float
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: _encode(torch.from_numpy(np.array(value)), tensors)}
    if isinstance(value, Mapping):
        return {"dict": [_encode(list(item), tensors) for item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), tensors)}
    if isinstance(value, list):
        return [_encode(item, tensors) for item in value]
    if type(value) in TIMES.values():
        return {"time": type(value).__name__, "iso": value.isoformat()}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(
        f"A {type(value).__name__} cannot be saved. Use tensors, arrays, numbers, strings and "
        "None, in dicts, lists and tuples."
    )


def _decode(node: Any, file: BinaryIO) -> Any:
    match node:
        case {"tensor": dtype, "shape": shape}:
            return _read_tensor(file, getattr(torch, dtype), shape)
        case {"array": tensor}:
            return _decode(tensor, file).numpy()
        case {"scalar": tensor}:
            return _decode(tensor, file).numpy()[()]
        case {"dict": items}:
            return dict(_decode(items, file))
        case {"tuple": items}:
            return tuple(_decode(items, file))
        case {"time": kind, "iso": text}:
            return TIMES[kind].fromisoformat(text)
        case list():
            return [_decode(item, file) for item in node]
    return node


def _read_tensor(file: BinaryIO, dtype: torch.dtype, shape: list[int]) -> Tensor:
    """Large ones are mapped, so that a resume needs room for its replay buffer only once."""
    start, size = file.tell(), math.prod(shape) * dtype.itemsize
    if size > CHUNK_BYTES:
        mapped = np.memmap(file, mode="c", offset=start, shape=size)
        file.seek(start + size)
        return torch.from_numpy(mapped).view(dtype).view(shape)
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if size:
        file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]
    return tensor


def _chunks(tensor: Tensor) -> Iterator[memoryview]:
    """Yield the bytes of a tensor of any strides and device, a bounded copy at a time."""
    if tensor.nbytes > CHUNK_BYTES:
        rows = CHUNK_BYTES // tensor[0].nbytes
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _chunks(part)
    elif tensor.numel():
        yield _bytes_of(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
