"""`train` and `resume`."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from modularl_td3.collectors.processes import exit_if_imported_by_worker
from modularl_td3.console import console, muted
from modularl_td3.datasets.tensors import load_tensors
from modularl_td3.envs.make import EnvSource
from modularl_td3.errors import InputError
from modularl_td3.launch import inputs
from modularl_td3.launch.assembly import Assembly, assembled
from modularl_td3.launch.moving import moved, with_its_simulator
from modularl_td3.launch.resolve import Values, resolve, without
from modularl_td3.launch.stored import portable, require_same, require_standing_in, saved_settings
from modularl_td3.paths import shown
from modularl_td3.policies.policy_file import read_policy
from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from modularl_td3.settings.import_names import import_named
from modularl_td3.storage.atomic import atomic_write
from modularl_td3.storage.checkpoints import Checkpoints
from modularl_td3.storage.folder import RunFolder, default_path
from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.storage.settings_file import read_settings, write_settings
from modularl_td3.training.algorithms import Algorithm
from modularl_td3.training.loggers import check_logger, logging_to
from modularl_td3.training.loop import Callback, Loop
from modularl_td3.training.records import Records
from modularl_td3.training.run import Run

Part = Callable[..., Any] | str
KEPT = {"dataset", "prefill", "logger"}  # in the checkpoint, or of no effect on what is learned


def train(
    env: EnvSource | None,
    *,
    recipe: str | type[Recipe] = Recipe.recipe,
    steps: int | None = None,
    seed: int = Recipe.seed,
    num_envs: int | None = None,
    device: torch.device | str = Recipe.device,
    out: str | Path | None = None,
    callback: Callback | None = None,
    actor: Part | None = None,
    critic: Part | None = None,
    loss: Part | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    dataset: Any = None,
    init_from: str | Path | None = None,
    **settings: Any,
) -> Run:
    """Train a policy, and write its settings, metrics and checkpoints into a new folder.

    Args:
        env: What `make_env` takes, or None to train on `dataset` alone.
        recipe: A built-in recipe's name, a subclass of `Recipe`, or "module:Name".
        steps, num_envs: None takes the preset's or the recipe's, which is one env for most.
        seed: Fixes the first weights, the noise and the episodes.
        device: "cpu", "cuda" or "cuda:N".
        out: The run's folder. By default a new one under `runs/`.
        callback: Called with the `Run` after each batch has been learned from. It may call
            `run.stop()`. If it raises, the run is saved first.
        actor, critic: Functions from an `Architecture` to a `TensorDictModule`, or "module:name".
        loss: A class with `TD3Loss`'s arguments, a partial of one, or "module:Name(weight=0.1)".
        env_kwargs: Arguments for `gym.make`, or for the function that builds the environment.
        dataset: Logged transitions, as `load_transitions` takes them. An offline run learns from
            them alone, and its `steps` count updates. Any other mixes them into its replay buffer.
        init_from: A run's folder, a policy file or a Stable-Baselines3 model.zip to start from.
        settings: Any that `modularl-td3 train --help` lists, with underscores in their names.

    Returns:
        The `Run`, with the trained policy.

    >>> run = train("Pendulum-v1", steps=20_000)  # doctest: +SKIP
    >>> run.evaluate(episodes=10).mean()  # doctest: +SKIP
    """
    settings |= {"env": env, "recipe": recipe, "seed": seed, "device": str(device)}
    settings |= _given(steps=steps, num_envs=num_envs, env_kwargs=env_kwargs)
    settings |= _given(dataset=dataset, init_from=init_from)
    return start(resolve(settings | _given(actor=actor, critic=critic, loss=loss)), out, callback)


def resume(
    path: str | Path,
    *,
    steps: int | None = None,
    checkpoint: int | None = None,
    device: torch.device | str | None = None,
    callback: Callback | str | None = inputs.NOT_GIVEN,
    quiet: bool = False,
    **objects: Any,
) -> Run:
    """Go on with the run in a folder, as if it had never stopped.

    Args:
        path: The run's folder.
        steps: A new total for the run.
        checkpoint: The step to go on from, if not the latest.
        device: Where to go on, if not where the run was.
        callback: As for `train`. If the run had one, give it again, or None to go on without.
        quiet: Print nothing but warnings.
        objects: What the run was given that its settings file cannot name, such as a lambda, under
            the same name: `env`, `env_kwargs`, `recipe`, `actor`, `critic`, `loss`,
            `success_predicate`, `controller`, `dataset_options` or `logger`.

    Returns:
        The `Run`, with the trained policy.
    """
    exit_if_imported_by_worker()
    objects = _given(**objects)
    with muted(quiet), RunFolder.open(path) as folder:
        saved = moved(read_settings(folder.settings), device)
        recipe = resolve(saved | objects | _given(steps=steps), resuming=True)
        require_standing_in(objects, saved, recipe)
        inputs.require_callback_decided(folder, callback)
        callback = None if callback is inputs.NOT_GIVEN else callback
        hook = import_named("callback", callback) if isinstance(callback, str) else callback
        check_logger(recipe.logger)
        checkpoints = Checkpoints(folder.checkpoints)
        is_unborn = checkpoint is None and not checkpoints.steps() and not _has_trained(folder)
        state = None if is_unborn else checkpoints.load_loop(checkpoint)
        if state is not None:
            then, now = without(state["settings"], objects), without(saved, objects)
            require_same(then, now, recipe, folder)
            if recipe.steps + (recipe.num_envs or 1) <= state["step"]:
                raise InputError(
                    f"steps is {recipe.steps:,}, but it is the run's total, and the run has "
                    f"done {state['step']:,}. Give more than that."
                )
            recipe = with_its_simulator(recipe, state)
            if recipe.steps > state["settings"]["steps"]:
                state["latest_return"] = None  # or stop_at_return would end it at once
        with assembled(recipe, state and state["algorithm"]) as assembly:
            if state is not None and state["step"] != checkpoints.steps()[-1]:
                checkpoints.save(state, state["step"])  # the later one is about to lose its metrics
            write_settings(folder.settings, portable(saved) | {"steps": recipe.steps})
            passed = {k: v for k, v in saved_settings(recipe).items() if k in objects.keys() - KEPT}
            inputs.note_resume(
                folder, saved, {"callback": "none"} | passed | inputs.callback_entry(hook)
            )
            # Handed over, so that the replay rows in it are freed once they are copied.
            handed, state = [state] if state else [], None
            return _run(assembly, folder, portable(saved), hook, handed)


def start(recipe: Recipe, out: str | Path | None, callback: Callback | None = None) -> Run:
    """Whatever can be refused is refused before the folder is made."""
    exit_if_imported_by_worker()
    check_logger(recipe.logger)
    with muted(recipe.quiet), assembled(recipe) as assembly:
        saved = saved_settings(assembly.recipe)
        task = saved.get("env") or Path(saved["dataset"]).name
        path = out or default_path(task, recipe.recipe, recipe.seed)
        with RunFolder.create(path) as folder:
            write_settings(folder.settings, saved)
            inputs.write_inputs(folder, assembly.inputs | inputs.callback_entry(callback))
            if isinstance(recipe, OffPolicyRecipe) and recipe.prefill is not None:
                with atomic_write(folder.prefill) as file:
                    torch.save(load_tensors(recipe.prefill).clone().to_dict(), file)
            console.print(f"Training {recipe.recipe} on {task}, into {shown(folder.path)}")
            return _run(assembly, folder, saved, callback, [])


def _run(
    assembly: Assembly, folder: RunFolder, saved: Values, callback: Callback | None, states: list
) -> Run:
    recipe, algorithm = assembly.recipe, assembly.algorithm
    if reason := _why_idle(recipe):
        warnings.warn(f"Nothing will be learned: {reason}.", stacklevel=1)
    run = Run(
        folder.path,
        algorithm,
        assembly.task.source,
        seed=recipe.seed,
        device=assembly.task.device,
        envs_at_once=max(recipe.num_envs or 1, (recipe.eval_every and recipe.eval_envs) or 1),
        compile=recipe.compile,
    )
    with logging_to(recipe.logger, folder) as logger:
        records = Records(folder, algorithm, logger, partial(_review, recipe, algorithm))
        loop = Loop(run, algorithm, assembly.experience, recipe, saved, records)
        if states:
            loop.load_state_dict(states.pop())
        loop.train(callback)
    return run


def _why_idle(recipe: Recipe) -> str | None:
    if not isinstance(recipe, OffPolicyRecipe):
        return "steps is below batch_size" if recipe.steps < recipe.batch_size else None
    if (recipe.warmup_steps or 0) >= recipe.steps:
        return f"warmup_steps is {recipe.warmup_steps:,}, and steps only {recipe.steps:,}"
    further = recipe.recent_updates_per_step + recipe.success_updates_per_step
    return None if recipe.updates_per_step or further else "updates_per_step is 0"


def _review(recipe: Recipe, algorithm: Algorithm, row: dict[str, float]) -> str | None:
    return recipe.review(row) or algorithm.review(row)


def _has_trained(folder: RunFolder) -> bool:
    """Whether starting anew would overwrite something."""
    if folder.best_policy.exists() or (
        folder.policy.exists() and read_policy(folder.policy)[0]["step"]
    ):
        return True
    return folder.metrics.exists() and len(read_metrics(folder.metrics)["step"]) > 0


def _given(**values: Any) -> Values:
    return {name: value for name, value in values.items() if value is not None}
