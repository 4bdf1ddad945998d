"""The settings of a run, whatever it trains."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from modularl_td3.settings.declaration import setting


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    section: ClassVar[str] = "Run"

    env: str | None = setting(
        None,
        "the environment: a Gymnasium id, module:Id to import the module that registers it, or "
        "module:function() that builds it; if unset, train on dataset alone",
        takes_objects=True,
    )
    env_kwargs: dict[str, Any] | None = setting(
        None, "arguments for gym.make, or for the function that builds the environment"
    )
    action_limit: float | None = setting(
        None,
        "bound each action of a GPU simulator to plus or minus this; if unset, its own bounds hold",
        positive=True,
    )
    recipe: str = setting(
        "td3", "the algorithm: a built-in recipe's name, or your own as module:Name"
    )
    steps: int = setting(
        1_000_000,
        "length of the run: environment steps summed over all envs, or updates if offline",
        positive=True,
    )
    init_from: str | None = setting(
        None,
        "start from the networks of a run's folder, a policy file or a Stable-Baselines3 "
        "model.zip; if unset, from new ones",
    )
    vec_normalize: str | None = setting(
        None,
        "the VecNormalize statistics that a Stable-Baselines3 model was trained under, or none; "
        "if unset, those beside the model",
        needs=("init_from",),
    )
    stop_at_return: float | None = setting(
        None,
        "stop once an evaluation's mean return reaches this, or training's if eval_every is 0; if "
        "unset, run all steps",
        least=-math.inf,
    )
    seed: int = setting(
        0, "seed of the initial weights, the noise and the episodes", most=2**31 - 1
    )
    num_envs: int | None = setting(
        None,
        "number of parallel environments, over all workers; if unset, one for each worker, or else "
        "one",
        positive=True,
        most=2**20,
    )
    device: str = setting("cpu", "where to train: cpu, cuda or cuda:N")
    backend: str = setting(
        "auto",
        "which implementation of a task runs: Gymnasium's, or this package's batched one, which "
        "auto takes for the classic tasks and, on CUDA, for MuJoCo's",
        choices=("auto", "gymnasium", "batched"),
    )
    preset: bool = setting(True, "use the recipe's tuned settings for this task, if it has any")
    compile: bool = setting(True, "compile the update and the rollout; off runs eager PyTorch")
    tf32: bool = setting(
        True, "allow TensorFloat-32 in matrix multiplications; it matters only on CUDA"
    )
    threads: int | None = setting(
        None,
        "number of PyTorch's CPU threads; if unset, as many as the networks' size can use",
        positive=True,
        most=1024,
    )
    workers: int | None = setting(
        None,
        "number of processes that collect; 0 collects in the training process; if unset, 0, or 2 "
        "with ray_address",
        most=1024,
    )
    ray_address: str | None = setting(
        None, "run the workers on Ray: a cluster's HOST:PORT, or local to start one"
    )
    frames_per_batch: int | None = setting(
        None,
        "steps collected before each round of updates, rounded up to a multiple of num_envs; if "
        "unset, 50",
        positive=True,
        most=2**24,
    )
    log_every: int | None = setting(
        None,
        "steps between rows of metrics; if unset, 1,000 times ceil(num_envs / 50)",
        positive=True,
    )
    eval_every: int | None = setting(
        None,
        "steps between evaluations; 0 for none; if unset, 5,000 times ceil(num_envs / 50)",
    )
    eval_episodes: int = setting(10, "episodes in an evaluation", positive=True, most=100_000)
    eval_envs: int | None = setting(
        None,
        "further envs that an evaluation may open; 0 evaluates on those that collect, between "
        "episodes; if unset, eval_episodes for Gymnasium's own tasks and tensor envs, and else 0",
        most=2**20,
    )
    checkpoint_every: int | None = setting(
        None,
        "steps between checkpoints; 0 saves only at the start and the end; if unset, 50,000 times "
        "ceil(num_envs / 50)",
    )
    logger: str | None = setting(
        None,
        "a logger that gets the metrics, in addition to metrics.csv",
        choices=("tensorboard", "csv", "wandb", "mlflow"),
        takes_objects=True,
    )
    quiet: bool = setting(False, "print nothing but warnings and errors")
