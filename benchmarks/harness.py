"""Where the benchmarks write, and the harness that they share with `modularl-td3 bench`."""

from pathlib import Path

from modularl_td3.bench.harness import *  # noqa: F403

RESULTS = Path("benchmarks/results")
