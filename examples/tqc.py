"""TQC (Kuznetsov et al., 2020): SAC with quantile critics, whose highest quantiles are dropped."""

from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn import functional as F
from torchrl.envs import ExplorationType

import modularl_td3 as td3

QUANTILES = 15


class TQCLoss(td3.TD3Loss):
    deterministic_sampling_mode = ExplorationType.RANDOM  # so that the actor's passes sample

    def __init__(self, *networks: Any, dropped: int = 1, **options: Any) -> None:
        super().__init__(*networks, delay_actor=False, **options)
        self.dropped = dropped  # for each critic
        self.log_alpha = nn.Parameter(self.min_action.new_zeros(()))

    def value_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        q = self.q_values(batch)  # [critics, B, K]
        with torch.no_grad():
            pair = self.target_act(batch)
            pooled = torch.cat(self.target_q_values(pair).unbind(), dim=-1).sort().values
            kept = pooled[:, : pooled.shape[-1] - self.dropped * len(q)]
            entropy = -pair["action_log_prob"][:, None]
            y = self.bootstrap(batch, kept + self.log_alpha.exp() * entropy)  # [B, kept]
        levels = (torch.arange(q.shape[-1], device=q.device) + 0.5) / q.shape[-1]
        guesses, targets = torch.broadcast_tensors(q[..., None], y[:, None])
        weights = (levels[:, None] - (targets < guesses).float()).abs()
        losses = (weights * F.huber_loss(guesses, targets, reduction="none")).mean((2, 3)).sum(0)
        return self.value_result(batch, losses, q, y)

    def actor_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        pair = self.act(batch)
        q, log_prob = self.frozen_q_values(pair), pair["action_log_prob"]
        alpha = self.log_alpha.detach().exp()
        # α rises while the entropy is below -1 for each dimension of the action.
        tuning = -self.log_alpha * (log_prob.detach() - pair["action"].shape[-1])
        losses = alpha * log_prob - q.mean((0, 2)) + tuning
        return self.actor_result(batch, losses, q, pair, alpha=alpha)


def main(steps: int = 12_000, seed: int = 0, **settings: Any) -> float:
    run = td3.train(
        "Pendulum-v1",
        loss=TQCLoss,
        actor=td3.make_gaussian_actor,
        critic=partial(td3.make_critic, outputs=QUANTILES),
        **{"exploration_noise": 0, "policy_delay": 1, "steps": steps, "seed": seed} | settings,
    )
    return run.evaluate(20).mean().item()


if __name__ == "__main__":
    print(f"Mean return {main():.0f}")
