"""The settings that several recipes share. 0 turns a feature off, and None derives a value."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from modularl_td3.settings.declaration import Sizes, setting

BATCH_STEPS = 50  # enough to hide the loop's own cost


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Run"""

    discrete: ClassVar[bool] = False  # the kind of actions that the recipe is for

    env: str | None = setting(
        None, "a Gymnasium id, module:Id or module:function()", takes_objects=True
    )
    recipe: str = setting("td3", "the algorithm")
    steps: int = setting(1_000_000, "environment steps in all, summed over envs", positive=True)
    seed: int = setting(0, "fixes the weights, the noise and the episodes", most=2**31 - 1)
    num_envs: int | None = setting(None, "environments in all (one a worker)", positive=True)
    device: str = setting("cpu", "cpu, cuda or cuda:N")
    backend: str = setting(
        "auto", "whose version of the task runs", choices=("auto", "gymnasium", "batched")
    )
    preset: bool = setting(True, "start from the task's preset, if it has one")
    compile: bool = setting(True, "compile the update and the rollout")
    threads: int | None = setting(
        None, "PyTorch's threads (as many as the networks can use)", positive=True, most=1024
    )
    workers: int | None = setting(None, "processes that collect (0, or 2 on Ray)")
    ray_address: str | None = setting(None, "collect on Ray: HOST:PORT, or local")
    frames_per_batch: int | None = setting(
        None, "steps collected between spells of learning (50, or one of each env)", positive=True
    )
    log_every: int | None = setting(
        None, "steps between rows of metrics (1,000, more beyond 50 envs)", positive=True
    )
    eval_every: int | None = setting(
        None, "steps between evaluations, 0 for none (5,000, more beyond 50 envs)"
    )
    eval_episodes: int = setting(10, "episodes in an evaluation", positive=True)
    checkpoint_every: int | None = setting(
        None, "steps between checkpoints, 0 for the start and end only (50,000, likewise)"
    )
    logger: str | None = setting(
        None,
        "also log there",
        choices=("tensorboard", "csv", "wandb", "mlflow"),
        takes_objects=True,
    )

    def derived(self, num_envs: int) -> dict[str, Any]:
        """Return the values that stand in for None, once the number of envs is known."""
        batches = math.ceil(num_envs / BATCH_STEPS)
        return {
            "frames_per_batch": BATCH_STEPS,
            "log_every": 1000 * batches,
            "eval_every": 5000 * batches,
            "checkpoint_every": 50_000 * batches,
        }


@dataclass(frozen=True, kw_only=True)
class Settings(RunSettings):
    """Networks and learning"""

    gamma: float = setting(0.99, "the discount", most=1)
    lr: float = setting(3e-4, "Adam's learning rate")
    lr_decay_updates: int = setting(0, "updates over which learning rates fall linearly")
    lr_floor: float = setting(
        0.1, "the share of each rate that is left then", most=1, needs=("lr_decay_updates",)
    )
    batch_size: int = setting(256, "transitions in an update", positive=True)
    hidden_sizes: Sizes = setting((256, 256), "the widths of the hidden layers")
    dense: bool = setting(False, "feed the input to every hidden layer")
    normalize: bool = setting(False, "standardise observations inside the networks")
    history: int = setting(0, "observations in the window that a transformer reads")
    history_layers: int = setting(1, "its layers", positive=True, needs=("history",))
    history_heads: int = setting(4, "its attention heads", positive=True, needs=("history",))
    history_size: int = setting(64, "its width", positive=True, needs=("history",))


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(Settings):
    """Replay"""

    tau: float = setting(0.005, "how far a target network moves", positive=True, most=1)
    buffer_size: int | None = setting(1_000_000, "transitions in the main memory", positive=True)
    warmup_steps: int | None = setting(10_000, "steps of random actions before learning starts")
    updates_per_step: float | None = setting(1.0, "critic updates per collected transition")
    update_every: int = setting(1, "steps between bursts of those updates", positive=True)
    n_steps: int = setting(1, "rewards summed before bootstrapping", positive=True)
    replay: str = setting(
        "uniform", "how the main memory is sampled", choices=("uniform", "prioritized", "lap")
    )
    priority_alpha: float | None = setting(
        None,
        "the priorities' exponent (0.6, or 0.4 for lap)",
        needs=("replay", "prioritized", "lap"),
    )
    priority_beta: float = setting(
        0.4, "the importance weights' first exponent", most=1, needs=("replay", "prioritized")
    )
    priority_anneal_updates: int = setting(
        1_000_000, "updates over which it rises to 1", needs=("replay", "prioritized")
    )
    recent_updates_per_step: float = setting(0.0, "further updates from the recent memory")
    recent_share: float = setting(
        0.01,
        "its size, as a share of buffer_size",
        positive=True,
        most=1,
        needs=("recent_updates_per_step",),
    )
    success_updates_per_step: float = setting(0.0, "further updates from the success memory")
    success_size: int = setting(
        10_000, "its transitions", positive=True, needs=("success_updates_per_step",)
    )
    success_window: int = setting(
        10, "the steps that a success copies", positive=True, needs=("success_updates_per_step",)
    )
    success_predicate: str | None = setting(
        None,
        "module:function(), from a batch to bools (reward > 0)",
        needs=("success_updates_per_step",),
        takes_objects=True,
    )
    prefill: str | None = setting(
        None, "a torch.save'd dict of transitions to start from", takes_objects=True
    )

    def derived(self, num_envs: int) -> dict[str, Any]:
        return super().derived(num_envs) | {"priority_alpha": 0.4 if self.replay == "lap" else 0.6}


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(ReplaySettings):
    """Actor and critics"""

    actor_lr: float | None = setting(None, "the actor's learning rate (lr)")
    critic_lr: float | None = setting(None, "the critics' learning rate (lr)")
    critic_hidden_sizes: Sizes | None = setting(None, "the critics' widths (hidden_sizes)")
    actor_max_grad_norm: float = setting(0.0, "clip the actor's gradient to this norm")
    critic_max_grad_norm: float = setting(0.0, "clip the critics' gradient to this norm")
    actor_weight_decay: float = setting(0.0, "the actor's weight decay")
    critic_weight_decay: float = setting(0.0, "the critics' weight decay")
    optimizer: str = setting("adam", "adamw decouples the weight decay", choices=("adam", "adamw"))
    bf16: bool = setting(False, "run the update's networks in bfloat16, on CUDA")
    exploration: str = setting(
        "gaussian", "the kind of action noise", choices=("gaussian", "ou", "per-env")
    )
    exploration_noise: float = setting(0.1, "its σ (per-env: the largest), in half-ranges")
    min_noise: float = setting(0.001, "the smallest σ", needs=("exploration", "per-env"))
    ou_theta: float = setting(0.15, "the pull towards 0", most=1, needs=("exploration", "ou"))
    noise_decay_steps: int = setting(
        0, "steps over which σ falls linearly", needs=("exploration", "gaussian", "ou")
    )
    noise_floor: float = setting(
        0.1, "the share of σ that is left then", most=1, needs=("noise_decay_steps",)
    )
    prune_sparsity: float = setting(0.0, "prune until this share of the actor is zero", most=1)
    prune_amount: float = setting(
        0.1,
        "the survivors' share that a round takes",
        positive=True,
        most=1,
        needs=("prune_sparsity",),
    )
    prune_start: int = setting(100_000, "the step of the first round", needs=("prune_sparsity",))
    prune_every: int = setting(
        10_000, "steps between rounds", positive=True, needs=("prune_sparsity",)
    )
