"""Which attributes of which objects the guard looks at."""

import sys
import sysconfig
from argparse import Namespace
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from tensordict import TensorDictBase
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

MODULE_FIELDS = vars(nn.Module())
# A module's parameters, buffers, submodules and hooks, but for the hooks of saving and loading.
REGISTRIES = [
    name
    for name, value in MODULE_FIELDS.items()
    if isinstance(value, dict) and "state_dict" not in name
]
FRAMEWORKS = ("torch", "tensordict", "torchrl")
INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


def may_enter(value: object, holder: type) -> bool:
    """Whether an object is a part of its holder, unlike a library's logger, env or buffer."""
    if isinstance(value, LRScheduler):  # a step sees only the rates that it sets
        return False
    if is_dataclass(value) or isinstance(value, SimpleNamespace | Namespace | Optimizer):
        return True
    package = _package(type(value))
    related = package in (_package(holder), __name__.partition(".")[0])
    return package not in FRAMEWORKS and (related or not _is_installed(package))


def watched_names(value: Any) -> list[str]:
    """The names in `vars(value)` that matter, other than a module's registries."""
    from modularl_td3.internals.torchrl import CACHES, ENTRIES

    attributes = getattr(value, "__dict__", {})
    if isinstance(value, TensorDictBase):
        return [name for name in ENTRIES if name in attributes]
    skipped = _unwatched(value)
    if isinstance(value, nn.Module):
        skipped |= MODULE_FIELDS.keys() - {"training"}
        if any(_package(base) == "torchrl" for base in type(value).__mro__):
            skipped |= CACHES
    if isinstance(value, Optimizer):  # its private attributes are bookkeeping, or hooks
        skipped |= {name for name in attributes if name[0] == "_" and "step_p" not in name}
    return sorted(attributes.keys() - skipped)


def watched_slots(value: object) -> list[str]:
    slots = _slots(type(value))  # type: ignore[arg-type]
    return [name for name in slots if name not in _unwatched(value) and hasattr(value, name)]


def _unwatched(value: object) -> set[str]:
    scopes = [getattr(value, "__dict__", {}), *map(vars, type(value).__mro__)]
    return {name for scope in scopes for name in scope.get("unwatched_attributes", ())}


@cache
def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [
        n for n, member in members if isinstance(member, MemberDescriptorType) and n[:2] != "__"
    ]


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@cache
def _is_installed(package: str) -> bool:
    if package in sys.stdlib_module_names:
        return True
    file = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    return "site-packages" in file.parts or any(map(file.is_relative_to, INSTALLED))
