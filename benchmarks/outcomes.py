"""A pytest plugin that notes each test as it ends, so that a killed run still tells its story."""

import json
from pathlib import Path
from typing import Any


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--outcomes", type=Path, required=True)


def pytest_configure(config: Any) -> None:
    config.pluginmanager.register(Notes(config.option.outcomes))


class Notes:
    def __init__(self, file: Path) -> None:
        self._file = file

    def pytest_collection_finish(self, session: Any) -> None:
        for item in session.items:
            self._note(item.nodeid, "unfinished", "")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self._note(report.nodeid, "failed", crash.message if crash else report.longreprtext)
        elif report.skipped:
            self._note(
                report.nodeid,
                "skipped",
                report.longreprtext.rpartition("Skipped: ")[2].rstrip("')"),
            )
        elif report.when == "call":
            self._note(report.nodeid, "passed", f"{report.duration:.0f} s")

    def _note(self, test: str, outcome: str, details: str) -> None:
        with self._file.open("a") as file:
            print(json.dumps([test, outcome, details.partition("\n")[0]]), file=file)


def read_outcomes(file: Path) -> list[tuple[str, str, str]]:
    """Return each test with its last outcome and the details of that."""
    notes = map(json.loads, file.read_text().splitlines())
    return list({test: (test, outcome, details) for test, outcome, details in notes}.values())
