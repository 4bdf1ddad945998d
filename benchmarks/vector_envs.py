"""Steps per second and peak memory of stepping, collection and training, by number of envs.

Run `python -m benchmarks.vector_envs [--device cuda] [--quick]`. The first run compiles a graph
for each task and number of envs, outside the timings; later runs load them from the cache.
`--tasks`, `--counts` and `--measure` choose a part of the sweep.
"""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Literal, NamedTuple

import tyro
from matplotlib.figure import Figure

from benchmarks import vector_envs_cases as cases
from benchmarks.harness import RESULTS, Report, interleave, ratio, spread
from benchmarks.vector_envs_cases import ASYNC, NATIVE, OURS, SYNC, TORCHRL, Case
from modularl_td3.envs.make import resolve_device

PENDULUM, CART_POLE, CHEETAH = "Pendulum-v1", "CartPole-v1", "HalfCheetah-v5"
COUNTS = (1, 64, 4096, 65536)
LIBRARIES = (OURS, TORCHRL, SYNC, ASYNC, NATIVE)
Task = Literal["Pendulum-v1", "CartPole-v1", "HalfCheetah-v5"]
Stage = Literal["stepping", "collection", "training"]
STAGES: tuple[Stage, ...] = ("stepping", "collection", "training")
# The comparisons that close the report, if both sides were measured.
RATIOS = [
    (PENDULUM, "collection", 4096, SYNC),
    (PENDULUM, "collection", 4096, TORCHRL),
    (PENDULUM, "collection", 65536, TORCHRL),
    (CHEETAH, "stepping", 64, SYNC),
]


class Result(NamedTuple):
    steps_per_second: list[float]  # one for each round
    peak_bytes: int


Results = dict[Case, Result | None]  # None: not run


def sweep(device: str, quick: bool) -> dict[str, tuple[int, ...]]:
    if quick:
        return {PENDULUM: (4096,), CHEETAH: (64,)}
    return {PENDULUM: COUNTS, CART_POLE: COUNTS[2:], CHEETAH: COUNTS[: 2 if device == "cpu" else 3]}


def contenders(task: str, stage: str, num_envs: int, device: str) -> Iterator[Case]:
    if stage == "training":
        yield from [] if task == CART_POLE else [Case(task, stage, OURS, num_envs, device)]
        return
    yield Case(task, stage, OURS, num_envs, device)
    if stage == "collection":
        yield Case(task, stage, TORCHRL, num_envs, device)
    for library in (NATIVE,) if task == CART_POLE else (SYNC, ASYNC):
        yield Case(task, stage, library, num_envs, "cpu")


def affordable(case: Case) -> bool:
    """Beyond these, the Python objects or processes would take minutes and gigabytes."""
    most = {ASYNC: 64, SYNC: 64 if case.task == CHEETAH else 4096}
    return case.num_envs <= most.get(case.library, case.num_envs)


def new_process() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([cases.__name__, "matplotlib.figure", "tyro"])  # import once
    return ProcessPoolExecutor(1, context)


def race(group: list[Case], rounds: int, seconds: float) -> Results:
    """Time the cases in turns. Each waits in its own process while another runs."""
    with ExitStack() as stack:
        processes = {case: stack.enter_context(new_process()) for case in filter(affordable, group)}

        def ask(function: Callable[..., Any], case: Case, *arguments: float) -> Any:
            return processes[case].submit(function, case, *arguments).result()

        tasks = {case: partial(ask, cases.steps_per_second, case, seconds) for case in processes}
        rates = interleave(tasks, rounds=rounds)
        results = {case: Result(rates[case], ask(cases.added_memory, case)) for case in processes}
    return dict.fromkeys(group) | results


def race_all(
    sizes: dict[str, tuple[int, ...]], stages: tuple[Stage, ...], device: str, quick: bool
) -> Results:
    rounds, seconds = (3, 0.1) if quick else (5, 0.15)
    results: Results = {}
    for task, counts in sizes.items():
        for num_envs in counts:
            print(f"Measuring {num_envs:,} × {task}", file=sys.stderr)
            for stage in stages:
                results |= race(list(contenders(task, stage, num_envs, device)), rounds, seconds)
    return results


