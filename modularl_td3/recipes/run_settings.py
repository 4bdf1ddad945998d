"""The settings of a run, whatever it trains. 0 turns a feature off, and None derives a value."""

import math
from typing import Any

from modularl_td3.settings.declaration import Settings, setting

BATCH_STEPS = 50  # enough to hide the loop's own cost


class RunSettings(Settings, section="Run"):
    env: str | None = setting(
        None, "a Gymnasium id, module:Id or module:function()", takes_objects=True
    )
    env_kwargs: dict[str, Any] | None = setting(None, "arguments for gym.make or that function")
    action_limit: float | None = setting(
        None, "bound a tensor simulator's actions to ± this", positive=True
    )
    recipe: str = setting("td3", "the algorithm: a built-in one, or module:Name")
    steps: int = setting(
        1_000_000, "environment steps in all, summed over envs; offline, updates", positive=True
    )
    init_from: str | None = setting(
        None, "start from the networks of a run, a policy file or a Stable-Baselines3 model.zip"
    )
    stop_at_return: float | None = setting(
        None,
        "end once an evaluation's mean return reaches this (training's, if eval_every is 0)",
        least=-math.inf,
    )
    seed: int = setting(0, "fixes the weights, the noise and the episodes", most=2**31 - 1)
    num_envs: int | None = setting(None, "environments in all (one a worker)", positive=True)
    device: str = setting("cpu", "cpu, cuda or cuda:N")
    backend: str = setting(
        "auto", "whose version of the task runs", choices=("auto", "gymnasium", "batched")
    )
    preset: bool = setting(True, "start from the task's preset, if it has one")
    compile: bool = setting(True, "compile the update and the rollout")
    tf32: bool = setting(True, "allow TensorFloat-32 in matrix multiplications, on CUDA")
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
    quiet: bool = setting(False, "print nothing but warnings and errors")

    def derived(self, num_envs: int) -> dict[str, Any]:
        """Return the values that stand in for None, once the number of envs is known."""
        batches = math.ceil(num_envs / BATCH_STEPS)
        return {
            "frames_per_batch": BATCH_STEPS,
            "log_every": 1000 * batches,
            "eval_every": 5000 * batches,
            "checkpoint_every": 50_000 * batches,
        }
