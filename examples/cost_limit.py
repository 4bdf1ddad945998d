"""Keep a cost from the environment's info under a limit, with a Lagrange multiplier."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

import modularl_td3 as td3

LIMIT = 0.25  # on the mean cost of a step, which a throttle of 0.5 just meets


class Boat(gym.Env):
    """The reward is the speed, and the cost is the fuel: the square of the throttle."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.speed, self.time = self.np_random.uniform(-1, 1, 1).astype(np.float32), 0
        return self.speed, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.speed, self.time = (self.speed + action) / 2, self.time + 1
        return self.speed, float(self.speed[0]), False, self.time == 50, {"fuel": action[0] ** 2}


class LagrangianLoss(td3.TD3Loss):
    """Each critic writes two values: that of the rewards, and that of the negated costs."""

    def __init__(self, *networks: Any, **options: Any) -> None:
        super().__init__(*networks, **options)
        self.log_price = nn.Parameter(torch.zeros(()))

    def bootstrap(self, batch: TensorDictBase, next_value: Tensor) -> Tensor:
        both = torch.cat([batch["next", "reward"], -batch["next", "info", "fuel"]], dim=-1)
        return super().bootstrap(batch.copy().set(("next", "reward"), both), next_value)

    def actor_objective(self, q: Tensor, pair: TensorDictBase, batch: TensorDictBase) -> Tensor:
        return -(q[0, :, 0] + self.log_price.detach().exp() * q[0, :, 1])

    def price_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The price rises while the policy's cost is over the limit, and falls while under it."""
        with torch.no_grad():
            cost = -(1 - self.gamma) * self.act_and_values(batch)[1][0, :, 1].mean()
        return self.log_price * (LIMIT - cost), {"price": self.log_price.exp()}

    def phases(self) -> list[td3.Phase]:
        price = td3.Phase("price", self.price_loss, [self.log_price], every=2, lr=1e-3)
        return [*super().phases(), price]


def main(steps: int = 15_000, seed: int = 0) -> float:
    """Return the fuel that the policy burns in a step."""
    run = td3.train(
        Boat,
        info_keys=["fuel"],
        loss=LagrangianLoss,
        critic=partial(td3.make_critic, outputs=2),
        hidden_sizes=(64, 64),
        lr=1e-3,
        tau=0.05,
        gamma=0.8,
        policy_noise=0.05,
        warmup_steps=500,
        steps=steps,
        seed=seed,
    )
    return td3.make_env(Boat, seed=seed).rollout(50, run.policy)["action"].square().mean().item()


if __name__ == "__main__":
    print(f"Fuel in a step: {main():.3f}, with a limit of {LIMIT}")
