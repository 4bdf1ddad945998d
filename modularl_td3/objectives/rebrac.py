"""ReBRAC: Tarasov et al. (2023), arXiv 2305.09836."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from modularl_td3 import checks
from modularl_td3.objectives.support.batches import require
from modularl_td3.objectives.td3 import TD3Loss


class ReBRACLoss(TD3Loss):
    """TD3 for logged data, in which both the actor and the targets stay near the logged actions.

    The batch also needs ("next", "action") and ("next", "has_action"), which `NextAction` writes.
    Distances are summed over actions scaled to ±1. The other arguments are `TD3Loss`'s.

    Args:
        actor_penalty: the weight of ‖π(s) - a‖², beside Q divided by its mean size.
        critic_penalty: the weight of ‖ã - a'‖², which is taken off the next value.
    """

    actor_sees_all_critics = True

    def __init__(
        self,
        *networks: Any,
        actor_penalty: float = 0.05,
        critic_penalty: float = 0.01,
        **options: Any,
    ) -> None:
        super().__init__(*networks, **options)
        self.actor_penalty = checks.amount("actor_penalty", actor_penalty)
        self.critic_penalty = checks.amount("critic_penalty", critic_penalty)

    def q_and_next_values(self, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Return Qᵢ(s, a), and Q'ᵢ(s', ã) - β ‖ã - a'‖²."""
        with torch.no_grad():
            pair = self.smooth_action(self.target_act(batch))
            is_known = require(batch, ("next", "has_action")).reshape(batch.shape)
            penalty = self.critic_penalty * self._distance(pair, batch["next"]) * is_known
        if self.joined_pass:
            q, next_q = self.joined_q_values(batch, pair)
        else:
            q, next_q = self.q_values(batch), self.target_q_values(pair)
        return q, next_q - penalty

    def actor_objective(self, q: Tensor, pair: TensorDictBase, batch: TensorDictBase) -> Tensor:
        """Return β ‖π(s) - a‖² - min Q / mean |min Q|."""
        lowest = q.amin(0)
        size = lowest.detach().abs().mean()
        return self.actor_penalty * self._distance(pair, batch) - lowest / size.where(size > 0, 1)

    def _distance(self, pair: TensorDictBase, logged: TensorDictBase) -> Tensor:
        error = self.unit_action(pair) - self.unit_action(logged)
        return error.square().reshape(*pair.shape, -1).sum(-1)
