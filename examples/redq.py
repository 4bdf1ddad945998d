"""REDQ (Chen et al., 2021) for a deterministic actor: many critics, a random pair in the target.

modularl-td3 train Pendulum-v1 --loss examples.redq:REDQLoss --num-critics 10
"""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

import modularl_td3 as td3


class REDQLoss(td3.TD3Loss):
    actor_sees_all_critics = True

    def __init__(self, *networks: Any, subset: int = 2, **options: Any) -> None:
        super().__init__(*networks, **options)
        self.subset = subset

    def combine_next_values(self, next_q: Tensor) -> Tensor:
        chosen = torch.rand(len(next_q), device=next_q.device).argsort()[: self.subset]
        return next_q[chosen].amin(0)

    def actor_objective(self, q: Tensor, pair: TensorDictBase, batch: TensorDictBase) -> Tensor:
        return -q.mean(0)


if __name__ == "__main__":
    run = td3.train("Pendulum-v1", loss=REDQLoss, num_critics=10, updates_per_step=4, steps=6000)
    print(f"Mean return {run.evaluate(20).mean():.0f}")
