"""`train` and `resume`."""

import warnings
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from modularl_td3.collectors.processes import exit_if_imported_by_worker
from modularl_td3.console import console
from modularl_td3.envs.make import EnvSource
from modularl_td3.errors import InputError
from modularl_td3.launch.assembly import Assembly, assembled
from modularl_td3.launch.resolve import applied, resolve
from modularl_td3.recipes.parts import read_transitions
from modularl_td3.recipes.presets import Values
from modularl_td3.recipes.settings import Settings
from modularl_td3.settings.import_names import name_of
from modularl_td3.storage.atomic import atomic_write
from modularl_td3.storage.folder import RunFolder, default_path
from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.storage.settings_file import read_settings, write_settings
from modularl_td3.training.algorithms import OffPolicy
from modularl_td3.training.checkpoints import Checkpoints
from modularl_td3.training.loggers import check_logger, make_logger
from modularl_td3.training.loop import Cadence, Callback, Loop
from modularl_td3.training.run import Run

# What a run may change when it is resumed. All else is baked into its checkpoint.
ADJUSTABLE = {
    *("steps", "compile", "threads", "ray_address", "logger"),
    *("log_every", "eval_every", "eval_episodes", "checkpoint_every"),
}


def train(
    env: EnvSource,
    *,
    recipe: str = Settings.recipe,
    steps: int | None = None,
    seed: int = Settings.seed,
    num_envs: int | None = None,
    device: torch.device | str = Settings.device,
    out: str | Path | None = None,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """Train a policy, and write its settings, metrics and checkpoints into a new folder.

    Args:
        env: What `make_env` takes.
        steps, num_envs: None takes the preset's or the recipe's, which is one env for most.
        out: The run's folder. By default a new one under `runs/`.
        callback: Called with the `Run` after each batch has been learned from.
        settings: Any that `modularl-td3 train --help` lists, with underscores in their names.

    >>> run = train("Pendulum-v1", steps=20_000)  # doctest: +SKIP
    >>> run.evaluate(episodes=10).mean()  # doctest: +SKIP
    """
    settings |= {"env": env, "recipe": recipe, "seed": seed, "device": str(device)}
    return start(resolve(settings | _given(steps=steps, num_envs=num_envs)), out, callback)


def resume(
    path: str | Path,
    *,
    steps: int | None = None,
    checkpoint: int | None = None,
    callback: Callback | None = None,
    env: EnvSource | None = None,
    success_predicate: Any = None,
    logger: Any = None,
) -> Run:
    """Go on with the run in a folder, as if it had never stopped.

    Args:
        steps: A new total for the run.
        checkpoint: The step to go on from, if not the latest.
        env, success_predicate, logger: Needed only where the run was given an object that its
            settings file cannot name, such as a lambda.
    """
    exit_if_imported_by_worker()
    objects = _given(env=env, success_predicate=success_predicate, logger=logger)
    with RunFolder.open(path) as folder:
        saved = read_settings(folder.settings)
        settings = resolve(saved | _given(steps=steps), objects)
        check_logger(settings.logger)
        checkpoints = Checkpoints(folder.checkpoints)
        is_unborn = checkpoint is None and not checkpoints.steps() and not _has_metrics(folder)
        state = None if is_unborn else checkpoints.load(checkpoint)
        if state is not None:
            _require_same(state["settings"], saved, folder, ADJUSTABLE | objects.keys())
            if settings.steps + (settings.num_envs or 1) <= state["step"]:
                raise InputError(
                    f"steps is {settings.steps:,}, but it is the run's total, and the run has "
                    f"done {state['step']:,}. Give more than that."
                )
        with assembled(settings) as assembly:
            if state is None:  # it was killed before its first checkpoint
                _prefill(assembly)
            elif state["step"] != checkpoints.steps()[-1]:
                checkpoints.save(state, state["step"])  # the later one is about to lose its metrics
            write_settings(folder.settings, _storable(saved) | {"steps": settings.steps})
            # Handed over, so that the replay rows in it are freed once they are copied.
            handed, state = [state] if state else [], None
            return _run(assembly, folder, saved, callback, handed)


def start(settings: Settings, out: str | Path | None, callback: Callback | None = None) -> Run:
    """Whatever can be refused is refused before the folder is made."""
    exit_if_imported_by_worker()
    check_logger(settings.logger)
    with assembled(settings) as assembly:
        transitions = _prefill(assembly)
        saved = _saved(assembly.settings)
        path = out or default_path(saved["env"], settings.recipe, settings.seed)
        with RunFolder.create(path) as folder:
            write_settings(folder.settings, saved)
            if transitions is not None:
                with atomic_write(folder.prefill) as file:
                    torch.save(transitions.clone().to_dict(), file)
            console.print(f"Training {settings.recipe} on {saved['env']}, into {folder.path}")
            return _run(assembly, folder, saved, callback, [])


def _run(
    assembly: Assembly, folder: RunFolder, saved: Values, callback: Callback | None, states: list
) -> Run:
    settings, algorithm = assembly.settings, assembly.algorithm
    if reason := _why_idle(applied(settings)):
        warnings.warn(f"Nothing will be learned: {reason}.", stacklevel=1)
    run = Run(folder.path, algorithm, assembly.env_source, settings.seed, assembly.task.device)
    cadence = Cadence(**{field.name: getattr(settings, field.name) for field in fields(Cadence)})
    with ExitStack() as cleanup:
        logger = make_logger(settings.logger, folder)
        if logger is not settings.logger:
            cleanup.callback(logger.close)  # type: ignore[union-attr]
        loop = Loop(run, algorithm, assembly.collector, cadence, _storable(saved), logger)
        if states:
            loop.load_state_dict(states.pop())
        loop.train(callback)
    return run


def _prefill(assembly: Assembly) -> TensorDictBase | None:
    source = getattr(assembly.settings, "prefill", None)
    if source is None:
        return None
    transitions, spec = read_transitions(source), assembly.task.action_spec
    assert isinstance(assembly.algorithm, OffPolicy)
    bounds = (0, spec.n - 1) if assembly.settings.discrete else (spec.low, spec.high)
    assembly.algorithm.memories.prefill(transitions, bounds=bounds)
    return transitions


def _saved(settings: Settings) -> Values:
    """Every value is spelt out, so that later changes of a preset cannot alter the run."""
    return _storable(applied(settings)) | {"preset": False}


def _storable(values: Values) -> Values:
    stored = {name: name_of(v) if callable(v) else v for name, v in values.items()}
    if not isinstance(stored.get("logger", ""), str):
        del stored["logger"]
    return stored | ({"prefill": RunFolder("").prefill.name} if "prefill" in values else {})


def _why_idle(values: Values) -> str | None:
    steps = values["steps"]
    if "warmup_steps" not in values:
        return "steps is below batch_size" if steps < values["batch_size"] else None
    if values["warmup_steps"] >= steps:
        return f"warmup_steps is {values['warmup_steps']:,}, and steps only {steps:,}"
    rates = [rate for name, rate in values.items() if name.endswith("updates_per_step")]
    return None if any(rates) else "updates_per_step is 0"


def _has_metrics(folder: RunFolder) -> bool:
    return folder.metrics.exists() and len(read_metrics(folder.metrics)["step"]) > 0


def _require_same(then: Values, now: Values, folder: RunFolder, free: set[str]) -> None:
    for name in sorted((then.keys() | now.keys()) - free - {"prefill"}):
        value, current = (_comparable(values.get(name)) for values in (then, now))
        if current != value:
            raise InputError(
                f"{name} is now {current!r}, but the run was trained with {value!r}. Put that "
                f"back, or start a new run with --config {folder.settings}."
            )


def _comparable(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _given(**values: Any) -> Values:
    return {name: value for name, value in values.items() if value is not None}
