"""The passes through the networks that the equations of TD3 and its variants are made of."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor, nn

from modularl_td3.columns import Columns
from modularl_td3.errors import InputError
from modularl_td3.internals.torchrl import reduce_loss
from modularl_td3.objectives import batches
from modularl_td3.objectives.calls import CalledLoss, within_a_call
from modularl_td3.objectives.critics import Weights
from modularl_td3.objectives.functional import evaluating
from modularl_td3.objectives.noise import TargetNoise
from modularl_td3.objectives.params import tensors_in

SATURATED = 0.99  # of the half-range


class ActorCriticLoss(CalledLoss):
    """A pair is a TensorDict of a state and an action. Values are [critics, batch]."""

    @within_a_call
    def act(self, batch: TensorDictBase) -> TensorDictBase:
        """Return the pair (s, π(s)), with gradients to the actor."""
        state = batch.select(*self._state_keys(), strict=False)
        tensors = self._learning("actor", tensors_in(self.actor_network_params))
        with self._call.shared.reusing(weights="online", side="actor"):
            return self._actor(tensors, state)

    @within_a_call
    def target_act(self, batch: TensorDictBase) -> TensorDictBase:
        """Return the pair (s', π'(s')), from the batch's "next"."""
        keys = self._state_keys()
        if self._call.recurrent:  # a sequence of next states starts wherever the batch's does
            state = batches.next_state(batch, [key for key in keys if key != "is_init"])
            state["is_init"] = batches.require(batch, "is_init")
        else:
            state = batches.next_state(batch, keys)
        if any(map(nn.parameter.is_lazy, tensors_in(self.actor_network_params).values())):
            with evaluating(self._actor.layers):
                self.act(batch)  # gives lazy layers their weights, which the targets then copy
        with self._target("actor_network_params", self._actor.layers) as tensors:
            return self._actor(tensors, state)

    def smooth_action(self, pair: TensorDictBase) -> TensorDictBase:
        """Return the pair with the target noise on its action, within the bounds."""
        pair, key = self.target_noise(pair.copy()), self.tensor_keys.action
        if isinstance(self.target_noise, TargetNoise):  # it has clamped already
            return pair
        return pair.set(key, pair[key].clamp(self.min_action, self.max_action))

    def unit_action(self, pair: TensorDictBase) -> Tensor:
        """Return the action of a batch or a pair, scaled to ±1. Equal bounds give 0."""
        low, high = self.min_action, self.max_action
        action = pair[self.tensor_keys.action]
        return (2 * action - (high + low)) / (high - low).where(high > low, 1)

    @within_a_call
    def q_values(self, pair: TensorDictBase) -> Tensor:
        """Return Qᵢ(s, a) of a batch or a pair, with gradients to the critics."""
        with self._call.shared.reusing(weights="online", side="critics"):
            weights = self._call.critics
            if self.shared_learns_from == "actor" and not self._critics.stacked:
                weights = self._critics.weights(self._learning("critics", weights.all))
            return self._evaluate(weights, pair)

    @within_a_call
    def target_q_values(self, pair: TensorDictBase) -> Tensor:
        """Return Q'ᵢ(s, a), the target critics' values."""
        with self._target("qvalue_network_params", self._critics.layers) as tensors:
            return self._evaluate(self._critics.weights(tensors), pair)

    @within_a_call
    def frozen_q_values(self, pair: TensorDictBase, *, first_only: bool = False) -> Tensor:
        """Return Qᵢ(s, a), or Q₁ as [1, batch], with gradients to the pair alone."""
        tensors = {key: t.detach() for key, t in tensors_in(self.qvalue_network_params).items()}
        layers = self._critics.members[0].layers if first_only else self._critics.layers
        with evaluating(layers), self._call.shared.reusing(weights="online", side="frozen"):
            return self._evaluate(self._critics.weights(tensors), pair, first_only)

    def value_result(
        self, batch: TensorDictBase, losses: Tensor, q: Tensor, target: Tensor, **metadata: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what `value_loss` does, from each row's loss, and write the priorities."""
        _require_one_for_each_row(losses, q)
        q = q.detach()
        errors = (q - target).square()
        priority = errors.amax(0)
        batch.set(self.tensor_keys.priority, priority)
        td_error = errors if self.td_error_per_critic else priority
        metadata |= {"td_error": td_error, "pred_value": q, "target_value": target}
        return reduce_loss(self, losses, batch), metadata

    def actor_result(
        self,
        batch: TensorDictBase,
        losses: Tensor,
        q: Tensor,
        pair: TensorDictBase,
        **metadata: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what `actor_loss` does, from each row's loss."""
        _require_one_for_each_row(losses, q)
        low, high, action = self.min_action, self.max_action, pair[self.tensor_keys.action].detach()
        saturated = (2 * action - (high + low)).abs() >= SATURATED * (high - low)
        metadata["state_action_value_actor"] = q.detach()
        metadata["saturated_actions"] = saturated.float().mean()
        return reduce_loss(self, losses, batch), metadata

    def _evaluate(self, weights: Weights, pair: TensorDictBase, first_only: bool = False) -> Tensor:
        inputs = pair.select(*self._critics.in_keys, strict=False)
        key = self.tensor_keys.state_action_value
        if first_only:
            outputs = self._critics.first(weights, inputs, key)
        elif self.deactivate_vmap:
            outputs = self._critics.looped(weights, inputs, key)
        else:
            outputs = self._critics.batched(weights, inputs, key, self.vmap_randomness)
        return self._as_values(outputs, pair)

    def _as_values(self, outputs: Tensor, batch: TensorDictBase) -> Tensor:
        """Drop the last dimension of 1, and use at least single precision."""
        outputs = outputs.float() if outputs.itemsize < 4 else outputs
        return outputs.squeeze(-1) if outputs.ndim > 1 + batch.ndim else outputs

    def _learning(self, side: str, tensors: Columns) -> Columns:
        held_out = self._held_out(side)
        return {key: t.detach() if id(t) in held_out else t for key, t in tensors.items()}

    @contextmanager
    def _target(self, name: str, layers: list[nn.Module]) -> Iterator[Columns]:
        """Yield the target's tensors, or the online ones of a network that has no target."""
        delayed = f"target_{name}" in self._targets
        tensors = tensors_in(getattr(self, f"target_{name}" if delayed else name))
        weights = "target" if delayed else "online"
        with evaluating(layers), self._call.shared.reusing(weights=weights, side="frozen"):
            yield tensors if delayed else {key: t.detach() for key, t in tensors.items()}

    def _state_keys(self) -> list[NestedKey]:
        written, action = self.actor_network.out_keys, unravel_key(self.tensor_keys.action)
        if action not in written:
            raise InputError(
                f"The actor writes {written}, not {action!r}. "
                "Name its output with loss.set_keys(action=...)."
            )
        return self._observed()


def _require_one_for_each_row(losses: Tensor, q: Tensor) -> None:
    if losses.shape != q.shape[1:]:
        raise InputError(
            f"The losses have shape {list(losses.shape)}, but the values {list(q.shape)} call for "
            f"{list(q.shape[1:])}. Sum over the critics, and over an action's dimensions."
        )
