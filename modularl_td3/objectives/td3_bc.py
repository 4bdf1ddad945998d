"""TD3+BC: equation 5 of Fujimoto and Gu (2021), arXiv 2106.06860."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from modularl_td3 import checks
from modularl_td3.objectives.td3 import TD3Loss


class TD3BCLoss(TD3Loss):
    """TD3 for logged data: the actor also imitates the batch's actions.

    The squared error is taken in actions scaled to ±1, so that their unit does not matter. Within
    those bounds it is TorchRL's `TD3BCLoss`. The other arguments are `TD3Loss`'s.

    Args:
        alpha: the weight of the critic's value, which is first divided by its mean size. With 0
            the actor only imitates.

    >>> from tensordict import TensorDict
    >>> from torchrl.modules import MLP, Actor, ValueOperator
    >>> critic = ValueOperator(MLP(4, 1), in_keys=["observation", "action"])
    >>> loss = TD3BCLoss(Actor(MLP(3, 1)), critic, bounds=(-2, 2), alpha=0)
    >>> batch = TensorDict(observation=torch.randn(8, 3), action=torch.ones(8, 1), batch_size=[8])
    >>> value, about = loss.actor_loss(batch)
    >>> torch.isclose(value, about["bc_loss"])
    tensor(True)
    """

    alpha: Tensor

    def __init__(self, *networks: Any, alpha: float = 2.5, **options: Any) -> None:
        super().__init__(*networks, **options)
        self.register_buffer("alpha", self.min_action.new_tensor(checks.amount("alpha", alpha)))

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return -α Q₁(s, π(s)) / mean |Q₁| + (π(s) - a)², and metadata."""
        pair, q = self.act_and_values(tensordict)
        size = q.detach().abs().mean()
        weight = torch.where(size > 0, self.alpha / size, 0)
        error = self.unit_action(pair) - self.unit_action(tensordict)
        imitation = error.square().reshape(*q.shape[1:], -1).mean(-1)
        losses = weight * self.actor_objective(q, pair, tensordict) + imitation
        metadata = {"bc_loss": imitation.detach().mean(), "lmbd": weight}
        return self.actor_result(tensordict, losses, q, pair, **metadata)
