"""What happens around one call of a TD3 loss, whether a user or a learner makes it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl.envs.utils import exploration_type, set_exploration_type

from modularl_td3.objectives.base import NetworkHolder
from modularl_td3.objectives.critics import Weights
from modularl_td3.objectives.phase import Phase
from modularl_td3.objectives.recurrence import recurrent_layers, unrolling
from modularl_td3.objectives.sharing import SharedResults, shared_layers

Method = TypeVar("Method", bound=Callable[..., Any])
Result = tuple[Tensor, dict[str, Tensor]]

NETWORKS = ("actor_network_params", "qvalue_network_params")
LOSSES = ("forward", "value_loss", "actor_loss")


@dataclass
class Call:
    """What the passes of one call have in common."""

    critics: Weights
    shared: SharedResults
    recurrent: bool
    metadata: dict[str, Tensor] = field(default_factory=dict)  # of both losses, after `forward`


def within_a_call(method: Method) -> Method:
    """Run a method in the call that is under way, or else in one of its own."""

    @wraps(method)
    def wrapper(self: "CalledLoss", *args: Any, **kwargs: Any) -> Any:
        if self._call is not None:
            return method(self, *args, **kwargs)
        self.follow_networks()
        takes_a_batch = len(args) == 1 and not kwargs and isinstance(args[0], TensorDictBase)
        if self._compiles and method.__name__ in LOSSES and takes_a_batch:
            return self._compiled_method(method)(args[0])
        return self._in_a_new_call(method, *args, **kwargs)

    wrapper.opens_a_call = True  # type: ignore[attr-defined]
    return wrapper  # type: ignore[return-value]


class CalledLoss(NetworkHolder):
    """Subclasses write `value_loss` and `actor_loss`."""

    unwatched_attributes = ("_compiled",)
    _call: Call = None  # type: ignore[assignment]  # between calls

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in dir(cls):  # the methods that TorchRL also takes for losses
            if name == "forward" or (name.endswith("loss") and not name.startswith("_")):
                method = inspect.getattr_static(cls, name)
                if inspect.isfunction(method) and not hasattr(method, "opens_a_call"):
                    setattr(cls, name, within_a_call(method))

    @dispatch
    @within_a_call
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return "loss_actor", "loss_qvalue" and the metadata of both, and write the priorities."""
        # The critics go first: their statistics must not change under the actor's graph.
        loss_qvalue, about_critics = self.value_loss(tensordict)
        loss_actor, about_actor = self.actor_loss(tensordict)
        self._call.metadata = about_critics | about_actor
        out = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, **self._call.metadata}
        return TensorDict({key: out[key] for key in self.out_keys_source})

    def phases(self) -> list[Phase]:
        """Tell a `Learner` to train the critics on each update, and the actor on every second.

        A module that a subclass adds learns in each of them whose loss depends on it.
        """
        critic, actor = (partial(self._phase_weights, side) for side in ("critics", "actor"))
        return [
            Phase("critic", self._critic_phase, critic),
            Phase("actor", self._actor_phase, actor, every=2, moves_targets=True),
        ]

    def follow_networks(self) -> bool:
        return self._call is None and super().follow_networks()  # in a call they hold aliases

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Surround a learner's step, so that it is one call and moves no frozen weight."""
        rows = self._critics.frozen_rows()
        before = [row.clone() for row in rows]
        with self._new_call():
            yield
        for row, values in zip(rows, before, strict=True):
            row.copy_(values)

    def _critic_phase(self, batch: TensorDictBase) -> Result:
        loss, about = self._minimised(batch, self.value_loss, leaving_out="loss_actor")
        if (errors := about.get("td_error")) is not None:  # which a subclass may have changed
            batch.set(
                self.tensor_keys.priority, errors.amax(0) if self.td_error_per_critic else errors
            )
        means = {"q_value": "pred_value", "target_value": "target_value"}
        shown = {name: about[key].mean() for name, key in means.items() if key in about}
        return loss, about | {"loss_qvalue": loss} | shown

    def _actor_phase(self, batch: TensorDictBase) -> Result:
        loss, about = self._minimised(batch, self.actor_loss, leaving_out="loss_qvalue")
        return loss, about | {"loss_actor": loss}

    def _minimised(self, batch: TensorDictBase, method: Any, *, leaving_out: str) -> Result:
        """A subclass's own `forward` may add to either loss, so it takes the methods' place."""
        if inspect.unwrap(type(self).forward) is inspect.unwrap(CalledLoss.forward):
            return method(batch)
        outputs = dict(self(batch).items())
        losses = {name: value for name, value in outputs.items() if name.startswith("loss")}
        other = losses.pop(leaving_out, None)
        totals = [loss - other for loss in losses.values() if _depends_on(loss, other)]
        outputs.pop(leaving_out, None)
        return torch.stack(totals[:1] or [*losses.values()]).sum(), self._call.metadata | outputs

    def _phase_weights(self, side: str) -> list[Tensor]:
        modules = [module for name, module in self.named_children() if not name.endswith(NETWORKS)]
        added = [*self.parameters(recurse=False), *(w for one in modules for w in one.parameters())]
        if added:  # a subclass may have made one of the networks its own child as well
            networks = (self._actor, *self._critics.members)
            held = {tensor for network in networks for tensor in network.tensors().values()}
            added = [weight for weight in added if weight not in held]
        return self._weights(side) + added

    @contextmanager
    def _new_call(self) -> Iterator[None]:
        critics = self._critics
        shared = [] if critics.stacked else shared_layers([self.actor_network, *critics.networks])
        recurrent = recurrent_layers([*self._actor.layers, *critics.layers])
        learning = critics.learning(self.qvalue_network_params, may_batch=not self.deactivate_vmap)
        acting: AbstractContextManager = nullcontext()
        if exploration_type() != self.deterministic_sampling_mode:  # as in TorchRL's losses
            acting = set_exploration_type(self.deterministic_sampling_mode)
        with learning as weights, unrolling(recurrent), acting:
            self.__dict__["_call"] = Call(weights, SharedResults(shared), bool(recurrent))
            try:
                yield
            finally:
                del self.__dict__["_call"]

    def _in_a_new_call(self, method: Callable, *args: Any, **kwargs: Any) -> Any:
        with self._new_call():
            return method(self, *args, **kwargs)

    def _compiled_method(self, method: Callable) -> Callable:
        if method not in self._compiled:
            from modularl_td3.objectives.compiled import CompiledMethod  # eager users are spared it

            name = "loss" if method.__name__ == "forward" else method.__name__.replace("_", " ")
            run = partial(self._in_a_new_call, method)
            self._compiled[method] = CompiledMethod(run, self, self._leaves, name)
        return self._compiled[method]

    def _leaves(self) -> list[Tensor]:
        """Return every tensor that a user's optimiser may hold."""
        own = (t for member in self._critics.members for t in member.tensors().values())
        return list(dict.fromkeys([*self.parameters(), *own]))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_compiled": {}}


def _depends_on(total: Tensor, term: Tensor | None) -> bool:
    """Whether one loss has another in it, as a sum that is kept for a log does."""
    if term is None or not (total.requires_grad and term.requires_grad):
        return False
    return torch.autograd.grad(total, term, retain_graph=True, allow_unused=True)[0] is not None
