from functools import partial

import pytest

from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.storage.settings_file import read_settings
from tests.launch.sweep.small import SMALL
from tests.launch.sweep.test_sweep import saved_step

optuna = pytest.importorskip("optuna")


def test_trials_are_tuned_and_those_below_the_median_are_pruned(tmp_path, monkeypatch):
    from examples import optuna_search

    sampler = optuna.samplers.TPESampler(seed=0)
    monkeypatch.setattr(optuna, "create_study", partial(optuna.create_study, sampler=sampler))
    short = {"eval_every": 20, "eval_episodes": 1, "env_kwargs": {"max_episode_steps": 5}}
    study = optuna_search.main(8, tmp_path, **SMALL | short)

    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    for trial in study.trials:
        path = tmp_path / f"trial-{trial.number}"
        assert trial.params.items() <= read_settings(path / "settings.toml").items()
        assert trial.value == read_metrics(path / "metrics.csv")["eval_return"][-1]
        assert saved_step(path) == trial.last_step
    assert min(trial.last_step for trial in study.trials) < SMALL["steps"]
