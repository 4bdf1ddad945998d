"""The update of DQN, on TorchRL's loss."""

from typing import Any

import torch
from torch import Tensor
from torchrl.objectives import DQNLoss

from modularl_td3.columns import Columns
from modularl_td3.learners.base import ReplayLearner, Results
from modularl_td3.learners.optimizers import Adam
from modularl_td3.objectives.functional import evaluating
from modularl_td3.objectives.soft_update import SoftUpdate


class DQNLearner(ReplayLearner):
    """Trains the Q network, and moves its target softly after every update."""

    def __init__(
        self,
        network: Any,
        *,
        gamma: float,
        double_dqn: bool,
        loss_function: str,
        tau: float,
        batch_size: int,
        compile: bool,
        **adam: Any,
    ) -> None:
        loss = DQNLoss(
            network, action_space="categorical", loss_function=loss_function, double_dqn=double_dqn
        )
        loss.make_value_estimator(gamma=gamma)
        optimizer = Adam(lambda: list(network.parameters()), **adam)
        super().__init__(loss, {"critic": optimizer}, batch_size=batch_size, compile=compile)
        self._targets = SoftUpdate(loss, tau=tau)
        self._step = self._capture(self._train, "Q update")

    def _update(self, batch: Columns) -> Tensor:
        self._begin_update()
        squared_error = self._run(self._step, batch)["td_error"]
        self.critic_updates += 1
        return squared_error

    @torch.enable_grad()
    def _train(self, columns: Columns) -> Results:
        batch = self._as_batch(columns)
        # Statistics learn from the states alone, and not from the target's passes.
        with torch.no_grad():
            self.loss.value_network(batch.copy())
        with evaluating(self.loss.value_network):
            loss = self.loss(batch)["loss"]
        self._optimizers["critic"].minimize(loss)
        self._targets.step()
        return {"td_error": batch["td_error"].squeeze(-1), "loss_qvalue": loss.detach()}
