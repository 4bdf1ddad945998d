from pathlib import Path

from modularl_td3 import report


def rows(text):
    """The rows of a printed table, with single spaces."""
    return [" ".join(line.split()) for line in text.splitlines() if line.startswith("Task")]


def drawn(folders, out, **options):
    report(folders, out, **options)
    return Path(out).read_text()
