"""TD3 and its relatives as TorchRL components.

`__init__.pyi` lists the names. Each is imported on first use, so that nobody pays for the parts
they leave alone.
"""

import re
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from modularl_td3.importing import without_collecting
from modularl_td3.requirements import blaming_old_releases

_STUB = Path(__file__).with_suffix(".pyi").read_text(encoding="utf-8")
_HOMES = {name: home for home, name in re.findall(r"from (\S+) import (\w+)", _STUB)}
# Type checkers get these two with each setting as a keyword.
_HOMES |= {"train": f"{__name__}.launch.runs", "sweep": f"{__name__}.launch.sweep.api"}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    is_new = _HOMES[name] not in sys.modules
    with blaming_old_releases(), without_collecting() if is_new else nullcontext():
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__]
