"""TorchRL's loss of PPO (Schulman et al., 2017), as a learner's two phases."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.distributions import Categorical
from torchrl.objectives import ClipPPOLoss

from modularl_td3.objectives.phase import Outcome, Phase
from modularl_td3.objectives.support.functional import evaluating


class PPOLoss(ClipPPOLoss):
    def phases(self) -> list[Phase]:
        return [
            Phase("actor", self._actor_phase, self.actor_network.parameters),
            Phase("critic", self._critic_phase, self.critic_network.parameters),
        ]

    def _actor_phase(self, batch: TensorDictBase) -> Outcome:
        with evaluating(self.critic_network.modules()):  # its statistics learn in its own phase
            losses = self(batch)
        return losses["loss_objective"] + losses["loss_entropy"], {"entropy": losses["entropy"]}

    def _critic_phase(self, batch: TensorDictBase) -> Outcome:
        return self.loss_critic(batch)[0].mean()

    def _get_entropy(self, dist: Categorical, adv_shape: torch.Size) -> Tensor:
        """TorchRL synchronises a GPU to see if the entropy is finite. A categorical one is."""
        return dist.entropy().unsqueeze(-1)
