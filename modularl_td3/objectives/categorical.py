"""TD3 with distributional critics, as in FastTD3 (Seo et al. 2025, arXiv 2505.22642)."""

import math
from itertools import pairwise
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import ValueEstimators

from modularl_td3 import checks
from modularl_td3.columns import STEPS
from modularl_td3.errors import InputError
from modularl_td3.objectives.adaptive_support import AdaptiveSupport
from modularl_td3.objectives.modern import saturation
from modularl_td3.objectives.support import batches
from modularl_td3.objectives.td3 import TD3Loss


class CategoricalTD3Loss(TD3Loss):
    """A `TD3Loss` whose critics write logits over `atoms` returns, from `v_min` to `v_max`.

    An end that is not given follows the returns, by an `AdaptiveSupport`. Returns beyond the
    support are clipped to it. The metadata of `value_loss` has "support_edge", the targets' mean
    mass on the two outermost atoms, to tell when that happens.

    Args:
        pessimism: moves the target, and the value that the actor maximises, from the critics' mean,
            at 0, to the lowest critic, at 1.
        saturation_penalty: as in `ModernTD3Loss`, against values on a support of ±100.
        delay_actor: as in `TD3Loss`, but off.

    >>> from torchrl.modules import MLP, Actor, ValueOperator
    >>> critic = ValueOperator(MLP(4, 5), in_keys=["observation", "action"])
    >>> actor = Actor(MLP(3, 1))
    >>> CategoricalTD3Loss(actor, critic, bounds=(-1, 1), v_min=-2, v_max=2, atoms=5).support
    tensor([-2., -1.,  0.,  1.,  2.])
    """

    SUPPORTED_VALUE_ESTIMATORS = (ValueEstimators.TD0,)
    actor_sees_all_critics = True
    support: Tensor

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        v_min: float | None = None,
        v_max: float | None = None,
        atoms: int = 101,
        pessimism: float = 1.0,
        saturation_penalty: float = 0.0,
        delay_actor: bool = False,
        **options: Any,
    ) -> None:
        ends = [end for end in (v_min, v_max) if end is not None]
        if not all(low < high for low, high in pairwise([-math.inf, *ends, math.inf])):
            raise InputError(f"v_min is {v_min} and v_max {v_max}. Make them finite and rising.")
        if atoms < 2:
            raise InputError(f"atoms is {atoms}, but must be at least 2.")
        if "loss_function" in options:
            raise InputError("Categorical critics learn by cross-entropy. Leave loss_function out.")
        super().__init__(actor_network, qvalue_network, delay_actor=delay_actor, **options)
        self.pessimism = checks.amount("pessimism", pessimism, most=1)
        self.saturation_penalty = checks.amount("saturation_penalty", saturation_penalty)
        device = self.min_action.device
        self.adaptive: AdaptiveSupport | None = None
        if v_min is None or v_max is None:
            self.adaptive = AdaptiveSupport(atoms, low=v_min, high=v_max).to(device)
            self.learned_buffers = ("support", "adaptive")
            self.register_buffer("support", self.adaptive())
        else:
            self.register_buffer("support", torch.linspace(v_min, v_max, atoms, device=device))

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return Σᵢ cross-entropy(target, Zᵢ(s, a)) and metadata, and write the priorities."""
        logits, next_logits = self.q_and_next_values(tensordict)  # [critics, batch, atoms]
        log_p = self._checked(logits).log_softmax(-1)
        adaptive = self.adaptive if self.training else None
        with torch.no_grad():
            if adaptive is not None:
                self._follow_rewards(adaptive, tensordict)
            next_p = torch.full_like(log_p[0], 1 / len(self.support))
            next_q = torch.zeros_like(next_p[..., 0])
            if next_logits is not None:
                chosen = self.combine_next_values(self._checked(next_logits).softmax(-1))
                terminated = batches.terminated(tensordict, self.tensor_keys, chosen)
                next_p, next_q = chosen.where(~terminated, next_p), self._mean(chosen)
            returns = self.bootstrap(tensordict, self.support.expand_as(next_p))  # r + γz
            target = project(returns, next_p, self.support)
            q, y = self._mean(log_p.exp()), self._mean(target)
            edge = (target[..., 0] + target[..., -1]).mean()
            if adaptive is not None:
                adaptive.observe_values(y)
        losses = self.critic_distance(log_p, target.expand_as(log_p)).sum(0)
        return self.value_result(
            tensordict, losses, q, y, next_state_value=next_q, support_edge=edge
        )

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return minus the critics' blended value of π(s), plus any penalty, and metadata."""
        pair, logits = self.act_and_values(tensordict)
        q = self._mean(self._checked(logits).softmax(-1))  # [critics, batch]
        return self.actor_result(tensordict, self.actor_objective(q, pair, tensordict), q, pair)

    def combine_next_values(self, next_q: Tensor) -> Tensor:
        """Of the probabilities [critics, batch, atoms], favour those with the lowest mean."""
        lowest = self._mean(next_q).argmin(0)
        chosen = next_q.take_along_dim(lowest[None, ..., None], 0).squeeze(0)
        return chosen if self.pessimism == 1 else next_q.mean(0).lerp(chosen, self.pessimism)

    def critic_distance(self, q: Tensor, target: Tensor) -> Tensor:
        """Return the cross-entropy of the log-probabilities `q`, summed over the atoms."""
        return -(target * q).sum(-1)

    def actor_objective(self, q: Tensor, pair: TensorDictBase, batch: TensorDictBase) -> Tensor:
        value = q.amin(0) if self.pessimism == 1 else q.mean(0).lerp(q.amin(0), self.pessimism)
        if not self.saturation_penalty:
            return -value
        unit = (self.support[-1] - self.support[0]) / 200
        return self.saturation_penalty * saturation(self.unit_action(pair), q) - value / unit

    def _follow_rewards(self, adaptive: AdaptiveSupport, batch: TensorDictBase) -> None:
        rewards = batches.require(batch, ("next", self.tensor_keys.reward))
        terminated = batches.require(batch, batches.flags(batch, self.tensor_keys)[0])
        adaptive.observe(rewards, terminated, self.gamma, batch.get(STEPS, None))
        self.support.copy_(adaptive())

    def _mean(self, probabilities: Tensor) -> Tensor:
        # A copy, as the support may move before the backward pass.
        return (probabilities * self.support.clone()).sum(-1)

    def _checked(self, outputs: Tensor) -> Tensor:
        if outputs.shape[-1] != len(self.support):
            raise InputError(
                f"The critics write {outputs.shape[-1]} numbers a row, but atoms is "
                f"{len(self.support)}. Give them one output for each atom."
            )
        return outputs.to(self.support.dtype)


def project(returns: Tensor, probabilities: Tensor, support: Tensor) -> Tensor:
    """Split the probability of each return between the two nearest atoms of an even support."""
    last = len(support) - 1
    position = ((returns - support[0]) / (support[-1] - support[0]) * last).clamp(0, last)
    # `below + 1` is always another atom, so a return that lands on one keeps all its mass.
    # The lower limit turns a NaN return into a NaN loss instead of a bad index.
    below = position.long().clamp(0, last - 1)
    above = probabilities * (position - below).to(probabilities.dtype)
    target = torch.zeros_like(probabilities).scatter_add(-1, below, probabilities - above)
    return target.scatter_add(-1, below + 1, above)
