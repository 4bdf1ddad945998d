"""The peer benchmark's tables, targets and plot."""

from collections.abc import Mapping
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness import Report, number, ratio, spread
from benchmarks.peers.products import flops_per_update
from benchmarks.peers.race import Result
from benchmarks.peers.workload import CONTENDERS, SIZES

TIMINGS = {"update": "update", "run": "whole run"}
# How many times faster than a peer we mean to be.
SPEED_TARGETS = {
    ("update", "sbx"): {"small": 1.0, "usual": 1.1},
    ("update", "torchrl-eager"): {"small": 10, "usual": 2.3},
    ("run", "sbx"): {"small": 1.2, "usual": 1.1},
    ("run", "sb3"): {"small": 7, "usual": 2},
}
PERCENT_OF_RATE_TARGETS = {"usual": 55}
WARM_START_TARGET = 0.25


def percent_of_rate(size: str, result: Result, rate: float) -> float:
    return 100 * flops_per_update(SIZES[size]) / median(result.seconds["update"]) / rate


def add_table(report: Report, size: str, results: dict[str, Result], rate: float) -> None:
    rows = []
    for name, result in results.items():
        row = {str(SIZES[size]): CONTENDERS[name].label, "Threads": str(result.threads)}
        if "update" in result.seconds:
            row["ms per update"] = spread(result.seconds["update"], scale=1e3)
            row["Share of the product rate"] = f"{percent_of_rate(size, result, rate):.0f}%"
        if "run" in result.seconds:
            row["Steps per second"] = spread([1 / seconds for seconds in result.seconds["run"]])
        if result.startup_seconds:
            row["Start-up, s (cold / warm)"] = _cold_and_warm(result.startup_seconds, 1)
            row["Peak memory, MB (cold / warm)"] = _cold_and_warm(result.peak_bytes, 1e-6)
        rows.append(row)
    report.table(list(rows[0]), [list(row.values()) for row in rows])


def _cold_and_warm(values: Mapping[str, float], scale: float) -> str:
    return " / ".join(number(scale * value) for value in values.values())


def add_targets(report: Report, size: str, results: dict[str, Result], rate: float) -> None:
    """Judge the targets whose contenders and measurements were all part of this run."""
    if "ours" not in results:
        return
    ours = results["ours"]
    for (timing, peer), goals in SPEED_TARGETS.items():
        if peer in results and timing in ours.seconds:
            speed_up = ratio(results[peer].seconds[timing], ours.seconds[timing])
            name = f"{size}: {TIMINGS[timing]}, against {CONTENDERS[peer].label}"
            report.target(name, speed_up, at_least=goals[size])
    if size in PERCENT_OF_RATE_TARGETS and "update" in ours.seconds:
        report.target(
            f"{size}: share of the matrix-product rate",
            percent_of_rate(size, ours, rate),
            at_least=PERCENT_OF_RATE_TARGETS[size],
            unit="%",
        )
    if ours.startup_seconds:
        share = ours.startup_seconds["warm"] / ours.startup_seconds["cold"]
        report.target(f"{size}: warm start, against cold", share, at_most=WARM_START_TARGET)
    if "sbx" in results:
        for start, peak in ours.peak_bytes.items():
            name = f"{size}: peak memory after a {start} start, against SBX"
            report.target(name, peak / results["sbx"].peak_bytes[start], at_most=1)


def plot(results: dict[str, dict[str, Result]], timing: str, hardware: str) -> Figure:
    """Draw a panel for each size, with the contenders' rates from fastest to slowest."""
    bars = max(map(len, results.values()))
    figure = Figure(figsize=(5.4 * len(results), 1.5 + 0.36 * bars), dpi=150, layout="constrained")
    unit = "Environment steps per second in training" if timing == "run" else "Updates per second"
    figure.suptitle(f"TD3: {unit.lower()}", fontweight="bold")
    figure.supxlabel(f"Median and range over rounds.\n{hardware}", fontsize="small", color="0.4")
    for index, (size, by_name) in enumerate(results.items()):
        panel = figure.add_subplot(1, len(results), index + 1)
        panel.set_title(str(SIZES[size]), fontsize="medium")
        rates = {name: [1 / each for each in one.seconds[timing]] for name, one in by_name.items()}
        _draw_bars(panel, rates)
    return figure


def _draw_bars(panel: Axes, rates: dict[str, list[float]]) -> None:
    for name in sorted(rates, key=lambda name: median(rates[name])):
        middle, low, high = (pick(rates[name]) for pick in (median, min, max))
        bar = panel.barh(
            CONTENDERS[name].label,
            middle,
            xerr=[[middle - low], [high - middle]],
            height=0.7,
            color={"ours": "#1f6fb2", "ours-eager": "#9cc3e4"}.get(name, "0.72"),
            error_kw={"ecolor": "0.25", "elinewidth": 1},
        )
        panel.bar_label(bar, [f"{middle:,.0f}"], padding=4)
    panel.margins(x=0.16)
    panel.set_xticks([])
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
