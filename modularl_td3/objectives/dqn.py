"""TorchRL's loss of DQN (Mnih et al., 2015), as a learner's phase."""

import torch
from tensordict import TensorDictBase
from torchrl import objectives

from modularl_td3.objectives.phase import Outcome, Phase
from modularl_td3.objectives.support.functional import evaluating


class DQNLoss(objectives.DQNLoss):
    def phases(self) -> list[Phase]:
        return [Phase("critic", self._q_phase, self.value_network.parameters, moves_targets=True)]

    def _q_phase(self, batch: TensorDictBase) -> Outcome:
        # Statistics learn from the states alone, and not from the target's passes.
        with torch.no_grad():
            self.value_network(batch.copy())
        after, terminated = batch["next"], batch["next", self.tensor_keys.terminated].bool()
        for key in self.value_network.in_keys:  # a terminal state has no value, and may be NaN
            ended = terminated.reshape(*batch.shape, *[1] * (after[key].ndim - batch.ndim))
            after[key] = after[key].masked_fill(ended, 0)
        with evaluating(self.value_network.modules()):
            return {"loss_qvalue": self(batch)["loss"]}
