"""What a learner minimises for each side of a TD3 loss, and over which weights."""

import inspect
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from modularl_td3 import defaults
from modularl_td3.objectives.phase import Phase
from modularl_td3.objectives.support.sharing import one_call

Result = tuple[Tensor, dict[str, Tensor]]


def td3_phases(loss: Any, usual_forward: Any) -> list[Phase]:
    """A subclass's own `forward` may add to either loss, so it takes the two methods' place."""
    own = inspect.unwrap(type(loss).forward) is not inspect.unwrap(usual_forward)
    critic, actor = (partial(_weights, loss, side) for side in ("critics", "actor"))
    every = defaults.POLICY_DELAY
    return [
        Phase("critic", partial(_critic_objective, loss, own), critic),
        Phase(
            "actor", partial(_actor_objective, loss, own), actor, every=every, moves_targets=True
        ),
    ]


def _critic_objective(loss: Any, by_forward: bool, batch: TensorDictBase) -> Result:
    value, metadata = _all_but("loss_actor", loss, batch) if by_forward else loss.value_loss(batch)
    if (errors := metadata.get("td_error")) is not None:  # which a subclass may have changed
        batch.set(loss.tensor_keys.priority, errors.amax(0) if loss.td_error_per_critic else errors)
    means = {"q_value": "pred_value", "target_value": "target_value"}
    shown = {name: metadata[key].mean() for name, key in means.items() if key in metadata}
    return value, metadata | {"loss_qvalue": value} | shown


def _actor_objective(loss: Any, by_forward: bool, batch: TensorDictBase) -> Result:
    value, metadata = _all_but("loss_qvalue", loss, batch) if by_forward else loss.actor_loss(batch)
    return value, metadata | {"loss_actor": value}


def _all_but(name: str, loss: Any, batch: TensorDictBase) -> Result:
    """Sum the entries named "loss…", each once: a total stands for the entries that are in it."""
    with one_call() as call:
        outputs = dict(loss(batch).items())
    other = outputs.pop(name, None)
    terms = [term for key, term in outputs.items() if key.startswith("loss")]
    if totals := [term for term in terms if _contains(term, other)]:
        outside = [t for t in terms if not (_contains(t, other) or _contains(totals[0], t))]
        terms = [totals[0] - other, *outside]
    return torch.stack(terms).sum(), call.metadata | outputs


def _contains(total: Tensor, term: Tensor | None) -> bool:
    if term is None or not (total.requires_grad and term.requires_grad):
        return False
    return torch.autograd.grad(total, term, retain_graph=True, allow_unused=True)[0] is not None


def _weights(loss: Any, side: str) -> list[Tensor]:
    """One side's weights, frozen or not, and those of the modules that a subclass has added."""
    own = loss.side_weights(side)
    added = [*loss.parameters(recurse=False)]
    for name, child in loss.named_children():
        if not name.endswith(("actor_network_params", "qvalue_network_params")):
            added += child.parameters()
    if added:  # a subclass may have made one of the networks its own child as well
        held = {weight for network in loss.networks() for weight in network.parameters()}
        added = [weight for weight in added if weight not in held]
    return own + added
