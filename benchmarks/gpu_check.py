"""Checks the CUDA path on a GPU within ten minutes, and writes one report.

Run `python -m benchmarks.gpu_check` in a checkout. It needs the package's dependencies, pytest and
Hypothesis, but no network and no installation. `--device cpu --tiny` tries the script itself.
"""

import argparse
import json
import platform
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import torch

from benchmarks import RESULTS
from benchmarks.outcomes import read_outcomes
from modularl_td3.bench.harness import cores, hardware, markdown_table

ROOT = Path(__file__).parents[1]
PACKAGES = ("torch", "triton", "torchrl", "tensordict", "gymnasium", "mujoco-warp", "warp-lang")
# Shares of the time by which each stage has ended. What one stage leaves, the next may use.
TESTS_END, TD3_ENDS = 0.55, 0.68
CORES_A_PROCESS = 2

Row = tuple[str, str, str]  # what was checked, its outcome, and details


class Check:
    """Each part is a process of its own: after a fault, a CUDA context is of no more use."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._started = options, time.monotonic()
        self._logs = options.out.resolve() / "gpu_check_logs"
        self._logs.mkdir(parents=True, exist_ok=True)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def measure(self, probe: str, until: float) -> list[Row]:
        """Run one of `gpu_probes`. The figures that it gave before a failure are kept."""
        figures = self._fresh(f"{probe}.jsonl")
        size = "tiny" if self._options.tiny else "full"
        end = time.time() + self._seconds_left(until)
        arguments = ["benchmarks.gpu_probes", probe, self._options.device, size, end, figures]
        fault = self._run(probe, arguments, until)
        rows = [tuple(json.loads(line)) for line in figures.read_text().splitlines()]
        return [*rows, *([(probe, "failed", fault)] if fault else [])]

    def test(self, file: Path, until: float) -> list[Row]:
        name = f"{file.parent.name}-{file.stem}"
        outcomes = self._fresh(f"{name}.jsonl")
        arguments = ["pytest", file, "-m", "cuda and not slow", "-p", "benchmarks.outcomes"]
        fault = self._run(name, [*arguments, f"--outcomes={outcomes}"], until, fine=(0, 1, 5))
        rows = read_outcomes(outcomes)
        if fault and all(outcome != "unfinished" for _, outcome, _ in rows):
            rows.append((str(file), "failed", fault))
        return [(test, how, fault if how == "unfinished" else why) for test, how, why in rows]

    def _fresh(self, name: str) -> Path:
        (file := self._logs / name).write_text("")
        return file

    def _seconds_left(self, until: float) -> float:
        return until * self._options.seconds - self.seconds

    def _run(self, name: str, arguments: list, until: float, fine: tuple[int, ...] = (0,)) -> str:
        """Return what went wrong, if anything."""
        if (seconds := self._seconds_left(until)) <= 0:
            return "no time was left for it"
        print(f"{self.seconds:4.0f} s  {name}", file=sys.stderr)
        log = self._fresh(f"{name}.log")
        with log.open("w") as output:
            command = [sys.executable, "-m", *map(str, arguments)]
            process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output)
            try:
                code = process.wait(seconds)
            except subprocess.TimeoutExpired:
                return f"stopped after {seconds:.0f} s; see {log.name}"
            finally:
                _end(process)
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        # Python also exits with 1 when it lacks the module that it is to run.
        is_fine = code in fine and "No module named" not in last_line
        return "" if is_fine else f"exit code {code}: {last_line}; see {log.name}"


def _end(process: subprocess.Popen) -> None:
    """Inductor's compilers are processes too."""
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        process.kill()
        process.wait()


def files_with_cuda_tests() -> list[Path]:
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [file.relative_to(ROOT) for file in files if "mark.cuda" in file.read_text("utf-8")]


def versions() -> list[tuple[str, object]]:
    found: dict[str, object] = {"Python": platform.python_version(), "CUDA": torch.version.cuda}
    for package in PACKAGES:
        found[package] = "not installed"
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return list(found.items())


def count_faults(rows: list[Row]) -> int:
    return sum(outcome in ("failed", "unfinished") for _, outcome, _ in rows)


def report(sections: dict[str, list[Row]], device: str, seconds: float) -> str:
    faults = sum(map(count_faults, sections.values()))
    command = shlex.join(["python", "-m", "benchmarks.gpu_check", *sys.argv[1:]])
    blocks = [
        "# GPU check",
        f"**{faults} failed or unfinished.** `{command}` took {seconds:.0f} s on "
        f"{hardware(device)}.",
        markdown_table(["Package", "Version"], versions()),
    ]
    for title, rows in sections.items():
        cells = [[cell.replace("|", "\\|") for cell in row] for row in rows]
        blocks += [f"## {title}", markdown_table(["Check", "Outcome", "Details"], cells)]
    return "\n\n".join(blocks) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="for the measurements; tests take cuda:0")
    parser.add_argument("--seconds", type=float, default=570, help="the most that it may take")
    parser.add_argument("--tiny", action="store_true", help="sizes that a CPU can manage")
    parser.add_argument("--tests", type=Path, nargs="*", help="[all files with cuda tests]")
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("Found no CUDA GPU. `make cuda-dry-run` checks what can be checked without one.")

    check = Check(options)
    files = files_with_cuda_tests() if options.tests is None else options.tests
    with ThreadPoolExecutor(max(1, cores() // CORES_A_PROCESS)) as pool:
        agreement = pool.submit(check.measure, "agreement", TESTS_END)
        # Fills Warp's and Inductor's caches while nothing is being timed.
        first_steps = pool.submit(check.measure, "first_steps", TESTS_END)
        tests = [
            row for rows in pool.map(check.test, files, [TESTS_END] * len(files)) for row in rows
        ]
    sections = {
        "Compiled against eager": agreement.result(),
        "Training": [
            *first_steps.result(),
            *check.measure("td3", TD3_ENDS),
            *check.measure("fast_td3", until=1),
        ],
        "Tests": tests,
    }
    text = report(sections, options.device, check.seconds)
    (options.out / "gpu_check.md").write_text(text, encoding="utf-8")
    print(text)
    sys.exit(any(map(count_faults, sections.values())))


if __name__ == "__main__":
    main()
