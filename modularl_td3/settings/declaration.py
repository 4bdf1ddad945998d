"""Declaring settings: each is an annotated attribute of a class."""

import inspect
from collections import ChainMap
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from types import NoneType, UnionType
from typing import Any, ClassVar, Union, dataclass_transform, get_args, get_origin, get_type_hints

from modularl_td3.errors import InputError
from modularl_td3.settings.values import Rule, Setting
from modularl_td3.suggestions import suggest

SCALARS = (bool, int, float, str)
ARGUMENTS = (
    *("out", "config", "callback", "help", "command", "path", "checkpoint", "format_version"),
    *("seeds", "grid", "jobs"),  # of a sweep
)
# The kinds of value that each of these rules can be checked on.
RULE_KINDS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("least", "most", "below", "positive"), (int, float)),
    "choices": (str,),
    "writes": (Callable,),
}


def setting(default: Any, help: str, **limits: Any) -> Any:
    """Declare a setting of a recipe. Its annotation gives its type.

    One that a subclass declares again keeps the limits that it does not name.

    Args:
        default: Its value unless one is given. None leaves it to the recipe's `derived`.
        help: What `--help` says of it.
        least, most, below, positive: The limits of a number. It is at least 0 unless `least` says
            otherwise, and `positive` excludes 0.
        choices: The values that a `str` may have.
        needs: A tuple of another setting's name, then the values with which this one applies: by
            default any but 0, False and None. With another value, giving this one is refused.
        splits: A more general setting, as `lr` is for `actor_lr`. Giving that resets this one to
            None.
        writes: For a function that builds a network, the keys that the network must write.

    >>> import modularl_td3 as td3
    >>> class Penalised(td3.TD3Recipe):
    ...     penalty: float = td3.setting(0.1, "the weight of the penalty", most=1)
    >>> Penalised.penalty
    0.1
    """
    Rule(help, **limits)  # refuses an unknown limit here, where it is written
    return field(default=_hashable(default), metadata={"help": help, **limits})


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Settings:
    """Each subclass is a frozen dataclass. `section` heads its new settings in `--help`."""

    section: ClassVar[str]

    def __init_subclass__(cls, section: str | None = None) -> None:
        cls.section = section or cls.__name__
        inherited, own, hints = _fields(cls), inspect.get_annotations(cls), get_type_hints(cls)
        for name, value in vars(cls).items():
            if name in inherited:  # or a dataclass would keep the parent's default
                own.setdefault(name, hints[name])
            elif name not in own and _looks_like_a_setting(cls, name, value):
                raise InputError(
                    f"{cls.__name__}.{name} has no annotation, and no base class has that setting. "
                    f"Annotate it with its type, or with ClassVar. {suggest(name, inherited)}"
                )
        for name in own.keys() & vars(cls).keys():
            if ClassVar not in (hints[name], get_origin(hints[name])):
                setattr(cls, name, _hashable(vars(cls)[name]))
        cls.__annotations__ = own
        dataclass(frozen=True, kw_only=True)(cls)
        # Refuses a faulty declaration now. Uncached, as cloudpickle adds the attributes later.
        _described.__wrapped__(cls)


def settings_of(kind: Any) -> dict[str, Setting]:
    """Return the settings of a recipe's class or of a group."""
    return _described(kind)


@cache
def _described(kind: Any) -> dict[str, Setting]:
    described: dict[str, Setting] = {}
    hints = get_type_hints(kind)
    for own in fields(kind):
        name = f"{kind.__name__}.{own.name}"
        homes: list[Any] = [base for base in kind.__mro__ if own.name in _fields(base)]
        declared = ChainMap(*(_fields(base)[own.name].metadata for base in homes))
        rule = Rule(**declared) if declared else Rule("", least=float("-inf"))
        if own.default is MISSING:
            raise InputError(f"The setting {name} has no default. Give it one, such as None.")
        if own.name in ARGUMENTS:
            raise InputError(f"The setting {name} is named like an argument of a run. Rename it.")
        if isinstance(rule.needs, str) or not all(isinstance(word, str) for word in rule.needs):
            raise InputError(
                f"{name} needs {rule.needs!r}, but that must be a tuple of names, such as "
                "('history',) or ('replay', 'lap'). For another condition, override unused()."
            )
        for other in filter(None, (*rule.needs[:1], rule.splits)):
            if other not in hints:
                raise InputError(f"{name} refers to {other!r}, no setting. {suggest(other, hints)}")
        described[own.name] = Setting(
            own.name, own.default, rule, homes[-1].section, **_type(name, hints[own.name])
        )
        if own.metadata:
            _refuse_idle_rules(name, described[own.name])
    return described


def values_of(settings: Any, group: type) -> dict[str, Any]:
    """Return one group's values, by name."""
    return {own.name: getattr(settings, own.name) for own in fields(group)}


def _refuse_idle_rules(name: str, declared: Setting) -> None:
    for rule, kinds in RULE_KINDS.items():
        is_given = getattr(declared.rule, rule) != getattr(Rule, rule)
        if is_given and (declared.item or declared.kind) not in kinds:
            raise InputError(
                f"{name} declares {rule}, which applies only to a setting of "
                f"{' or '.join(kind.__name__ for kind in kinds)}. Leave it out."
            )


def _type(name: str, hint: Any) -> dict[str, Any]:
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    kind, *others = (option for option in options if option is not NoneType)
    origin, items = get_origin(kind) or kind, get_args(kind)
    described = {"kind": origin, "optional": NoneType in options}
    if not others and origin in (*SCALARS, dict, Callable):
        return described
    if not others and origin is tuple and set(items) - {...} in ({int}, {float}, {str}):
        return described | {"item": items[0], "length": None if ... in items else len(items)}
    raise InputError(
        f"The setting {name} is annotated {hint}, but must be a bool, int, float, str, dict, "
        "Callable or a tuple of numbers or of names, such as tuple[int, ...]. It may allow None."
    )


class _Table(dict):
    __hash__ = object.__hash__  # type: ignore[assignment]


def _hashable(default: Any) -> Any:
    """A dataclass refuses any other default. Each run converts it to a copy of its own."""
    if isinstance(default, dict):
        return _Table(default)
    return tuple(default) if isinstance(default, list) else default


def _looks_like_a_setting(cls: type, name: str, value: object) -> bool:
    is_new = not any(hasattr(base, name) for base in cls.__bases__)
    is_plain = isinstance(value, (*SCALARS, tuple, list))
    return is_new and is_plain and name[0].islower() and name != "section"


def _fields(base: type) -> dict[str, Any]:
    return getattr(base, "__dataclass_fields__", {})
