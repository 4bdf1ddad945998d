"""What each command does. Each imports what it needs, so that `--help` stays quick."""

import json
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from modularl_td3.bench.cases import Task
from modularl_td3.console import PlainConsole, console
from modularl_td3.errors import InputError
from modularl_td3.importing import without_collecting
from modularl_td3.launch.resolve import resolve
from modularl_td3.launch.stored import saved_actor
from modularl_td3.paths import shown, user_path
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from modularl_td3.settings.data import DataSettings
from modularl_td3.settings.declaration import settings_of
from modularl_td3.settings.run import RunSettings
from modularl_td3.storage.folder import RunFolder
from modularl_td3.storage.settings_file import read_settings

ON_A_LOG = ("dataset", "dataset_columns", "dataset_options", "gamma")


def train(out: str | None = None, config: str | None = None, **flags: Any) -> None:
    from_file, out_in_file = _read_config(config)
    recipe = resolve(from_file, flags)

    with without_collecting():
        from modularl_td3.launch.runs import start

    _say_where(start(recipe, out or out_in_file).path, recipe.quiet)


def sweep(
    seeds: list[int],
    grid: dict[str, list[Any]] | None = None,
    jobs: int | None = None,
    out: str | None = None,
    config: str | None = None,
    **flags: Any,
) -> None:
    from modularl_td3.launch.sweep.api import run_sweep

    from_file, out_in_file = _read_config(config)
    if len(flags.get("env", ())) == 1:
        flags["env"] = flags["env"][0]
    run_sweep(from_file, flags, seeds=seeds, grid=grid, jobs=jobs, out=out or out_in_file)


def resume(path: str, quiet: bool = False, **options: Any) -> None:
    RunFolder.open(path)

    with without_collecting():
        from modularl_td3.launch import runs

    _say_where(runs.resume(path, quiet=quiet, **options).path, quiet)


def evaluate(
    path: str,
    seed: int = 0,
    best: bool = False,
    as_json: bool = False,
    vec_normalize: str | None = None,
    **flags: Any,
) -> None:
    saved, source = _settings_and_policy(path, best)
    for name in flags:
        if (name in ON_A_LOG) != ("dataset" in flags):
            flag, how = f"--{name.replace('_', '-')}", "with" if "dataset" in flags else "without"
            raise InputError(f"{flag} has no effect {how} --dataset. Drop one of them.")

    def policy() -> Any:
        from modularl_td3.policies.loading import load_policy

        actor = saved_actor(saved, source) if saved else None
        return load_policy(source, actor=actor, vec_normalize=vec_normalize)

    if "dataset" in flags:
        figures, line = _estimate(policy(), saved | flags, seed)
    else:
        figures, line = _play(path, policy, saved, seed, **flags)
    PlainConsole().print(json.dumps(figures) if as_json else line)


def _estimate(policy: Any, settings: dict[str, Any], seed: int) -> tuple[dict[str, Any], str]:
    from modularl_td3.datasets.estimation import estimate_on
    from modularl_td3.datasets.fitting import read_dataset

    known = settings_of(OffPolicyRecipe)
    values = {
        name: known[name].convert(settings.get(name, known[name].default)) for name in ON_A_LOG
    }
    gamma = values.pop("gamma")
    estimate = estimate_on(policy, read_dataset(DataSettings(**values), None), gamma, seed)
    unknown = dict.fromkeys(("mean", "low", "high", "gain") if estimate.doubt else ())
    return asdict(estimate) | unknown, str(estimate)


def _play(
    path: str,
    policy: Callable[[], Any],
    saved: dict[str, Any],
    seed: int,
    env: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    episodes: int | None = None,
    num_envs: int | None = None,
    device: str = "cpu",
    video: str | None = None,
) -> tuple[dict[str, Any], str]:
    def stored(name: str) -> Any:
        """Only those asked for, so that a recipe, critic or loss need not be importable."""
        return settings_of(RunSettings)[name].convert(saved.get(name, getattr(RunSettings, name)))

    if env is None:
        env, env_kwargs = stored("env"), (stored("env_kwargs") or {}) | (env_kwargs or {})
    if env is None:
        raise InputError(
            f"{path} names no environment to evaluate on. Give one with --env, or use --dataset."
        )
    as_in_training = max(
        stored("num_envs") or 1, (stored("eval_every") and stored("eval_envs")) or 1
    )

    from modularl_td3.envs.make import bind_env
    from modularl_td3.training.evaluation import score
    from modularl_td3.training.progress import format_return

    result = score(
        policy(),
        bind_env(env, env_kwargs),
        episodes=stored("eval_episodes") if episodes is None else episodes,
        device=device,
        seed=seed,
        video=video,
        num_envs=as_in_training if num_envs is None else num_envs,
    )
    returns, rate = result.returns.tolist(), result.success_rate
    mean = sum(returns) / len(returns)
    middle, low, high = map(format_return, (mean, min(returns), max(returns)))
    line = f"Mean return {middle} over {len(returns)} episodes (from {low} to {high})"
    line += "" if rate is None else f", success rate {rate:.0%}"
    return {"mean_return": mean, "returns": returns, "success_rate": rate}, line


def export(path: str, file: str, best: bool = False, vec_normalize: str | None = None) -> None:
    saved, source = _settings_and_policy(path, best)

    from modularl_td3.policies import export as exporter

    exporter.export(
        source,
        file,
        actor=saved_actor(saved, source) if saved else None,
        vec_normalize=vec_normalize,
    )
    console.print(f"Wrote {file}")


def report(paths: list[str], out: str = "report.png", **options: Any) -> None:
    from modularl_td3.reports import report as reporter

    reporter.report(paths, out, **options)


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

    from modularl_td3.bench.sweep import sweep as measure

    measure(Task(**given), **flags)


def _settings_and_policy(path: str, best: bool) -> tuple[dict[str, Any], Path]:
    """A lone policy file, ours or Stable-Baselines3's, comes without settings."""
    if (file := user_path(path)).is_file():
        if best:
            raise InputError(f"{path} is one policy, and no run's folder. Drop --best.")
        return {}, file
    folder = RunFolder.open(path)
    if best and not folder.best_policy.exists():
        raise InputError(f"{path} has no best policy, as it was never evaluated. Drop --best.")
    return read_settings(folder.settings), folder.best_policy if best else folder.policy


def _read_config(config: str | None) -> tuple[dict[str, Any], str | None]:
    """Return the file's settings and its `out`."""
    from_file = {} if config is None else read_settings(config)
    out = from_file.pop("out", None)
    if not isinstance(out, str | None):
        raise InputError(f"out is {out!r}, but must be a folder's name in quotes.")
    return from_file, out


def _say_where(path: Path, quiet: bool) -> None:
    if not quiet:
        console.print(f"The policy, metrics and checkpoints are in {shown(path)}")
