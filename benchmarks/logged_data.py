"""The time and memory that `load_transitions` takes, against the format's own library.

    python -m benchmarks.logged_data [--rows 1000000] [--repeats 5] [--formats npz csv]

The logs have HalfCheetah's sizes: 17 observed values, 6 actions and episodes of 1,000 steps. Each
reading runs in a process of its own, from the page cache. Times are the least CPU time of the
repeats, since the cost of fresh memory varies tenfold on a virtual machine. It needs
the `data` extra and Linux.
"""

import argparse
import gc
import multiprocessing
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import minari
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from gymnasium.spaces import Box

from modularl_td3.datasets.loading import load_transitions

OBSERVED, ACTIONS, STEPS = 17, 6, 1000
FORMATS = ("npz", "hdf5", "minari", "parquet", "csv")
Arrays = dict[str, np.ndarray]


def record(rows: int) -> Arrays:
    random, episodes = np.random.default_rng(0), rows // STEPS
    states = random.standard_normal((episodes, STEPS + 1, OBSERVED), np.float32)
    rows = episodes * STEPS
    return {
        "observations": states[:, :-1].reshape(rows, -1),
        "next_observations": states[:, 1:].reshape(rows, -1),
        "actions": random.uniform(-1, 1, (rows, ACTIONS)).astype(np.float32),
        "rewards": random.standard_normal(rows, np.float32),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.arange(1, rows + 1) % STEPS == 0,
    }


def write(path: Path, rows: int, has_next: bool) -> None:
    arrays = {k: v for k, v in record(rows).items() if has_next or k != "next_observations"}
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".hdf5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif path.suffix in (".csv", ".parquet"):
        columns = {
            f"{name}_{index}" if values.ndim > 1 else name: column
            for name, values in arrays.items()
            for index, column in enumerate(values.reshape(len(values), -1).T)
        }
        save = pa.csv.write_csv if path.suffix == ".csv" else pa.parquet.write_table
        save(pa.table(columns), path)
    else:
        write_minari(path, arrays)


def write_minari(path: Path, arrays: Arrays) -> None:
    os.environ["MINARI_DATASETS_PATH"] = str(path.parent)
    warnings.simplefilter("ignore")  # of each optional field
    split = (values.reshape(-1, STEPS, *values.shape[1:]) for values in arrays.values())
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations=np.vstack([seen, following[-1:]]),
            actions=actions,
            rewards=rewards,
            terminations=terminals,
            truncations=timeouts,
        )
        for seen, following, actions, rewards, terminals, timeouts in zip(*split, strict=True)
    ]
    observed, acted = Box(-np.inf, np.inf, (OBSERVED,)), Box(-1, 1, (ACTIONS,))
    minari.create_dataset_from_buffers(
        path.name, episodes, observation_space=observed, action_space=acted
    )


def library_read(path: Path) -> int:
    """Return the bytes of what was read."""
    if path.suffix == ".npz":
        arrays = list(np.load(path).values())
    elif path.suffix == ".hdf5":
        arrays = [each[()] for each in h5py.File(path).values()]
    elif path.suffix in (".csv", ".parquet"):
        table = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
        return int(table.memory_usage().sum())
    else:
        episodes = list(minari.MinariDataset(path / "data").iterate_episodes())
        fields = ("observations", "actions", "rewards", "terminations", "truncations")
        arrays = [getattr(episode, name) for episode in episodes for name in fields]
    return sum(each.nbytes for each in arrays)


def our_read(path: Path, has_next: bool) -> int:
    roles = ["observations", "actions", *["next_observations"] * has_next]
    columns = {role: f"{role}_*" for role in roles} if path.suffix in (".csv", ".parquet") else None
    return load_transitions(path, columns=columns, action_low=-1, action_high=1).bytes()


def measured(read: Callable[[], int]) -> tuple[float, int, int]:
    """Return CPU seconds, the bytes read, and by how many the process grew at most."""

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    before, start = peak(), time.process_time()
    size = read()
    return time.process_time() - start, size, peak() - before


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def compare(name: str, rows: int, repeats: int, has_next: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log-v0" if name == "minari" else f"log.{name}")
        apart(write, path, rows, has_next)
        readers = (partial(library_read, path), partial(our_read, path, has_next))
        results = [[apart(measured, read) for read in readers] for _ in range(repeats)]
    theirs, ours = zip(*results, strict=True)
    library, seconds = (min(each[0] for each in side) for side in (theirs, ours))
    size, peak = ours[0][1], max(each[2] for each in ours)
    return (
        f"| {name} | {'yes' if has_next else 'no'} | {library:.3f} | {seconds:.3f} | "
        f"{seconds / library:.2f} | {theirs[0][1] / 1e6:.0f} | {size / 1e6:.0f} | "
        f"{peak / 1e6:.0f} | {peak / size:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    options = parser.parse_args()
    gc.freeze()  # or each process would copy the modules that it inherits
    print(
        "| Format | Has next observations | Library, s | Ours, s | Ratio | Library's arrays, MB "
        "| Transitions, MB | Peak, MB | Ratio |\n" + "|---" * 9 + "|"
    )
    for name in options.formats:
        for has_next in (True,) if name == "minari" else (True, False):
            print(compare(name, options.rows, options.repeats, has_next), flush=True)


if __name__ == "__main__":
    main()