def tabulate(report: Report, results: Results) -> None:
    for task in dict.fromkeys(case.task for case in results):
        own = [case for case in results if case.task == task]
        counts = sorted({case.num_envs for case in own})
        rows: dict[tuple[str, str], list[str]] = {}
        for case in sorted(own, key=lambda case: STAGES.index(case.stage)):
            result, cell = results[case], "not run"
            if result is not None:
                rates = spread(result.steps_per_second, scale=1e-3)
                cell = f"{rates}; {result.peak_bytes / 1e6:,.0f} MB"
            rows.setdefault((case.stage, case.library), []).append(cell)
        header = [task, "", *(f"{count:,} × env" for count in counts)]
        report.table(header, [[*names, *cells] for names, cells in rows.items()])


def add_ratios(report: Report, results: Results) -> None:
    measured = {case[:4]: result for case, result in results.items()}
    for task, stage, num_envs, peer in RATIOS:
        ours, theirs = (measured.get((task, stage, name, num_envs)) for name in (OURS, peer))
        if ours and theirs:
            speed_up = ratio(ours.steps_per_second, theirs.steps_per_second)
            report.result(f"{num_envs:,} × {task}, {stage}: speed against {peer}", speed_up)


def plot(results: Results, path: Path) -> None:
    tasks = list(dict.fromkeys(case.task for case in results))
    figure = Figure(figsize=(11, 3 * len(tasks)), layout="constrained")
    grid = figure.subplots(len(tasks), len(STAGES), sharey="row", squeeze=False)
    for axes in grid.flat:
        axes.set(xscale="log", yscale="log")
    lines: dict[tuple[str, str, str], dict[int, list[float]]] = {}
    for case, result in results.items():
        if result is not None:
            lines.setdefault(case[:3], {})[case.num_envs] = result.steps_per_second
    legend = {}
    for (task, stage, library), rates in lines.items():
        axes = grid[tasks.index(task), STAGES.index(stage)]
        middle, low, high = (list(map(pick, rates.values())) for pick in (median, min, max))
        colour = f"C{LIBRARIES.index(library)}"
        (legend[library],) = axes.plot(list(rates), middle, "o-", color=colour, markersize=4)
        axes.vlines(list(rates), low, high, color=colour)
        axes.set(title=f"{task}: {stage}", xlabel="Environments")
        if library == OURS:
            axes.set_xticks(list(rates), [f"{count:,}" for count in rates])
            axes.set_xticks([], minor=True)
            axes.grid(alpha=0.3)
    for axes in grid.flat:
        axes.set_visible(axes.has_data())
    for axes in grid[:, 0]:
        axes.set_ylabel("Steps per second")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend))
    figure.savefig(path, dpi=110)


def main(
    device: str = "cpu",
    tasks: tuple[Task, ...] = (),
    counts: tuple[int, ...] = (),
    measure: tuple[Stage, ...] = STAGES,
    quick: bool = False,
    out: Path = RESULTS,
) -> None:
    """Sweep the number of envs.

    Args:
        device: where this package's envs run.
        tasks: by default all of them.
        counts: the numbers of envs. By default each task has its own.
        measure: the stages.
        quick: do three short rounds, and by default only 4,096 Pendulums and 64 HalfCheetahs.
        out: the folder for the tables, the JSON and the plot.
    """
    device = str(resolve_device(device))
    report = Report("vector_envs", out, device=device, packages=["mujoco", "mujoco-warp"])
    usual = sweep(device, quick)
    sizes = {task: counts or usual.get(task, COUNTS[2:3]) for task in tasks or usual}
    results = race_all(sizes, measure, device, quick)
    if not results:
        sys.exit(f"{CART_POLE} has no training stage. Choose another task or stage.")
    report.text(
        "Thousands of steps per second, as median (lowest–highest); then peak memory beyond the "
        "imports, or on a GPU as PyTorch reserved it. Stepping is uncompiled, with random actions. "
        "Collection runs a linear policy, and TorchRL's Collector runs on this package's envs. "
        "Training is the fast-td3 recipe, with two updates for each step of all envs."
    )
    tabulate(report, results)
    add_ratios(report, results)
    if len({case.num_envs for case in results}) > 1:
        plot(results, out / "vector_envs.png")
    records = [case._asdict() | result._asdict() for case, result in results.items() if result]
    report.finish(cases=records)


if __name__ == "__main__":
    tyro.cli(main)
