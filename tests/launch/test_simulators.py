import pytest
import torch

from modularl_td3 import InputError, load_policy, resume, train
from modularl_td3.cli import main
from modularl_td3.storage.settings_file import read_settings
from tests.envs.simulators import IsaacLab

ISAAC, MJLAB = "tests.envs.simulators:IsaacLab()", "tests.envs.simulators:Mjlab(auto_reset=False)"
SMALL = {"steps": 60, "num_envs": 2, "warmup_steps": 50, "batch_size": 4, "hidden_sizes": (8,)}
SMALL |= {"compile": False, "buffer_size": 200, "frames_per_batch": 2, "action_limit": 0.5}


@pytest.fixture(autouse=True)
def no_simulation(monkeypatch):
    monkeypatch.setattr(IsaacLab, "instances", 0)


@pytest.mark.parametrize("history", [0, 2])
@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_run_without_final_observations_stores_true_rows_and_resumes(tmp_path, n_steps, history):
    given = SMALL | {"n_steps": n_steps, "history": history}
    train(ISAAC, out=tmp_path, drop_time_outs=True, **given)
    with pytest.warns(UserWarning, match="cannot be restored"):
        run = resume(tmp_path, steps=70)
    rows = run.replay_buffer[:]
    assert len(rows) == 70 - 2 * n_steps and run.learner.critic_updates == 20
    start, end, length = rows["policy"], rows["next", "policy"], rows.get("steps_to_next_obs", 1)
    assert end.equal(start + length) and end.max() == 3
    rewards = sum(0.99**k * (start + k + 1) * (k < length) for k in range(n_steps))
    torch.testing.assert_close(rows["next", "reward"], rewards)
    if history:
        assert rows["next", "history"][:, -1, :1].equal(end)


def test_a_simulator_of_one_instance_is_scored_after_its_run(tmp_path, capsys):
    run = train(ISAAC, out=tmp_path, env_kwargs={"compute_final_obs": True}, **SMALL)
    saved = read_settings(tmp_path / "settings.toml")
    assert (list(saved["actor_keys"]), saved["eval_every"]) == (["policy"], 0)
    assert "The actor observes only policy" in capsys.readouterr().err
    assert load_policy(tmp_path).in_keys == ["policy"]
    assert run.evaluate(2).tolist() == [1 + 2 + 3, 1 + 2 + 3 + 4]
    assert main(["eval", str(tmp_path), "--episodes", "2"]) == 0
    assert "Mean return 8" in capsys.readouterr().out


def test_one_that_allows_two_is_evaluated_on_request(tmp_path):
    train(MJLAB, out=tmp_path, eval_every=30, eval_episodes=2, **SMALL)
    assert (tmp_path / "best-policy.td3").exists()


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ({}, "no final observation.*--drop-time-outs"),
        ({"drop_time_outs": True, "eval_every": 10, "eval_envs": 1}, "allows one in a process"),
        ({"drop_time_outs": True, "action_limit": None}, "no bounds.*--action-limit"),
        ({"drop_time_outs": True, "workers": 2}, "Set workers to 0"),
    ],
)
def test_what_cannot_work_is_refused_before_the_folder_is_made(tmp_path, given, fault):
    with pytest.raises(InputError, match=fault):
        train(ISAAC, out=tmp_path / "run", **SMALL | given)
    assert not (tmp_path / "run").exists() and not IsaacLab.instances
