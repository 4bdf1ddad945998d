"""What TD3, its variants and DDPG share."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import modularl_td3 as td3
from modularl_td3 import defaults

if TYPE_CHECKING:
    from tensordict.nn import TensorDictModule
    from torch import nn
    from torchrl.data import TensorSpec


class ActorCriticRecipe(td3.OffPolicyRecipe, section="Actor and critics"):
    """A recipe with a deterministic actor and its critics, in a `TD3Loss` and a `TD3Learner`.

    As it stands it has one critic, no smoothing and no delay. A subclass adds to what
    `make_critics`, `loss_arguments` and `learner_arguments` return.
    """

    loss: Callable = td3.setting(
        "modularl_td3:TD3Loss", "the loss class: TD3Loss, or one that takes its arguments"
    )
    actor_lr: float | None = td3.setting(
        None, "learning rate of the actor; if unset, lr", splits="lr"
    )
    critic_lr: float | None = td3.setting(
        None, "learning rate of the critics; if unset, lr", splits="lr"
    )
    critic_hidden_sizes: tuple[int, ...] | None = td3.setting(
        None,
        "widths of the critics' hidden layers; if unset, hidden_sizes",
        positive=True,
        most=2**16,
    )
    actor_max_grad_norm: float = td3.setting(
        defaults.OFF, "clip the actor's gradient to this norm; 0 for no clipping"
    )
    critic_max_grad_norm: float = td3.setting(
        defaults.OFF, "clip the critics' gradient to this norm; 0 for no clipping"
    )
    actor_weight_decay: float = td3.setting(defaults.OFF, "weight decay of the actor; 0 for none")
    critic_weight_decay: float = td3.setting(
        defaults.OFF, "weight decay of the critics; 0 for none"
    )
    optimizer: str = td3.setting(
        defaults.UsualName("adam"),
        "the optimiser: Adam adds the weight decay to the gradient, and AdamW applies it to the "
        "weights",
        choices=("adam", "adamw"),
    )
    bf16: bool | None = td3.setting(False, "run the networks in bfloat16 during updates; CUDA only")
    exploration: str = td3.setting(
        "gaussian",
        "the noise on collected actions: Gaussian, Ornstein-Uhlenbeck, Gaussian draws that are "
        "held for some steps, or Gaussian with a scale that each env draws for each episode",
        choices=("gaussian", "ou", "held", "per-env"),
    )
    exploration_noise: float = td3.setting(
        0.1,
        "standard deviation of the exploration noise (with per-env, the largest), as a fraction of "
        "half the action range; 0 for none",
    )
    min_noise: float = td3.setting(
        0.001,
        "smallest standard deviation of exploration noise that an env may draw",
        needs=("exploration", "per-env"),
    )
    ou_theta: float = td3.setting(
        0.15,
        "fraction by which Ornstein-Uhlenbeck noise decays towards 0 in a step",
        most=1,
        needs=("exploration", "ou"),
    )
    noise_hold: float = td3.setting(
        0.5,
        "probability that held noise keeps its draw for the next step",
        most=1,
        needs=("exploration", "held"),
    )
    noise_decay_steps: int = td3.setting(
        0,
        "steps over which the exploration noise falls linearly to noise_floor; 0 keeps it constant",
        needs=("exploration", "gaussian", "ou", "held"),
    )
    noise_floor: float = td3.setting(
        0.1,
        "fraction of exploration_noise that is left after its decay",
        most=1,
        needs=("noise_decay_steps",),
    )
    average_updates: int = td3.setting(
        0,
        "evaluate and save a moving average of the actor's weights, over about this many updates; "
        "0 takes the actor itself",
    )
    prune_sparsity: float = td3.setting(
        0.0,
        "prune until this fraction of the actor's trainable weights is zero; 0 for no pruning",
        most=1,
    )
    prune_amount: float = td3.setting(
        0.1,
        "fraction of the remaining weights that a round of pruning removes",
        positive=True,
        most=1,
        needs=("prune_sparsity",),
    )
    prune_start: int = td3.setting(
        100_000, "step of the first round of pruning", needs=("prune_sparsity",)
    )
    prune_every: int = td3.setting(
        10_000, "steps between rounds of pruning", positive=True, needs=("prune_sparsity",)
    )

    def unused(self) -> dict[str, td3.Unused]:
        noise = ("exploration", "exploration_noise") if self.offline else ()
        return super().unused() | dict.fromkeys(noise, td3.Unused(None, "offline", "false"))

    def make_learner(
        self, actor: TensorDictModule, architecture: td3.Architecture, action_spec: TensorSpec
    ) -> td3.TD3Learner:
        loss = self.make_loss(actor, architecture, action_spec=action_spec)
        return td3.TD3Learner(loss, phases=self.phases(loss), **self.learner_arguments())

    def make_loss(
        self, actor: TensorDictModule, architecture: td3.Architecture, **parts: Any
    ) -> td3.TD3Loss:
        """Build the critics and the loss, which gets `parts` beside its `loss_arguments`."""
        critics, arguments = self.make_critics(architecture), self.loss_arguments() | parts
        if td3.share_encoders(actor, *critics):
            arguments["shared_learns_from"] = "critics"
        loss = self.loss(actor, critics, **arguments)
        if not isinstance(loss, td3.TD3Loss):
            raise td3.InputError(
                f"loss is a {type(loss)}. Give a subclass of this package's TD3Loss."
            )
        return loss

    def phases(self, loss: td3.TD3Loss) -> list[td3.Phase]:
        """Return the phases that the learner runs. By default they are those of the loss."""
        return loss.phases()

    def make_critics(self, architecture: td3.Architecture) -> list[TensorDictModule]:
        """Return the critics that the loss is given."""
        return [self.make_critic(architecture)]

    def make_critic(self, architecture: td3.Architecture, **options: Any) -> TensorDictModule:
        widths = self.critic_hidden_sizes or self.hidden_sizes
        if self.critic_outputs() > 1:
            options.setdefault("outputs", self.critic_outputs())
        return super().make_critic(replace(architecture, hidden_sizes=widths), **options)

    def critic_outputs(self) -> int:
        """Return how many values a critic writes. Above 1, `critic` is passed it as `outputs`."""
        return 1

    def loss_arguments(self) -> dict[str, Any]:
        """Return the keywords for `self.loss`, besides `action_spec`."""
        huber = {"loss_function": "smooth_l1"} if self.replay == "lap" else {}
        has_own_noise = "target_noise" in getattr(self.loss, "keywords", ())
        return {"gamma": self.gamma, **huber, **({} if has_own_noise else self.smoothing())}

    def smoothing(self) -> dict[str, float]:
        """Return the loss's arguments for its default target noise."""
        return {"policy_noise": 0}

    def learner_arguments(self) -> dict[str, Any]:
        """Return the keywords for `TD3Learner`."""
        import torch

        if self.bf16 and not self.device.startswith("cuda"):
            raise td3.InputError(f"bf16 is for CUDA, but device is '{self.device}'. Leave it out.")
        rates = {"actor_lr": self.actor_lr, "critic_lr": self.critic_lr}
        lr, is_usual = self.learning_rate(), isinstance(self.optimizer, defaults.Usual)
        return {
            "lr": None if isinstance(lr, defaults.Usual) else lr,  # a phase may have an optimiser
            **{name: self.learning_rate(rate) for name, rate in rates.items() if rate is not None},
            "betas": self.adam_betas,
            "eps": self.adam_eps,
            "tau": self.tau,
            "policy_delay": 1,
            "batch_size": self.batch_size,
            "actor_max_grad_norm": self.actor_max_grad_norm,
            "critic_max_grad_norm": self.critic_max_grad_norm,
            "actor_weight_decay": self.actor_weight_decay,
            "critic_weight_decay": self.critic_weight_decay,
            "decoupled_weight_decay": None if is_usual else self.optimizer == "adamw",
            "autocast": torch.bfloat16 if self.bf16 else None,
            "compile": self.compile,
        }

    def make_exploration(self, action_spec: TensorSpec) -> nn.Module:
        sigma = self.exploration_noise
        if self.exploration == "per-env":
            if self.min_noise > sigma:
                raise td3.InputError(
                    f"min_noise is {self.min_noise}, above exploration_noise {sigma}. Lower it."
                )
            return td3.EpisodeNoise(action_spec, sigma_min=self.min_noise, sigma_max=sigma)
        decay: dict[str, Any] = {}
        if self.noise_decay_steps:
            decay = {"final_sigma": sigma * self.noise_floor, "decay_steps": self.noise_decay_steps}
        if self.exploration == "ou":
            return td3.OUNoise(action_spec, theta=self.ou_theta, sigma=sigma, **decay)
        if self.exploration == "held":
            return td3.HeldNoise(action_spec, hold=self.noise_hold, sigma=sigma, **decay)
        return td3.GaussianNoise(action_spec, sigma=sigma, **decay)

    def make_keeper(self, actor: TensorDictModule) -> td3.PolicyKeeper:
        if not self.average_updates:
            return super().make_keeper(actor)
        return td3.AveragedPolicy(actor, updates=self.average_updates)

    def make_pruner(self, learner: td3.TD3Learner) -> td3.ActorPruner | None:
        if not self.prune_sparsity:
            return None
        pruner = td3.ActorPruner(
            learner,
            amount=self.prune_amount,
            final_sparsity=self.prune_sparsity,
            start=self.prune_start,
            every=self.prune_every,
        )
        if (reached := pruner.scheduled_sparsity(self.steps)) < self.prune_sparsity:
            warnings.warn(
                f"Pruning reaches only {reached:.0%} in {self.steps:,} steps. "
                "Lower prune_start or prune_every, or train for longer.",
                stacklevel=1,
            )
        return pruner
