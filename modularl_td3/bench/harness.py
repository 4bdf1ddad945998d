"""What every benchmark shares: timing in interleaved rounds, memory, and the report.

tasks = {name: partial(seconds_per_call, call, seconds=0.5) for name, call in calls.items()}
seconds = interleave(tasks, rounds=9)
report = Report("example", out)
report.table(["Call", "ms"], [[name, spread(seconds[name], scale=1e3)] for name in calls])
report.result("Speed-up", ratio(seconds["old"], seconds["new"]))
report.finish(seconds=seconds)
"""

import json
import math
import os
import platform
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import psutil

PACKAGES = ("modularl-td3", "torch", "torchrl", "tensordict", "gymnasium")

Key = TypeVar("Key")
Sample = TypeVar("Sample")


def synchronize(device: str) -> None:
    """Wait until the device has done the work that was queued on it."""
    if not str(device).startswith("cpu"):
        import torch  # only now: RLtools is timed with this file, and cannot bear it

        torch.accelerator.synchronize(device)


def seconds_per_call(call: Callable[[], object], *, seconds: float, device: str = "cpu") -> float:
    """Repeat `call` for about `seconds`, at least once, and return its mean duration."""
    synchronize(device)
    start, calls = time.perf_counter(), 0
    while calls == 0 or time.perf_counter() - start < seconds:
        call()
        calls += 1
    synchronize(device)
    return (time.perf_counter() - start) / calls


def interleave(
    tasks: Mapping[Key, Callable[[], Sample]], *, rounds: int, warmup: int = 1
) -> dict[Key, list[Sample]]:
    """Run the tasks in turns, so that a busy moment of the machine hits them all alike.

    Return what each task returned in each round. The `warmup` rounds come first and are dropped.
    """
    samples: dict[Key, list[Sample]] = {key: [] for key in tasks}
    for _ in range(warmup + rounds):
        for key, task in tasks.items():
            samples[key].append(task())
    return {key: values[warmup:] for key, values in samples.items()}


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """Return the median of the ratios within rounds, which cancels the machine's slow drift."""
    return median(top / bottom for top, bottom in zip(numerators, denominators, strict=True))


def number(value: float) -> str:
    """Format with three significant digits, or as a whole number from 100 up."""
    magnitude = math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 2
    return f"{value:,.{max(0, 2 - magnitude)}f}"


def spread(samples: Sequence[float], *, scale: float = 1) -> str:
    """Format as "median (lowest–highest)"."""
    middle, low, high = (number(scale * pick(samples)) for pick in (median, min, max))
    return f"{middle} ({low}–{high})"


def resident_memory() -> int:
    """Return the bytes of main memory that this process holds now."""
    return psutil.Process().memory_info().rss


def peak_memory(device: str = "cpu") -> int:
    """Return the most bytes that this process has held, or that PyTorch has held on a GPU."""
    if str(device).startswith("cuda"):
        import torch

        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "linux":  # where getrusage counts the parent's peak too
        return 1024 * int(_field("/proc/self/status", "VmHWM").removesuffix("kB"))
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def hardware(device: str = "cpu") -> str:
    name = _field("/proc/cpuinfo", "model name") if sys.platform == "linux" else ""
    memory = psutil.virtual_memory().total / 2**30
    host = f"{name or platform.machine()}, {cores()} cores, {memory:.0f} GiB, {platform.system()}"
    if not str(device).startswith("cuda"):
        return host
    import torch

    return f"{torch.cuda.get_device_name(device)}; {host}"


def _field(file: str, name: str) -> str:
    lines = Path(file).read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def _program() -> list[str]:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec is None:
        return [Path(sys.argv[0]).name]
    return ["python", "-m", spec.name.removesuffix(".__main__")]


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


class Report:
    """Gathers tables and results, prints them as Markdown, and writes NAME.md and NAME.json."""

    def __init__(
        self, name: str, out: Path, *, device: str = "cpu", packages: Iterable[str] = ()
    ) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.path = out / name
        self._command = shlex.join([*_program(), *sys.argv[1:]])
        self._hardware = hardware(device)
        self._versions = {"Python": platform.python_version()} | {
            package: metadata.version(package) for package in (*PACKAGES, *packages)
        }
        self._blocks: list[str] = []
        self._summary: list[dict[str, Any]] = []

    def text(self, paragraph: str) -> None:
        self._blocks.append(paragraph)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self._blocks.append(markdown_table(header, rows))

    def result(self, name: str, measured: float, *, unit: str = "×") -> None:
        """Add a row to the closing table."""
        self._summary.append({"name": name, "measured": float(measured), "unit": unit})

    def finish(self, *, closing: Sequence[str] = (), **measurements: object) -> None:
        """Print the report and write its files. `measurements` go into the JSON as they are."""
        rows = [[row["name"], number(row["measured"]) + row["unit"]] for row in self._summary]
        summary = [markdown_table(["Result", "Measured"], rows)] if rows else []
        versions = ", ".join(f"{package} {version}" for package, version in self._versions.items())
        footer = f"Measured with `{self._command}` on {self._hardware}. {versions}."
        markdown = "\n\n".join([*self._blocks, *summary, footer, *closing])
        record = {
            "command": self._command,
            "hardware": self._hardware,
            "versions": self._versions,
            "summary": self._summary,
            **measurements,
        }
        self.path.with_suffix(".md").write_text(markdown + "\n", encoding="utf-8")
        self.path.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n")
        print(markdown)
