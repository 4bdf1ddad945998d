"""What each command does. Each imports what it needs, so that `--help` stays quick."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from modularl_td3.bench.cases import Task
from modularl_td3.console import console
from modularl_td3.errors import InputError
from modularl_td3.launch.resolve import resolve
from modularl_td3.launch.stored import saved_actor
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from modularl_td3.recipes.run_settings import RunSettings
from modularl_td3.settings.declaration import settings_of
from modularl_td3.storage.folder import RunFolder
from modularl_td3.storage.settings_file import read_settings


def train(out: str | None = None, config: str | None = None, **flags: Any) -> None:
    from_file = {} if config is None else read_settings(config)
    out_in_file = from_file.pop("out", None)
    if not isinstance(out_in_file, str | None):
        raise InputError(f"out is {out_in_file!r}, but must be a folder's name in quotes.")
    recipe = resolve(from_file, flags)

    from modularl_td3.launch.runs import start

    _say_where(start(recipe, out or out_in_file).path)


def resume(path: str, **options: Any) -> None:
    RunFolder.open(path)

    from modularl_td3.launch import runs

    _say_where(runs.resume(path, **options).path)


def evaluate(
    path: str,
    episodes: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    best: bool = False,
    as_json: bool = False,
    video: str | None = None,
) -> None:
    saved, source = read_settings(RunFolder.open(path).settings), _policy_file(path, best)
    # Only these, so that a recipe, critic or loss need not be importable.
    env, env_kwargs, eval_episodes = (
        settings_of(RunSettings)[name].convert(saved.get(name, getattr(RunSettings, name)))
        for name in ("env", "env_kwargs", "eval_episodes")
    )

    from modularl_td3.envs.make import bind_env
    from modularl_td3.policies.loading import load_policy
    from modularl_td3.training import evaluation
    from modularl_td3.training.progress import format_return

    returns = evaluation.evaluate(
        load_policy(source, actor=saved_actor(saved, source)),
        bind_env(env, env_kwargs),
        episodes=eval_episodes if episodes is None else episodes,
        device=device,
        seed=seed,
        video=video,
    ).tolist()
    mean = sum(returns) / len(returns)
    if as_json:
        print(json.dumps({"mean_return": mean, "returns": returns}))
    else:
        middle, low, high = map(format_return, (mean, min(returns), max(returns)))
        print(f"Mean return {middle} over {len(returns)} episodes (from {low} to {high})")


def export(path: str, file: str, best: bool = False) -> None:
    saved, source = read_settings(RunFolder.open(path).settings), _policy_file(path, best)

    from modularl_td3.policies import export as exporter

    exporter.export(source, file, actor=saved_actor(saved, source))
    console.print(f"Wrote {file}")


def report(paths: list[str], **options: Any) -> None:
    from modularl_td3.reports import report as reporter

    reporter.report(paths, **options)


def bench(named: str | None = None, **flags: Any) -> None:
    if named is not None and flags.setdefault("env", named) != named:
        raise InputError(f"ENV is {named}, but --env is {flags['env']}. Give one of them.")
    if flags.get("env") == "":
        raise InputError("ENV is empty. Name an environment, such as Pendulum-v1.")
    known = settings_of(OffPolicyRecipe)
    names = [field.name for field in fields(Task) if field.name in flags]
    given: dict[str, Any] = {"env": ""}  # stands for this package's own tasks
    given |= {name: known[name].convert(flags.pop(name)) for name in names}
    flags["num_envs"] = list(map(known["num_envs"].convert, flags.get("num_envs", ())))

    from modularl_td3.bench.sweep import sweep

    sweep(Task(**given), **flags)


def _policy_file(path: str, best: bool) -> Path:
    folder = RunFolder.open(path)
    if best and not folder.best_policy.exists():
        raise InputError(f"{path} has no best policy, as it was never evaluated. Drop --best.")
    return folder.best_policy if best else folder.policy


def _say_where(path: Path) -> None:
    console.print(f"The policy, metrics and checkpoints are in {path}")
