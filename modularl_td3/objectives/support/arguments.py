"""Checks of a loss's arguments."""

from collections.abc import Sequence
from typing import Any

from tensordict import NestedKey, unravel_key
from torch import nn
from torchrl.data import Composite, TensorSpec

from modularl_td3.errors import InputError
from modularl_td3.modules.bounds import ActionBounds
from modularl_td3.objectives.noise import TargetNoise
from modularl_td3.objectives.support.ensemble import Ensemble, copies, ensembles
from modularl_td3.suggestions import suggest


class UnsupportedError(InputError, NotImplementedError):
    """Also caught by programs that expect TorchRL's NotImplementedError or RuntimeError."""


def choice(name: str, value: str, valid: Sequence[str]) -> str:
    if value not in valid:
        raise UnsupportedError(
            f"{name} is {value!r}, but must be one of {valid}. {suggest(str(value), valid)}"
        )
    return value


def action_bounds(spec: TensorSpec | None, bounds: tuple[Any, Any] | None) -> ActionBounds:
    if spec is None and bounds is not None:
        return ActionBounds(*bounds)
    if spec is None or bounds is not None:
        raise InputError(
            "Give 'bounds' or 'action_spec', but not both or none. "
            f"Got bounds={bounds} and action_spec={spec}."
        )
    # `set_keys` comes too late to name the entry, so a lone entry is taken as the action.
    keys = list(spec.keys(True, True)) if isinstance(spec, Composite) else []
    return ActionBounds.from_spec(spec, keys[0] if len(keys) == 1 else "action")


def smoothing(
    module: nn.Module | None, bounds: ActionBounds, sigma: float | None, clip: float | None
) -> nn.Module:
    given: dict[str, Any] = {k: v for k, v in (("sigma", sigma), ("clip", clip)) if v is not None}
    if module is None:
        return TargetNoise(bounds, **given)
    if given:
        raise InputError(
            "policy_noise and noise_clip set up the default target noise, which target_noise "
            "replaces. Pass them to that module instead."
        )
    return module


def sharing(learns_from: str | None, separate_losses: bool) -> str:
    if separate_losses and learns_from not in (None, "actor"):
        raise InputError(
            f"separate_losses=True means shared_learns_from='actor', but that is {learns_from!r}. "
            "Leave separate_losses out."
        )
    learns_from = learns_from or ("actor" if separate_losses else "both")
    return choice("shared_learns_from", learns_from, ("both", "actor", "critics"))


def require_action(actor: Any, key: NestedKey) -> None:
    if key not in actor.out_keys and unravel_key(key) not in actor.out_keys:
        raise InputError(
            f"The actor writes {actor.out_keys}, not {unravel_key(key)!r}. "
            "Name its output with loss.set_keys(action=...)."
        )


def networks(actor: nn.Module, critics: Any, count: int | None) -> tuple[Ensemble, Ensemble]:
    listed = isinstance(critics, list | tuple | nn.ModuleList)
    members = list(critics) if listed else [critics]
    if count is None:
        count = len(members) if listed else 2
    if count < 1:
        raise InputError(f"The loss got {count} critics, but needs at least one.")
    if listed and count != len(members):
        raise UnsupportedError(
            f"num_qvalue_nets is {count}, but must match the length of the list of critics, "
            f"{len(members)}. Leave it out."
        )
    for network in actor, *members:
        if not hasattr(network, "in_keys"):
            raise InputError(
                f"{type(network).__name__} has no in_keys. Wrap it in a TensorDictModule."
            )
    if any(nn.parameter.is_lazy(weight) for member in members for weight in member.parameters()):
        raise InputError("A critic has lazy layers. Call it once before building the loss.")
    return ensembles(actor, members if listed else copies(critics, count, actor), copied=not listed)
