"""The tables, the picture and the advice that the measurements give."""

import shlex
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from modularl_td3.bench.cases import CONTENDERS, OURS, STAGES, Case, Result, Results
from modularl_td3.bench.harness import Report, number, ratio, spread


def measured(results: Results) -> dict[Case, Result]:
    return {case: result for case, result in results.items() if isinstance(result, Result)}


def quickest(results: Results, stage: str, num_envs: int | None = None) -> Case | None:
    """Return the quickest of the cases that `train` can run."""
    rates = {
        case: median(result.steps_per_second)
        for case, result in measured(results).items()
        if case.stage == stage and case.contender in OURS and num_envs in (None, case.num_envs)
    }
    return max(rates, key=rates.__getitem__, default=None)


def tabulate(report: Report, env: str, results: Results) -> None:
    counts = list(dict.fromkeys(case.num_envs for case in results))
    rows: dict[tuple[str, str], dict[int, str]] = {}
    for case, result in sorted(measured(results).items(), key=lambda item: _order(item[0])):
        cell = f"{spread(result.steps_per_second)}; {result.peak_bytes / 1e6:,.0f} MB"
        rows.setdefault((case.stage, CONTENDERS[case.contender].title), {})[case.num_envs] = cell
    report.table(
        [env.replace("|", r"\|"), "", *(f"{count:,} × env" for count in counts)],
        [[*names, *(cells.get(n, "skipped") for n in counts)] for names, cells in rows.items()],
    )


def explain_skips(report: Report, results: Results) -> None:
    skips: dict[tuple[str, str], list[Case]] = {}
    for case in sorted(results, key=lambda case: list(CONTENDERS).index(case.contender)):
        if isinstance(reason := results[case], str):
            skips.setdefault((CONTENDERS[case.contender].title, reason), []).append(case)
    lines = []
    for (title, reason), cases in skips.items():
        stages = ", ".join(dict.fromkeys(case.stage for case in cases))
        counts = "; ".join(dict.fromkeys(f"{case.num_envs:,}" for case in cases))
        lines.append(f"- {title} ({stages} of {counts}): {reason.removesuffix('.')}.")
    if lines:
        report.text("\n".join(["Skipped:", *lines]))


def compare(report: Report, results: Results) -> None:
    """At each size, our quickest way of collecting against the others' quickest."""
    done = measured(results)
    for num_envs in dict.fromkeys(case.num_envs for case in done):
        for stage in STAGES:
            ours = quickest(results, stage, num_envs)
            peers = [c for c in done if (c.stage, c.num_envs) == (stage, num_envs)]
            peers = [case for case in peers if case.contender not in OURS]
            if ours and peers:
                peer = max(peers, key=lambda case: median(done[case].steps_per_second))
                report.result(
                    f"{num_envs:,} × {ours.task.env}, {stage}: our quickest against "
                    f"{CONTENDERS[peer.contender].title}",
                    ratio(done[ours].steps_per_second, done[peer].steps_per_second),
                )


def advice(results: Results, recipe: str) -> str | None:
    """Go by the last stage that was measured."""
    case = next(filter(None, (quickest(results, stage) for stage in reversed(STAGES))), None)
    if case is None:
        return None
    rate = number(median(measured(results)[case].steps_per_second))
    return f"The quickest for {case.stage}, at {rate} steps/s:\n\n    {train_command(case, recipe)}"


def train_command(case: Case, recipe: str) -> str:
    task = case.task
    words = ["modularl-td3", "train", task.env, "--recipe", recipe]
    words += ["--num-envs", str(case.num_envs)]
    for flag, value, default in [
        ("--backend", case.backend, "auto"),
        ("--workers", case.workers, 0),
        ("--device", task.device, "cpu"),
        ("--action-limit", task.action_limit, None),
    ]:
        words += [] if value == default else [flag, str(value)]
    words += ["--drop-time-outs"] * task.drop_time_outs
    if task.env_kwargs:
        words += ["--env-kwargs", *(f"{name}={value!r}" for name, value in task.env_kwargs.items())]
    return shlex.join(words)


def plot(by_env: dict[str, Results], path: Path) -> None:
    by_env = {env: results for env, results in by_env.items() if measured(results)}
    cases = [case for results in by_env.values() for case in measured(results)]
    stages = [stage for stage in STAGES if any(case.stage == stage for case in cases)]
    figure = Figure(figsize=(11, 0.8 + 3.2 * len(by_env)), layout="constrained")
    grid = figure.subplots(len(by_env), len(stages), sharey="row", squeeze=False)
    legend = {}
    for row, (env, results) in zip(grid, by_env.items(), strict=True):
        lines: dict[tuple[str, str], dict[int, list[float]]] = {}
        for case, result in measured(results).items():
            line = lines.setdefault((case.stage, case.contender), {})
            line[case.num_envs] = result.steps_per_second
        counts = sorted({case.num_envs for case in results})
        for axes, stage in zip(row, stages, strict=True):
            axes.set(xscale="log", yscale="log", xlabel="Environments")
            axes.set_xlim(counts[0] / 2, counts[-1] * 2)
            axes.set_title(f"{env}\n{stage}", parse_math=False)
            axes.set_xticks(counts, [f"{count:,}" for count in counts])
            axes.set_xticks([], minor=True)
            axes.grid(alpha=0.3)
        row[0].set_ylabel("Steps per second")
        for (stage, name), rates in lines.items():
            axes, colour = row[stages.index(stage)], f"C{list(CONTENDERS).index(name)}"
            middle, low, high = (list(map(pick, rates.values())) for pick in (median, min, max))
            style = "o-" if name in OURS else "s--"
            (legend[name],) = axes.plot(list(rates), middle, style, color=colour, markersize=4)
            axes.vlines(list(rates), low, high, color=colour)
    shown = {CONTENDERS[name].title: legend[name] for name in CONTENDERS if name in legend}
    figure.legend(shown.values(), shown, loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)


def _order(case: Case) -> tuple[int, int]:
    return STAGES.index(case.stage), list(CONTENDERS).index(case.contender)
