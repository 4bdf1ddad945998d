"""Telling apart objects that have no name to be stored by, such as two lambdas or two arrays."""

import hashlib
import pickle
import uuid
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from modularl_td3.settings.import_names import is_literal, name_of, plain

DIGEST = r" ?#[0-9a-f]{8}"


def recorded(value: Any) -> str:
    """Return a function's import name, or else a description that ends in a digest."""
    name = name_of(value) if callable(value) else f"<{type(value).__name__}>"
    return f"{name[:-1]} #{fingerprint(value)}>" if name.startswith("<") else name


def recorded_table(table: Mapping[str, Any]) -> str:
    """As in <fee=1, prices=DataFrame #09c1e2ab>."""
    shown = {
        k: repr(v) if is_literal(plain(v)) else recorded(v).strip("<>") for k, v in table.items()
    }
    return f"<{', '.join(f'{name}={text}' for name, text in sorted(shown.items()))}>"


def fingerprint(value: Any, opaque: Callable[[Any], bytes] | None = None) -> str:
    """Digest code and data, the same in any process. What cannot be read counts as unlike all.

    `opaque` stands in for objects other than containers, numbers, arrays and generators.
    """
    digest = hashlib.sha256()
    for piece in _pieces(value, opaque, {}):
        digest.update(b"%d:%s" % (len(piece), piece))
    return digest.hexdigest()[:8]


def _pieces(value: Any, opaque: Any, seen: dict[int, Any]) -> Iterator[bytes]:
    if isinstance(value, str | bytes | Number | None):
        yield repr(value).encode()
    elif id(value) not in seen or isinstance(value, tuple):
        seen[id(value)] = value  # held, so that no other object gets its id
        yield type(value).__qualname__.encode()
        for part in _parts(value, opaque):
            yield from [part] if isinstance(part, bytes) else _pieces(part, opaque, seen)


def _parts(value: Any, opaque: Any) -> list[Any]:
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, list | tuple | set | frozenset):
        return sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
    if library == "torch" and hasattr(value, "numpy"):
        value, library = value.detach().cpu().double().numpy(), "numpy"
    if library == "numpy":  # a generator too
        is_plain = hasattr(value, "dtype") and value.dtype != object
        return (
            [str(value.dtype), value.shape, value.tobytes()] if is_plain else [pickle.dumps(value)]
        )
    if opaque is not None:
        return [opaque(value)]
    if library == "pandas" and hasattr(value, "to_csv"):
        return [value.to_csv()]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if callable(value) and not (name := name_of(value)).startswith("<"):
        return [name]
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
        names = _names(value.__code__)
        used = {name: one for name, one in value.__globals__.items() if name in names}
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
    if isinstance(value, type):
        own = {name: one for name, one in vars(value).items() if name[:2] != "__" or callable(one)}
        return [value.__qualname__, value.__bases__, own]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # a lock, a socket or a device
        return [uuid.uuid4().hex]
    return [list(one) if isinstance(one, Iterator) else one for one in reduced]


def _names(code: CodeType) -> set[str]:
    inner = (_names(one) for one in code.co_consts if isinstance(one, CodeType))
    return set(code.co_names).union(*inner)


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
