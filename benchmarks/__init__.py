"""Benchmarks. Run each from the project's folder as `python -m benchmarks.NAME`."""

from pathlib import Path

RESULTS = Path("benchmarks/results")
