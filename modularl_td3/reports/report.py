"""A table of final returns and a picture, from one run folder or many."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from modularl_td3.console import console
from modularl_td3.errors import InputError
from modularl_td3.reports import plots
from modularl_td3.reports.run_groups import (
    Group,
    bootstrap_interval,
    find_runs,
    group_runs,
    interquartile_mean,
)
from modularl_td3.storage.atomic import atomic_write
from modularl_td3.training.progress import format_return

PICTURE_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
FEW_SEEDS = 5


def report(folders: str | Path | Iterable[str | Path], out: str | Path | None = None) -> Path:
    """Print the final returns of the runs at or below `folders`, and return the picture's path.

    The picture shows learning curves, or diagnostics when there is one run.

    >>> report("runs", out="curves.png")  # doctest: +SKIP
    """
    out = Path(out or "report.png").expanduser()
    if out.suffix.lower() not in PICTURE_FORMATS:
        raise InputError(f"The picture {out} must end in one of {', '.join(PICTURE_FORMATS)}.")
    if not out.parent.is_dir():
        raise InputError(f"The folder of {out} does not exist. Create it or choose another --out.")
    runs = find_runs([folders] if isinstance(folders, str | Path) else folders)
    if not any(run.return_column for run in runs):
        which = f"{runs[0].path} has no return" if len(runs) == 1 else "No run has a return"
        raise InputError(f"{which} yet. Train until an episode or an evaluation has ended.")
    groups = group_runs(runs)
    _print_table(groups)

    if len(runs) == 1:
        title = f"{groups[0].env}, {groups[0].label}, seed {runs[0].settings.get('seed')}"
        figure = plots.diagnostics(runs[0], title)
    else:
        figure = plots.learning_curves(groups)
    with atomic_write(out) as file:
        figure.savefig(file, format=out.suffix[1:].lower())
    console.print(f"Wrote {out}")
    return out


def final_returns(group: Group) -> np.ndarray:
    """Return one number for each seed. Runs that repeat a seed are averaged."""
    return np.array(
        [
            np.mean([run.series(run.return_column or "")[1][-1] for run in repeats])
            for repeats in group.by_seed()
        ]
    )


def _print_table(groups: list[Group]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in ("env", "settings", "n", "IQM", "95% interval", "final return"):
        numeric = heading in ("n", "IQM", "95% interval")
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for group in groups:
        table.add_row(group.env, group.label, *_statistics(group), _source(group))

    stdout = Console(highlight=False, markup=False, emoji=False)
    if not stdout.is_terminal:
        stdout.width = 10_000  # one line for each group, for grep
    stdout.print(table)
    stdout.print("\nIQM: interquartile mean over n seeds, with its percentile bootstrap interval.")
    for note in _notes(groups):
        stdout.print(note, soft_wrap=True)


def _statistics(group: Group) -> tuple[str, str, str]:
    returns = final_returns(group)
    if len(returns) == 0:
        return "0", "-", "-"
    middle = format_return(float(interquartile_mean(returns)))
    if len(returns) == 1:
        return "1", middle, "none: one seed"
    low, high = (format_return(float(end)) for end in bootstrap_interval(returns))
    return str(len(returns)), middle, f"[{low}, {high}]"


def _source(group: Group) -> str:
    counts = Counter(run.return_column for run in group.runs if run.return_column)
    parts = [f"{count} {name}" if len(counts) > 1 else name for name, count in counts.items()]
    if unfinished := sum(not run.finished for run in group.runs):
        parts.append(f"{unfinished} unfinished")
    return ", ".join(parts)


def _notes(groups: list[Group]) -> Iterator[str]:
    if any(1 < len(group.by_seed()) < FEW_SEEDS for group in groups):
        yield f"With fewer than {FEW_SEEDS} seeds, the interval understates the uncertainty."
    for group in groups:
        if "<lambda>" in group.env and len(group.runs) > 1:
            yield f"Runs on {group.env} are pooled, though their lambdas may build other tasks."
        if "<lambda>" in group.label and len(group.runs) > 1:
            yield f"Runs of {group.label} are pooled, though their lambdas may build other parts."
        for repeats in group.by_seed():
            if len(repeats) > 1:
                paths = ", ".join(str(run.path) for run in repeats)
                yield f"{paths} repeat seed {repeats[0].settings.get('seed')} and count as one."
        for run in group.runs:
            if not run.return_column:
                yield f"{run.path} has no return yet and is left out."
            elif not run.finished:
                yield (
                    f"{run.path} is unfinished, at step {run.last_step:,} of "
                    f"{run.settings['steps']:,.0f}, and counts with its latest return."
                )
