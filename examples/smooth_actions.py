"""A penalty on how far the action moves in a step: CAPS's temporal term (Mysore et al., 2021).

modularl-td3 train Pendulum-v1 --loss examples.smooth_actions:SmoothLoss
"""

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

import modularl_td3 as td3


class SmoothLoss(td3.TD3Loss):
    def __init__(self, *networks: Any, smoothness: float = 0.5, **options: Any) -> None:
        super().__init__(*networks, **options)
        self.smoothness = smoothness

    def actor_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        pair, after = self.act(batch), self.act(batch["next"])
        q = self.frozen_q_values(pair, first_only=True)
        jump = (after["action"] - pair["action"]).square().sum(-1)
        losses = -q[0] + self.smoothness * jump
        # A scalar in the metadata becomes a column of the run's metrics.
        return self.actor_result(batch, losses, q, pair, action_jump=jump.detach().mean())


if __name__ == "__main__":
    print(f"Mean return {td3.train('Pendulum-v1', loss=SmoothLoss).evaluate(20).mean():.0f}")
