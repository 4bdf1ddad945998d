"""DQN, on TorchRL's loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import modularl_td3 as td3

if TYPE_CHECKING:
    from tensordict.nn import TensorDictModule
    from torchrl.data import TensorSpec


class DQNRecipe(td3.OffPolicyRecipe, section="DQN"):
    """The recipe `dqn`. Its `actor` is the Q network, and it has no critic."""

    discrete = True

    double_dqn: bool = td3.setting(
        True, "Double DQN: the online network chooses the action that the target network values"
    )
    max_grad_norm: float = td3.setting(
        10.0, "clip the Q network's gradient to this norm; 0 for no clipping"
    )
    epsilon: float = td3.setting(1.0, "probability of a random action at the start", most=1)
    final_epsilon: float = td3.setting(
        0.05, "probability of a random action after epsilon_decay_steps", most=1
    )
    epsilon_decay_steps: int = td3.setting(
        100_000, "steps over which epsilon moves linearly to final_epsilon", positive=True
    )

    updates_per_step = 0.25
    actor: Callable = td3.setting(
        "modularl_td3:make_q_network",
        "the function that builds the Q network from an Architecture",
        writes=("action_value", "action"),
    )
    critic: ClassVar = None  # type: ignore[misc, assignment]
    critic_keys: ClassVar = None  # type: ignore[misc]

    warm_preset: ClassVar = {"epsilon": 0.05}  # or an inherited network would act at random
    presets: ClassVar = {
        "CartPole-v1": {
            "steps": 40_000,
            "hidden_sizes": (64, 64),
            "normalize": True,
            "batch_size": 128,
            "lr": 1e-3,
            "lr_decay_updates": 20_000,
            "tau": 0.02,
            "warmup_steps": 1000,
            "updates_per_step": 0.5,
            "gamma": 0.995,  # a slow drift off the track ends an episode only much later
            "n_steps": 10,
            "epsilon_decay_steps": 10_000,
        }
    }

    def unused(self) -> dict[str, td3.Unused]:
        noise = ("epsilon", "final_epsilon", "epsilon_decay_steps") if self.offline else ()
        return super().unused() | dict.fromkeys(noise, td3.Unused(None, "offline", "false"))

    def make_learner(
        self, actor: TensorDictModule, architecture: td3.Architecture, action_spec: TensorSpec
    ) -> td3.DQNLearner:
        return td3.DQNLearner(
            actor,
            gamma=self.gamma,
            double_dqn=self.double_dqn,
            loss_function="smooth_l1" if self.replay == "lap" else "l2",
            lr=self.learning_rate(),
            betas=self.adam_betas,
            eps=self.adam_eps,
            max_grad_norm=self.max_grad_norm,
            tau=self.tau,
            batch_size=self.batch_size,
            compile=self.compile,
        )

    def make_exploration(self, action_spec: TensorSpec) -> td3.EpsilonGreedy:
        return td3.EpsilonGreedy(
            action_spec,
            epsilon=self.epsilon,
            final_epsilon=self.final_epsilon,
            decay_steps=self.epsilon_decay_steps,
        )
