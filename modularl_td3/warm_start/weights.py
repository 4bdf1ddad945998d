"""Puts an earlier run's networks into a new one."""

import warnings
from typing import Any

import torch
from torch import nn

from modularl_td3.console import console
from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import dotted
from modularl_td3.modules.normalizer import keep_stored_formula
from modularl_td3.policies.loading import KINDS, decision
from modularl_td3.settings.fingerprints import recorded
from modularl_td3.settings.import_names import short_name
from modularl_td3.warm_start.pretrained import Pretrained, Weights

NEAR = 0.05  # of an action's range; bounds that were taken from logged actions fall a little short


def require_same_spaces(earlier: Pretrained, now: Architecture) -> None:
    """Only what the actor observes counts. Critics that observe something else start afresh."""
    then = earlier.architecture
    for describe in _observed, _actions:
        if describe(then) != describe(now):
            raise InputError(
                f"The policy of {earlier.source} {describe(then)}, but this run's {describe(now)}. "
                "Wrap the environment so that they agree, or leave init_from out."
            )
    old, new = (torch.tensor([one.action_low, one.action_high]) for one in (then, now))
    if not torch.equal(old, new):
        fault = f"The policy of {earlier.source} acts {_bounds(then)}, but this run {_bounds(now)}"
        if ((old - new).abs() > NEAR * (new[1] - new[0])).any():
            raise InputError(
                f"{fault}. Wrap the environment in gymnasium.wrappers.RescaleAction, or train "
                "that policy with these bounds."
            )
        warnings.warn(f"{fault}, so its actions are stretched to fit.", stacklevel=1)


def require_same_columns(earlier: Pretrained, columns: dict[str, Any] | None) -> None:
    """The same columns in another order would fit by their shape."""

    def names(table: Any, role: str) -> list[str]:
        given = table.get(role, ()) if isinstance(table, dict) else ()
        return [str(x).lower() for x in (given.split(",") if isinstance(given, str) else given)]

    for role in "observation", "action":
        then, now = names(earlier.columns, role), names(columns, role)
        if any(name in now and now.index(name) != place for place, name in enumerate(then)):
            raise InputError(
                f"The policy of {earlier.source} has the {role} {', '.join(then)}, but this run "
                f"{', '.join(now)}. List the columns in the same order."
            )


def load_actor(earlier: Pretrained, actor: Any, network: nn.Module) -> None:
    builder = short_name(actor)
    try:
        network.load_state_dict(earlier.weights)
    except RuntimeError as error:
        raise InputError(
            f"The policy of {earlier.source} was built by {earlier.actor}, and does not fit the "
            f"network of {builder}. Use the recipe that trained it, or give that function as "
            f"actor. {error}"
        ) from error
    if earlier.sample is not None:
        decision(actor, earlier.architecture, earlier.weights, earlier.sample)
    elif builder != earlier.actor and actor in KINDS.values():
        raise InputError(
            f"The policy of {earlier.source} was built by {earlier.actor}. Its weights fit "
            f"{builder}, which may yet act otherwise. Give that function as actor."
        )


@torch.no_grad()
def load_critics(
    earlier: Pretrained, loss: Any, network: nn.Module, now: Architecture, critic: Any
) -> None:
    """Load all that the loss trains beside the actor, if it fits and reads the same entries."""
    learned_buffers = sorted(getattr(loss, "learned_buffers", ()))
    ours, theirs = loss.state_dict(), dict(earlier.critics)
    keep_stored_formula(loss, theirs)
    in_actor = {tensor.data_ptr() for tensor in network.state_dict().values()}
    trained = {weight.data_ptr() for weight in loss.parameters()} - in_actor
    weights = [n for n, t in _tensors(ours).items() if t.data_ptr() in trained and _is_online(n)]
    parts = {*map(_part, weights), *learned_buffers}
    theirs = {name: tensor for name, tensor in theirs.items() if _part(name) in parts}
    shared = {name for name in theirs if name in ours and ours[name].shape == theirs[name].shape}
    has_more = any(name.endswith(("weight", "bias")) for name in theirs.keys() - shared)
    are_alike = earlier.learned_buffers == learned_buffers and not has_more
    reads_the_same = earlier.architecture.for_critic().observed == now.for_critic().observed
    builder = short_name(recorded(critic)) if critic else ""
    is_built_alike = builder == earlier.critic or not (earlier.critic or _is_users(builder))
    if not (weights and reads_the_same and is_built_alike and are_alike and shared >= {*weights}):
        fresh = "" if not weights else " The critics start afresh, as it has none that fit."
        console.print(f"The actor starts from {earlier.source}.{fresh}")
        return
    for name in shared:
        if ours[name].data_ptr() not in in_actor:  # an encoder that they share stays the actor's
            ours[name].copy_(theirs[name])
        if f"target_{name}" in ours:
            ours[f"target_{name}"].copy_(ours[name])
    if hasattr(loss, "adopt_actor"):  # it trains a copy of some of the actor's layers
        loss.adopt_actor()
    console.print(f"The actor and the critics start from {earlier.source}.")


def _is_users(function: str) -> bool:
    return bool(function) and not function.startswith("modularl_td3:")


def _tensors(state: dict) -> Weights:
    return {name: value for name, value in state.items() if torch.is_tensor(value)}


def _part(name: str) -> str:
    return name.partition(".")[0]


def _is_online(name: str) -> bool:
    return not name.startswith("target_")


def _observed(spaces: Architecture) -> str:
    entries = spaces.for_actor().observed
    return "observes " + ", ".join(f"{dotted(e.key)!r} {list(e.shape)} {e.dtype}" for e in entries)


def _actions(spaces: Architecture) -> str:
    if spaces.num_actions:
        return f"has {spaces.num_actions} discrete actions"
    return f"has actions of shape {list(spaces.action_shape)}"


def _bounds(spaces: Architecture) -> str:
    low, high = ([float(f"{x:.6g}") for x in b] for b in (spaces.action_low, spaces.action_high))
    return f"from {low} to {high}"
