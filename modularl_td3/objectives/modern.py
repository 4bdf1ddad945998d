"""TD3's losses with three later findings, each of which is an argument."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from modularl_td3 import checks
from modularl_td3.columns import STEPS
from modularl_td3.objectives.support.batches import require
from modularl_td3.objectives.td3 import TD3Loss

REMEMBERED_BATCHES = 1000  # by the mean square of the rewards
VALUES = ("pred_value", "target_value", "next_state_value", "state_action_value_actor")


class ModernTD3Loss(TD3Loss):
    """A `TD3Loss` for rewards in any unit, whose actor maximises the mean of the critics.

    Args:
        reward_size: the critics learn from rewards that are scaled to this root mean square a
            step. Values in the metadata are in the rewards' own unit, and errors in the critics'.
            0 leaves the rewards as they are.
        pessimism: moves the target from the critics' mean, at 0, to their minimum, at 1.
        saturation_penalty: the weight of -log(1 - a²) for the actor, with a in ±1. It pulls
            on the input of tanh even where tanh is flat.
        delay_actor: as in `TD3Loss`, but off.

    >>> from torchrl.modules import MLP, Actor, ValueOperator
    >>> critic = ValueOperator(MLP(4, 1), in_keys=["observation", "action"])
    >>> loss = ModernTD3Loss(Actor(MLP(3, 1)), critic, bounds=(-2, 2), pessimism=0.5)
    >>> loss.combine_next_values(torch.tensor([[1.0], [5.0]]))
    tensor([2.])
    """

    actor_sees_all_critics = True
    learned_buffers = ("reward_square", "batches_seen")
    reward_square: Tensor
    batches_seen: Tensor

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        reward_size: float = 0.4,
        pessimism: float = 0.6,
        saturation_penalty: float = 0.01,
        delay_actor: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, delay_actor=delay_actor, **options)
        self.reward_size = checks.amount("reward_size", reward_size)
        self.pessimism = checks.amount("pessimism", pessimism, most=1)
        self.saturation_penalty = checks.amount("saturation_penalty", saturation_penalty)
        self.register_buffer("reward_square", self.min_action.new_zeros(()))
        self.register_buffer("batches_seen", self.min_action.new_zeros(()))

    @property
    def value_unit(self) -> Tensor:
        """The return that a critic's 1 stands for."""
        if not self.reward_size:
            return torch.ones_like(self.reward_square)
        return (self.reward_square.sqrt() / self.reward_size).where(self.reward_square > 0, 1)

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        if self.reward_size and self.training:
            self._measure_rewards(tensordict)
        return self._in_reward_units(*super().value_loss(tensordict))

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        return self._in_reward_units(*super().actor_loss(tensordict))

    def bootstrap(self, batch: TensorDictBase, next_value: Tensor) -> Tensor:
        unit = self.value_unit
        return super().bootstrap(batch, next_value * unit) / unit

    def combine_next_values(self, next_q: Tensor) -> Tensor:
        return next_q.mean(0).lerp(next_q.amin(0), self.pessimism)

    def actor_objective(self, q: Tensor, pair: TensorDictBase, batch: TensorDictBase) -> Tensor:
        return self.saturation_penalty * saturation(self.unit_action(pair), q) - q.mean(0)

    @torch.no_grad()
    def _measure_rewards(self, batch: TensorDictBase) -> None:
        rewards = require(batch, ("next", self.tensor_keys.reward)).to(self.reward_square.dtype)
        square = rewards.square().mean()
        if STEPS in batch:  # a stored reward is then the sum over that many
            square = square / batch[STEPS].to(square.dtype).square().mean()
        share = 1 / self.batches_seen.add_(1).clamp_(max=REMEMBERED_BATCHES)
        self.reward_square.lerp_(square.to(share.dtype), share)

    def _in_reward_units(
        self, loss: Tensor, metadata: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        unit = self.value_unit
        return loss, metadata | {name: metadata[name] * unit for name in VALUES if name in metadata}


def saturation(unit_action: Tensor, q: Tensor) -> Tensor:
    """Return the mean of -log(1 - a²) for each row of the values `q`, [critics, batch]."""
    action = unit_action.reshape(*q.shape[1:], -1)
    return -(1 + 1e-6 - action.square().clamp(max=1)).log().mean(-1)
