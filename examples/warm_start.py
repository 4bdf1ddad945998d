"""Train on one plant, then carry the networks over to a heavier one.

python -m examples.warm_start
"""

import tempfile
from pathlib import Path
from typing import Any

import modularl_td3 as td3

HEAVIER = {"g": 16.0}


def main(folder: Path, **settings: Any) -> tuple[float, float]:
    first = td3.train("Pendulum-v1", out=folder / "first", eval_every=0, **settings)
    second = td3.train(
        "Pendulum-v1",
        env_kwargs=HEAVIER,
        init_from=first.path,
        anchor_updates=2000,  # the run is short
        out=folder / "second",
        eval_every=0,
        **settings,
    )
    before, after = (run.evaluate(50, env_kwargs=HEAVIER, num_envs=50) for run in (first, second))
    return before.mean().item(), after.mean().item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print("On the heavier plant: {:.0f} before, {:.0f} after".format(*main(Path(folder))))
