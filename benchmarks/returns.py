"""Returns after a number of steps. Each study is a sweep and a report.

Run `python -m benchmarks.returns`. Finished runs are skipped, and cut ones are resumed.
"""

from pathlib import Path
from typing import Any

import tyro

import modularl_td3 as td3
from benchmarks import RESULTS
from benchmarks.ablation import DOUBTFUL, LEFT_OUT
from benchmarks.tasks import SCORE_OF_ONE, TASKS

SCORED = {TASKS[name]: one for name, one in SCORE_OF_ONE.items()}
FOUR, OTHERS = [*SCORED], [TASKS[name] for name in ("LunarLander", "finger-spin", "motor-current")]
STEADY = 0.8  # of a run's best evaluation
CROSS = {"recipe": "td3-cross", "steps": 100_000, "eval_every": 10_000}
MODERN = CROSS | {"recipe": "td3-modern"}
# The ablations start from here, as its runs are quicker.
ONE_UPDATE = CROSS | {"env": FOUR, "updates_per_step": 1, "lr_decay_updates": 100_000}
ABLATION = ONE_UPDATE | {"seeds": [0], "eval_every": 100_000}
TUNING = ABLATION | {"seeds": [100, 101], "eval_every": 20_000, "eval_episodes": 5}
STUDIES: dict[str, dict[str, Any]] = {
    "cross": CROSS | {"env": FOUR, "seeds": range(10, 15)},
    "cross-ant": CROSS | {"env": "Ant-v5", "seeds": range(10, 13)},
    "modern": MODERN | {"env": FOUR, "seeds": [0]},
    "modern-ant": MODERN | {"env": "Ant-v5"},
    "others": CROSS | {"env": [*OTHERS, "Humanoid-v5"], "seeds": [10]},
    "longer-warmup": CROSS | {"env": TASKS["finger-spin"], "seeds": [10], "warmup_steps": 10_000},
    "long": CROSS | {"env": FOUR, "seeds": [10], "steps": 400_000},
    "td7": {"recipe": "td7", "env": "HalfCheetah-v5", "steps": 50_000, "eval_every": 25_000},
    "one-update": ONE_UPDATE | {"seeds": range(5)},
    "two-steps": ONE_UPDATE | {"seeds": [5, 6, 7], "n_steps": 2},
    **{f"without-{name}": ABLATION | changes for name, changes in LEFT_OUT.items()},
    "without-four": TUNING | DOUBTFUL,
}


def main(
    studies: tuple[str, ...] = tuple(STUDIES),
    seeds: tuple[int, ...] = (),
    report: bool = False,
    out: Path = RESULTS,
) -> None:
    """Train what is missing, and print every run's return.

    Args:
        studies: "others" needs gymnasium[box2d], shimmy[dm-control] and gym-electric-motor,
            and "longer-warmup" the second of these.
        seeds: in place of each study's own.
        report: train nothing.
        out: the folder for the runs, the tables and the plots.
    """
    for name in studies:
        folder, study = out / "returns" / name, {"seeds": range(3)} | STUDIES[name]
        if not report:
            td3.sweep(**study | {"seeds": seeds or study["seeds"]}, preset=False, out=folder)
        reference = SCORED if study["env"] == FOUR else None
        files = {"out": folder / "curves.png", "table": folder / "table.md"}
        runs = td3.report(folder, **files, reference=reference).query("finished")
        print(runs.pivot_table("score", ["group", "env"], "seed").round().to_string())
        if reference:
            print(
                f"Score {runs.groupby('env').normalised.mean().mean():.2f}. Of {len(runs)} runs, "
                f"{sum(runs.normalised < 0.25)} end below a quarter of their task's reference, and "
                f"{sum(runs.score >= STEADY * runs.best)} keep {STEADY:.0%} of their best return."
            )


if __name__ == "__main__":
    tyro.cli(main)
