"""The peer benchmark's tables, ratios and plot."""

from collections.abc import Mapping
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers.products import flops_per_update
from benchmarks.peers.race import Result
from benchmarks.peers.workload import CONTENDERS, SIZES
from modularl_td3.bench.harness import Report, number, ratio, spread

TIMINGS = {"update": "update", "run": "whole run"}
# Who is compared with whom.
RIVALS = {
    "ours": ("sbx", "sb3", "torchrl-eager", "torchrl-compiled"),
    "ours-one-thread": ("rltools",),
    "ours-eager": ("torchrl-eager",),
    "ours-no-compiler": ("torchrl-eager",),
}


def percent_of_rate(size: str, result: Result, rate: float) -> float:
    return 100 * flops_per_update(SIZES[size]) / median(result.seconds["update"]) / rate


def add_table(report: Report, size: str, results: dict[str, Result], rate: float) -> None:
    rows = []
    for name, result in results.items():
        row = {str(SIZES[size]): CONTENDERS[name].label, "Threads": str(result.threads)}
        if "update" in result.seconds:
            row["ms per update"] = spread(result.seconds["update"], scale=1e3)
            row["Share of the matmul rate"] = f"{percent_of_rate(size, result, rate):.0f}%"
        if "run" in result.seconds:
            row["Steps per second"] = spread([1 / seconds for seconds in result.seconds["run"]])
        if result.startup_seconds:
            row["Start-up, s (cold / warm)"] = _cold_and_warm(result.startup_seconds, 1)
            row["Peak memory, MB (cold / warm)"] = _cold_and_warm(result.peak_bytes, 1e-6)
        rows.append(row)
    columns = list(max(rows, key=len))
    report.table(columns, [[row.get(column, "–") for column in columns] for row in rows])


def _cold_and_warm(values: Mapping[str, float], scale: float) -> str:
    return " / ".join(number(scale * value) for value in values.values())


def add_ratios(report: Report, size: str, results: dict[str, Result]) -> None:
    """Compare the contenders that were part of this run."""
    pairs = [(name, peer) for name, peers in RIVALS.items() for peer in peers]
    for name, peer in (pair for pair in pairs if set(pair) <= results.keys()):
        for timing, theirs in results[peer].seconds.items():
            report.result(
                f"{size}, {TIMINGS[timing]}: speed of {CONTENDERS[name].label} against "
                f"{CONTENDERS[peer].label}",
                ratio(theirs, results[name].seconds[timing]),
            )
    if "ours" in results and "sbx" in results:
        for start, peak in results["ours"].peak_bytes.items():
            name = f"{size}: peak memory after a {start} start, against SBX"
            report.result(name, peak / results["sbx"].peak_bytes[start])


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
        timed = {
            name: one.seconds[timing] for name, one in by_name.items() if timing in one.seconds
        }
        rates = {name: [1 / each for each in seconds] for name, seconds in timed.items()}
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
            color="#1f6fb2" if name == "ours" else "#9cc3e4" if name in RIVALS else "0.72",
            error_kw={"ecolor": "0.25", "elinewidth": 1},
        )
        panel.bar_label(bar, [f"{middle:,.0f}"], padding=4)
    panel.margins(x=0.16)
    panel.set_xticks([])
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
