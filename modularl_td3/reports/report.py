"""A table and a picture, from one run folder or many."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from modularl_td3.console import console
from modularl_td3.errors import InputError
from modularl_td3.paths import user_path
from modularl_td3.reports.across_tasks import Comparison, across_tasks
from modularl_td3.reports.run_groups import Group, RunRecord, find_runs, group_runs
from modularl_td3.reports.summary import caveats, summarise, summarise_methods
from modularl_td3.reports.tables import TABLE_FORMATS, print_table, write_table
from modularl_td3.storage.atomic import atomic_write
from modularl_td3.storage.folder import RunFolder
from modularl_td3.suggestions import suggest

PICTURE_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
X_COLUMNS = {"steps": "step", "seconds": "seconds"}


def report(
    folders: str | Path | Iterable[str | Path],
    out: str | Path | None = None,
    *,
    table: str | Path | None = None,
    labels: Sequence[str] = (),
    metric: str | None = None,
    lowest: bool = False,
    last: int = 1,
    baseline: str | None = None,
    ignore: Sequence[str] = (),
    reference: Mapping[str, float | tuple[float, float]] | None = None,
    x: str = "steps",
) -> pd.DataFrame:
    """Print the scores of the runs at or below `folders`, and return a row for each run.

    Args:
        out: A .png, .svg, .pdf or .jpg file for the learning curves. For one run and no `metric`,
            it shows every column.
        table: A .csv or .md file for the table.
        labels: A name for each folder.
        metric: A column of metrics.csv. By default the return.
        lowest: Whether a lower value is the better one.
        last: A run's score is the mean of so many of its last values.
        baseline: The group that the others are compared with. By default the first.
        ignore: Settings, or entries of inputs.toml, in which pooled runs may differ.
        reference: For each env, the score that is normalised to 1, or the pair that is normalised
            to 0 and 1. By default, the worst and the best seed.
        x: "steps" or "seconds".

    Returns:
        The columns path, env, group, seed, metric, score, best, normalised, step and finished, and
        the run's other settings. `attrs["summary"]` has the printed table's rows, as dicts.

    >>> report("runs", out="curves.png", table="scores.md", last=5)  # doctest: +SKIP
    """
    paths = [folders] if isinstance(folders, str | Path) else list(folders)
    picture = None if out is None else _destination(out, "--out", PICTURE_FORMATS)
    table_file = None if table is None else _destination(table, "--table", TABLE_FORMATS)
    _check_options(len(paths), labels, last, x)
    runs = find_runs(paths, labels, ignore)
    if table_file and table_file.resolve() in (RunFolder(r.path).metrics.resolve() for r in runs):
        raise InputError(f"{table_file} holds a run's metrics. Choose another --table.")
    groups = group_runs(runs, metric, last)
    is_overview = len(runs) == 1 and metric is None
    if not groups and not (is_overview and runs[0].last_step and picture and table is None):
        raise InputError(_nothing_to_score(runs, metric))

    comparison = across_tasks(groups, reference, lowest)
    rows = summarise(groups, baseline, lowest) + summarise_methods(comparison.methods, baseline)
    score = "last value" if last == 1 else f"mean of the last {last} values"
    notes = [
        f"IQM: interquartile mean over n seeds of each one's {score}, "
        f"with its percentile bootstrap interval.{' Lower is better.' if lowest else ''}",
        *comparison.notes,
        *caveats(runs, groups, metric),
    ]
    if rows:
        print_table(rows, notes, lowest)
    else:
        console.print(f"{_no_return(runs)} The picture shows its other metrics.")
    if table_file:
        write_table(table_file, rows, notes)
        console.print(f"Wrote {table_file}")

    if picture:
        from modularl_td3.reports import plots  # a slow import

        if is_overview:
            figure = plots.diagnostics(runs[0], x=X_COLUMNS[x])
        else:
            figure = plots.learning_curves(groups, X_COLUMNS[x], comparison.methods)
        with atomic_write(picture) as file:
            figure.savefig(file, format=picture.suffix[1:].lower())
        console.print(f"Wrote {picture}")
    frame = pd.DataFrame(
        [_row(run, group, comparison, lowest) for group in groups for run in group.runs]
    )
    frame.attrs["summary"] = list(map(asdict, rows))
    return frame


def _row(run: RunRecord, group: Group, comparison: Comparison, lowest: bool) -> dict[str, Any]:
    row = {
        "path": str(run.path),
        "env": group.env,
        "group": group.label,
        "seed": run.settings.get("seed"),
        "metric": group.metric,
        "score": (score := group.score(run)),
        "best": float((np.min if lowest else np.max)(group.curve(run)[1])),
        "normalised": comparison.normalised(group.env, score),
        "step": run.last_step,
        "finished": run.finished,
    }
    return row | {name: value for name, value in run.settings.items() if name not in row}


def _destination(file: str | Path, flag: str, formats: Sequence[str]) -> Path:
    path = user_path(file)
    if path.suffix.lower() not in formats:
        raise InputError(f"{flag} is {path}, but must end in one of {', '.join(formats)}.")
    if not path.parent.is_dir():
        raise InputError(f"The folder of {path} does not exist. Create it, or change {flag}.")
    return path


def _check_options(folders: int, labels: Sequence[str], last: int, x: str) -> None:
    if labels and (isinstance(labels, str) or len(labels) != folders or not all(labels)):
        raise InputError(
            f"labels is {labels!r}, but must be a name for each of the {folders} folders, in "
            "their order. Put a name with spaces in quotes."
        )
    if type(last) is not int or last < 1:
        raise InputError(f"last is {last!r}, but must be a whole number that is above 0.")
    if x not in X_COLUMNS:
        raise InputError(f"x is {x!r}, but must be {' or '.join(X_COLUMNS)}.")


def _nothing_to_score(runs: Sequence[RunRecord], metric: str | None) -> str:
    columns = list(dict.fromkeys(name for run in runs for name in run.metrics if run.has(name)))
    choice = f"Give --metric one of {', '.join(columns)}." if columns else ""
    if metric:
        fault = f"{_none_has(runs)} {metric!r}."
        return " ".join(filter(None, [fault, suggest(metric, columns), choice]))
    return f"{_no_return(runs)} {choice}".strip()


def _no_return(runs: Sequence[RunRecord]) -> str:
    if not any(run.settings.get("env") for run in runs):
        return f"{_none_has(runs)} environment, so there is no return to score."
    return f"{_none_has(runs)} return yet, as no episode or evaluation has ended."


def _none_has(runs: Sequence[RunRecord]) -> str:
    return f"{runs[0].path} has no" if len(runs) == 1 else "No run has any"
