"""SAC (Haarnoja et al., 2018) as a recipe outside the package, on TorchRL's loss.

    modularl-td3 train Pendulum-v1 --recipe examples.own_recipe:SAC --initial-alpha 0.5

It gets compiled updates, n-step returns, resume, metrics, export and reports, as a built-in does.
"""

from typing import ClassVar

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import TensorSpec
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal
from torchrl.objectives import SACLoss

import modularl_td3 as td3


def gaussian_actor(architecture: td3.Architecture) -> ProbabilisticActor:
    """It samples during collection, and acts on its mean in evaluation and once exported."""
    sizes = architecture.observation_size, 2 * architecture.action_size
    network = MLP(*sizes, num_cells=architecture.hidden_sizes, activation_class=nn.ReLU)
    moments = TensorDictSequential(
        TensorDictModule(network, architecture.observation_keys, ["moments"]),
        TensorDictModule(NormalParamExtractor(), ["moments"], ["loc", "scale"]),
    )
    low, high = torch.tensor([architecture.action_low, architecture.action_high])
    return ProbabilisticActor(
        moments,
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": low, "high": high},
    )


class SAC(td3.OffPolicyRecipe):
    initial_alpha: float = td3.setting(1.0, "the entropy's first weight", positive=True)

    actor = gaussian_actor
    warmup_steps = 5000

    presets: ClassVar = {
        "Pendulum-v1": {
            "steps": 15_000,
            "gamma": 0.98,
            "hidden_sizes": (64, 64),
            "batch_size": 128,
            "lr": 1e-3,
            "warmup_steps": 1000,
        }
    }

    def make_learner(
        self, actor: ProbabilisticActor, architecture: td3.Architecture, action_spec: TensorSpec
    ) -> td3.Learner:
        critics = [self.make_critic(architecture) for _ in range(2)]
        loss = SACLoss(
            actor,
            critics,
            action_spec=action_spec,
            alpha_init=self.initial_alpha,
            loss_function="l2",
        )
        loss.make_value_estimator(gamma=self.gamma)
        adam = {"betas": self.adam_betas, "eps": self.adam_eps}
        return td3.Learner(
            loss,
            phases=[td3.Phase("sac", loss, loss.parameters, moves_targets=True, **adam)],
            lr=self.learning_rate(),
            tau=self.tau,
            batch_size=self.batch_size,
            compile=self.compile,
        )


if __name__ == "__main__":
    run = td3.train("Pendulum-v1", recipe=SAC)
    print(f"Mean return {run.evaluate(episodes=50).mean():.0f}")
