"""Lays a learner's options over the phases that a loss declares."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from torch import nn

from modularl_td3.defaults import Usual
from modularl_td3.errors import InputError
from modularl_td3.objectives.phase import DeclaresPhases, Phase
from modularl_td3.suggestions import suggest

T = TypeVar("T")
PerPhase: TypeAlias = T | Mapping[str, T | None] | None  # one for all, or by the phases' names


def phases_of(loss: nn.Module, given: Iterable[Phase] | None) -> list[Phase]:
    if given is None and isinstance(loss, DeclaresPhases):
        given = loss.phases()
    elif given is None:
        given = [Phase("main", loss, loss.parameters, moves_targets=True)]
    phases = list(given)
    if not phases or not all(isinstance(phase, Phase) for phase in phases):
        raise InputError(f"phases is {phases!r}, but must be a list of one Phase or more.")
    names = [phase.name for phase in phases]
    for name in names:
        is_free = isinstance(name, str) and name != "loss" and not hasattr(nn.ModuleDict, name)
        if not (is_free and name.isidentifier() and names.count(name) == 1):
            raise InputError(
                f"A phase is named {name!r}, which is taken or is not one word. Rename it."
            )
    return phases


def by_phase(option: str, value: PerPhase[T], names: list[str]) -> dict[str, T]:
    """Return the values that are given. A single one is for all of `names`."""
    values = value if isinstance(value, Mapping) else dict.fromkeys(names, value)
    for name in values.keys() - names:
        raise InputError(
            f"{option} names the phase {name!r}, but those that it can be set for are {names}. "
            f"{suggest(str(name), names)}"
        )
    return {name: one for name, one in values.items() if one is not None}


def with_options(phases: list[Phase], **options: PerPhase[Any]) -> list[Phase]:
    """An option fills in what a phase leaves open, and must agree with what it declares."""
    result = {phase.name: phase for phase in phases}
    for option, given in options.items():
        fitting = [one.name for one in result.values() if one.objective is not None]
        if option != "max_grad_norm" and not isinstance(given, Mapping):
            # If no phase uses Adam, each is given the option, and the first refuses it.
            fitting = [name for name in fitting if result[name].optimizer is None] or fitting
        for name, value in by_phase(option, given, fitting).items():
            declared = getattr(result[name], option)
            if isinstance(value, Usual):
                continue
            if not (declared is None or isinstance(declared, Usual) or declared == value):
                raise InputError(
                    f"The loss declares {option}={declared!r} for its {name} phase, but the "
                    f"learner is given {value!r}. Set it in one place."
                )
            changes: dict[str, Any] = {option: value}
            if option == "optimizer":
                changes["weights"] = None  # it holds its own
            result[name] = replace(result[name], **changes)
    return list(result.values())
