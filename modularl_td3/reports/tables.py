"""A report's table: on the terminal, as CSV and as Markdown."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import pandas as pd
from rich import box
from rich.table import Table

from modularl_td3.console import PlainConsole, printable
from modularl_td3.reports.summary import Summary
from modularl_td3.storage.atomic import atomic_write
from modularl_td3.storage.metrics_file import spreadsheet_text
from modularl_td3.training.progress import format_return

TABLE_FORMATS = (".csv", ".md")
# For each heading, whether its cells are numbers.
HEADINGS = {"env": False, "group": False, "n": True, "IQM": True, "95% interval": True}
HEADINGS |= {"metric": False}


def print_table(rows: Sequence[Summary], notes: Iterable[str], lowest: bool) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, is_numeric in HEADINGS.items():
        table.add_column(heading, justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, _cells(row)))

    stdout = PlainConsole()
    if not stdout.is_terminal:
        stdout.width = 10_000  # one line for each group, for grep
    stdout.print(table, soft_wrap=False)
    for line in ["", *_verdicts(rows, lowest), "", *notes]:
        stdout.print(printable(line))


def write_table(path: Path, rows: Sequence[Summary], notes: Iterable[str]) -> None:
    is_csv = path.suffix.lower() == ".csv"
    with atomic_write(path) as file:
        # Without the byte order mark, Excel would garble a τ.
        file.write(_csv(rows).encode("utf-8-sig") if is_csv else _markdown(rows, notes).encode())


def _cells(row: Summary) -> list[str]:
    ends = [format_return(end) for end in (row.low, row.high) if end is not None]
    interval = f"[{', '.join(ends)}]" if ends else "none: one seed"
    metric = f"{row.metric}, {row.unfinished} unfinished" if row.unfinished else row.metric
    return [row.env, row.group, str(row.seeds), format_return(row.iqm), interval, metric]


def _chance(row: Summary) -> str:
    if row.p_value is not None:
        return f"{row.beats_baseline:.2f} (p = {row.p_value:.2g})"
    ends = [
        f"{end:.2f}" for end in (row.beats_baseline_low, row.beats_baseline_high) if end is not None
    ]
    return f"{row.beats_baseline:.2f}" + f" [{', '.join(ends)}]" * bool(ends)


def _verdicts(rows: Sequence[Summary], lowest: bool) -> Iterator[str]:
    for (env, metric), members in groupby(rows, key=lambda row: (row.env, row.metric)):
        rivals = list(members)
        is_one_task = rivals[0].best_run is not None
        if is_one_task or len(rivals) > 1:
            yield f"On {env}, by the {'lowest' if lowest and is_one_task else 'highest'} {metric}:"
        for row in rivals:
            if row.baseline is not None:
                yield f"  {row.group} beats {row.baseline} with probability {_chance(row)}"
        best = (min if lowest else max)(rivals, key=lambda row: row.best_score or 0)
        if best.best_run is not None and best.best_score is not None:
            yield f"  Best run, with {format_return(best.best_score)}: {shlex.quote(best.best_run)}"


def _csv(rows: Sequence[Summary]) -> str:
    def cell(value: object) -> object:
        return spreadsheet_text(printable(value)) if isinstance(value, str) else value

    table = pd.DataFrame([{name: cell(v) for name, v in asdict(row).items()} for row in rows])
    return table.to_csv(index=False, lineterminator="\n")


def _markdown(rows: Sequence[Summary], notes: Iterable[str]) -> str:
    headings = HEADINGS | {"baseline": False, "P(beats it)": True, "best run": False}
    lines = [[*headings], ["---:" if is_numeric else "---" for is_numeric in headings.values()]]
    for row in rows:
        versus = ["", ""] if row.baseline is None else [row.baseline, _chance(row)]
        cells = zip([*_cells(row), *versus, row.best_run or ""], headings.values(), strict=True)
        lines.append([cell if is_numeric else _literally(cell) for cell, is_numeric in cells])
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return table + "".join(f"\n{_literally(note)}\n" for note in notes)


def _literally(text: str) -> str:
    """Escape what Markdown would act on. An underscore inside a word is harmless."""
    special = r"[\\`*\[\]<>|$~&#]|(?<![^\W_])_|_(?![^\W_])|:(?=[\w+-]+:)"
    return re.sub(special, r"\\\g<0>", printable(text))
