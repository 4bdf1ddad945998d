"""Tune TD3 with Optuna, which also ends the trials that fall behind. Needs `pip install optuna`.

The study is kept in a file, so the script can be stopped and run again, or run several times at
once. Check the winner on other seeds with a sweep: the best of many trials was also lucky.
"""

from pathlib import Path
from typing import Any

import optuna

import modularl_td3 as td3


def objective(trial: optuna.Trial, out: Path, settings: dict[str, Any]) -> float:
    def report(run: td3.Run) -> None:
        if run.step % settings["eval_every"] == 0:
            trial.report(run.metrics[-1]["eval_return"], run.step)
            if trial.should_prune():
                raise optuna.TrialPruned  # the run is saved first, and can be resumed

    run = td3.train(
        **settings,
        lr=trial.suggest_float("lr", 1e-4, 1e-2, log=True),
        tau=trial.suggest_float("tau", 1e-3, 1e-1, log=True),
        seed=trial.number,
        out=out / f"trial-{trial.number}",
        callback=report,
        quiet=True,
    )
    return run.metrics[-1]["eval_return"]


def main(trials: int = 20, out: Path = Path("runs/optuna"), **changes: Any) -> optuna.Study:
    settings = {"env": "Pendulum-v1", "steps": 10_000, "eval_every": 2000} | changes
    out.mkdir(parents=True, exist_ok=True)
    study = optuna.create_study(
        study_name="td3",
        storage=f"sqlite:///{out / 'study.db'}",
        load_if_exists=True,
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
    )
    # A trial that diverges counts as failed, and the search goes on.
    study.optimize(lambda trial: objective(trial, out, settings), trials, catch=td3.RunError)
    print(f"Trial {study.best_trial.number} scored {study.best_value:.1f}: {study.best_params}")
    return study


if __name__ == "__main__":
    main()
