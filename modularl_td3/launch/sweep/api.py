"""`sweep` itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from modularl_td3.console import console, muted
from modularl_td3.errors import InputError, RunError
from modularl_td3.internals.multiprocessing import is_importing_main
from modularl_td3.launch.inputs import callback_entry
from modularl_td3.launch.resolve import Values, without
from modularl_td3.launch.sweep.cores import cores_of, jobs_here, usable_cores
from modularl_td3.launch.sweep.display import SweepDisplay
from modularl_td3.launch.sweep.folder import is_finished, sweep_folder
from modularl_td3.launch.sweep.job import Ended, Job
from modularl_td3.launch.sweep.plan import plan
from modularl_td3.launch.sweep.processes import Processes
from modularl_td3.launch.sweep.ray_tasks import RayTasks
from modularl_td3.launch.sweep.schedule import Executor, Schedule
from modularl_td3.paths import as_argument
from modularl_td3.recipes.base import Recipe
from modularl_td3.settings.declaration import settings_of
from modularl_td3.training.signals import DeferredSignals

MOST_FAILURES_LISTED = 10


def sweep(
    env: Any,
    *,
    seeds: Iterable[int],
    grid: Mapping[str, Iterable[Any]] | None = None,
    jobs: int | None = None,
    out: str | Path | None = None,
    ray_address: str | None = None,
    callback: Callable[[Any], object] | None = None,
    **settings: Any,
) -> list[Path]:
    """Train each seed with each combination of the grid's values, and return the runs' folders.

    Each run is the one that `train` gives with those settings. The same call again finishes what
    is missing. A script must make it under `if __name__ == "__main__":`.

    Args:
        env: What `train` takes, a list of them, or None if the grid has "env".
        seeds: The seeds that each combination is trained with.
        grid: For a setting, or an entry such as "env_kwargs.g", the values to try.
        jobs: The runs at once. By default, as many as there are cores for.
        out: The sweep's folder. By default one under `runs/`, the same for the same settings.
        ray_address: Make the runs Ray tasks: a cluster's HOST:PORT, or "local".
        callback: As for `train`. Each run calls its own copy, in its own process.
        settings: Those of `train`, for every run.

    Raises:
        RunError: If a run has failed, once the others have ended.

    >>> sweep("Pendulum-v1", seeds=range(3), grid={"tau": [0.005, 0.02]})  # doctest: +SKIP
    """
    settings |= {"env": env, "ray_address": ray_address}
    settings |= {"device": str(settings["device"])} if "device" in settings else {}
    given = {name: value for name, value in settings.items() if value is not None}
    return run_sweep({}, given, seeds=seeds, grid=grid, jobs=jobs, out=out, callback=callback)


def run_sweep(
    from_file: Values,
    given: Values,
    *,
    seeds: Any,
    grid: Any = None,
    jobs: Any = None,
    out: str | Path | None = None,
    callback: Callable[[Any], object] | None = None,
) -> list[Path]:
    """`given` overrides `from_file`, as for a single run."""
    if is_importing_main():  # the process of a run, in a script without the guard
        raise SystemExit(1)
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise InputError(f"jobs is {jobs!r}, but must be a whole number that is above 0.")
    address = settings_of(Recipe)["ray_address"].convert((from_file | given).get("ray_address"))
    from_file, given = (without(layer, ["ray_address"]) for layer in (from_file, given))
    if isinstance(given.get("env"), list | tuple) and isinstance(grid or {}, Mapping):
        if "env" in (grid or {}):
            raise InputError("env is both in the grid and given beside it. Drop one of them.")
        grid, given = {**(grid or {}), "env": given["env"]}, without(given, ["env"])
    runs = plan(from_file, given, seeds, {} if grid is None else grid)
    recipes = dict(runs)
    shared = without(from_file, grid or {}) | given
    if isinstance(from_file.get("env_kwargs"), dict) and "env_kwargs" in given:  # tables merge
        shared["env_kwargs"] = from_file["env_kwargs"] | given["env_kwargs"]
    shared |= callback_entry(callback)

    with muted(runs[0].recipe.quiet), sweep_folder(out, shared, runs) as path:
        steps = {name: recipe.steps for name, recipe in runs}
        finished = {name for name in steps if is_finished(path / name, steps[name])}
        missing = {name: recipe for name, recipe in runs if name not in finished}
        done = f", of which {len(finished)} are finished" if finished else ""
        console.print(f"A sweep of {len(runs)} runs{done}, in {path}")
        if missing:
            executor, jobs = _executor(missing, jobs, address)
            share = 0 if address else usable_cores() // min(jobs, len(missing))

            def job(name: str) -> Job:
                cores = max(share, cores_of(recipes[name]))
                return Job.of(path, name, recipes[name], callback, cores)

            with closing(executor), DeferredSignals() as signals:
                with SweepDisplay(steps, finished) as display:
                    schedule = Schedule(executor, display, jobs)
                    schedule.run(missing, job, should_stop=lambda: signals.received is not None)
                if signals.received:
                    console.print("Stopped and saved. The same command finishes the sweep.")
            _require_none_failed(schedule.failures, len(runs))
        console.print(f"Compare the runs with: modularl-td3 report {as_argument(path)}")
    return [path / name for name in recipes]


def _executor(
    recipes: dict[str, Recipe], jobs: int | None, address: str | None
) -> tuple[Executor, int]:
    if address is None:
        return Processes(), jobs_here(list(recipes.values()), jobs)
    needs = {
        name: {"CPU": cores_of(recipe), "GPU": int(recipe.device != "cpu")}
        for name, recipe in recipes.items()
    }
    each = max(need["CPU"] for need in needs.values())
    cpus = each * min(jobs, len(recipes)) if jobs else max(each, usable_cores())
    return RayTasks(address, needs, cpus), jobs or len(recipes)


def _require_none_failed(failures: dict[str, Ended], runs: int) -> None:
    if not failures:
        return
    causes: dict[str, list[str]] = {}
    for name, ended in failures.items():
        causes.setdefault(ended.reason.rpartition("\n")[2], []).append(name)
    if len(failures) == runs and all(ended.state == "refused" for ended in failures.values()):
        raise InputError(next(iter(failures.values())).reason)
    lines = [f"  {_some(names)}: {cause}" for cause, names in causes.items()]
    raise RunError(
        f"{len(failures)} of {runs} runs failed. The same command tries them again.\n"
        + "\n".join(lines[:MOST_FAILURES_LISTED])
    )


def _some(names: Sequence[str]) -> str:
    more = len(names) - MOST_FAILURES_LISTED
    return ", ".join(names[:MOST_FAILURES_LISTED]) + (f" and {more} more" if more > 0 else "")
