import pytest

from modularl_td3.storage.metrics_file import MetricsFile
from modularl_td3.storage.settings_file import write_settings


@pytest.fixture
def add_run(tmp_path, monkeypatch):
    """Writes a run with a row every 100 steps, and every `pace` seconds."""
    monkeypatch.chdir(tmp_path)

    def add(values, column="eval_return", folder="runs", pace=1.0, **settings):
        path = tmp_path / folder / str(len(list(tmp_path.glob(f"{folder}/*"))))
        path.mkdir(parents=True)
        defaults = {"env": "Task-v0", "recipe": "td3", "seed": 0, "steps": 200, "lr": 0.1}
        write_settings(path / "settings.toml", defaults | settings)
        columns = ["step", "episode_return", "eval_return", "loss_actor", "entropy"]
        metrics = MetricsFile(path / "metrics.csv", columns)
        for index, value in enumerate(values, start=1):
            row = {"step": 100 * index, "seconds": pace * index, "loss_actor": 1.0}
            metrics.append(row | {column: value})
        return path

    return add
