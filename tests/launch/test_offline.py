"""Runs that learn from a data set, alone or beside an environment."""

import io

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Dict

from modularl_td3 import InputError, load_policy, load_transitions, resume, train
from modularl_td3.cli import main
from modularl_td3.datasets import batches
from modularl_td3.policies.export import export
from modularl_td3.policies.policy_file import read_policy
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from tests.launch.logs import TINY_OFFLINE, write_counting_log, write_log
from tests.recipes import own
from tests.recipes.runs import TINY_REPLAY, WINDOW, Walk, assert_same_run

TABLE = "Run;X;V;Force;Gain\n1;0;5;1;-1\n1;1;6;3;-2\n1;2;7;0;-3\n2;3;8;-1;-4\n2;4;9;0;-5\n"
COLUMNS = {"observation": ["x", "v"], "action": "force", "reward": "gain", "episode": "run"}


class Reaching(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Walk())
        self.observation_space = Dict(achieved_goal=Box(0, 9, (1,)), desired_goal=Box(0, 9, (1,)))

    def observation(self, count):
        return {"achieved_goal": count, "desired_goal": np.float32([9])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.float32(achieved_goal != desired_goal)[..., 0]


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "log.npz")


@pytest.fixture
def offline(tmp_path, log):
    def run(env=None, out="run", **settings):
        settings = TINY_OFFLINE | {"recipe": "td3-bc", "dataset": log} | settings
        return train(env, out=tmp_path / out, **settings)

    return run


@pytest.fixture
def mixed(tmp_path, log):
    def run(env="Pendulum-v1", out="run", **settings):
        settings = TINY_REPLAY | {"steps": 40, "dataset": log} | settings
        return train(env, out=tmp_path / out, **settings)

    return run


def spaces_of(run):
    return read_policy(run.path / "policy.td3")[0]["architecture"]


@pytest.mark.parametrize(
    "recipe", [name for name, kind in RECIPES.items() if issubclass(kind, OffPolicyRecipe)]
)
@pytest.mark.filterwarnings("error:(Nothing will|.*no effect)")
def test_any_recipe_with_replay_trains_without_an_env(recipe, offline, tmp_path):
    log = write_log(tmp_path / "own.npz", "CartPole-v1" if recipe == "dqn" else "Pendulum-v1", 4, 5)
    run = offline(recipe=recipe, dataset=log, steps=10, hidden_sizes=(8, 8))
    assert (run.step, run.learner.critic_updates, len(run.replay_buffer)) == (10, 10, 19)
    assert [row["updates"] for row in run.metrics] == [4, 8, 10]
    assert all(row["held_out_action_error"] >= 0 for row in run.metrics)
    with pytest.raises(InputError, match="no environment to evaluate on"):
        run.evaluate()


def test_the_spaces_come_from_the_data_unless_given(offline, log):
    actions = np.load(log)["actions"]
    found = spaces_of(offline())
    assert (found["action_low"], found["action_high"]) == ((actions.min(),), (actions.max(),))
    given = offline(out="given", dataset_options={"action_low": -3, "action_high": 2})
    assert (spaces_of(given)["action_low"], spaces_of(given)["action_high"]) == ((-3,), (2,))
    assert spaces_of(offline("Pendulum-v1", "env", eval_every=0))["action_low"] == (-2,)


def test_an_env_only_evaluates(offline, tmp_path):
    steps = []

    def env():
        return gym.wrappers.TransformReward(Walk(length=3), lambda reward: steps.append(1) or 2.0)

    log = write_counting_log(tmp_path / "counts.npz")
    run = offline(env, dataset=log, eval_every=4, eval_episodes=1)
    assert [row["eval_return"] for row in run.metrics] == [6, 6]
    assert (len(steps), len(run.replay_buffer)) == (6, 5)


def test_states_are_standardised_over_the_data_set_and_stay_so(offline, log):
    state = offline(held_out=0).learner.loss.state_dict()
    observations = torch.from_numpy(np.load(log)["observations"])
    for name, value in {
        "mean": observations.mean(0),
        "variance": observations.var(0, False),
    }.items():
        found = [tensor for key, tensor in state.items() if key.endswith(f"encoder.{name}")]
        assert len(found) == 4  # actor, critics and their targets
        for tensor in found:
            torch.testing.assert_close(tensor, value.expand_as(tensor))


def test_held_out_episodes_are_measured_and_never_learned_from(offline, tmp_path):
    log = write_counting_log(tmp_path / "counts.npz", lengths=(3,) * 4, terminal=range(4))
    run = offline(dataset=log, held_out=0.25, recipe="ddpg", gamma=0)
    arrays = {name: torch.from_numpy(array) for name, array in np.load(log).items()}
    is_held = ~torch.isin(arrays["observations"][:, 0], run.replay_buffer[:]["observation"])
    observation, action = arrays["observations"][is_held], arrays["actions"][is_held]
    assert (observation % 10).flatten().tolist() == [1, 2, 3]
    q = run.learner.loss.qvalue_network(observation, action)
    expected = {
        "held_out_action_error": (run.policy(observation) - action).square().mean().item(),
        "held_out_loss_qvalue": (q - observation).square().mean().item(),
    }
    assert {name: run.metrics[-1][name] for name in expected} == pytest.approx(expected)


def test_one_long_episode_has_its_end_held_out(offline, tmp_path):
    log = write_counting_log(tmp_path / "counts.npz", lengths=(40,))
    rows = offline(dataset=log, n_steps=3).replay_buffer[:]
    assert (len(rows), rows["next", "observation"].max()) == (38, 39)
    assert (rows["next", "truncated"][-1], rows["next", "terminated"].any()) == (True, False)


def test_measuring_does_not_change_what_is_learned(offline):
    settings = {"recipe": "td3", "normalize": True, "held_out": 0.25}
    often, once = offline(**settings), offline(out="once", log_every=8, **settings)
    torch.testing.assert_close(
        often.learner.state_dict(), once.learner.state_dict(), atol=0, rtol=0
    )


def test_values_that_run_away_are_reported(offline, recwarn):
    def inflate(run):
        run.learner.loss.qvalue_network_params["module", "mlp", "output", "bias"].data.fill_(1e4)

    offline(out="sound")
    assert not [warning for warning in recwarn if "run away" in str(warning.message)]
    with pytest.warns(UserWarning, match=r"At step 8, .* run away.* allow only -\d+.* to 0\."):
        offline(callback=inflate)


@pytest.mark.parametrize("most_rows", [2, 100])
def test_a_mixed_run_gets_the_logs_n_step_returns_and_histories(
    most_rows, mixed, tmp_path, monkeypatch
):
    monkeypatch.setattr(batches, "MOST_ROWS", most_rows)
    log = write_counting_log(tmp_path / "counts.npz")
    run = mixed(Walk, dataset=log, n_steps=2, gamma=0.5, history=2, num_envs=2, buffer_size=38)
    assert len(run.replay_buffer) == 5 + 38  # each env's last step waits for its successor
    rows = run.replay_buffer[:5]
    assert rows["next", "reward"].flatten().tolist() == [2, 3.5, 3, 17, 12]
    assert rows["steps_to_next_obs"].flatten().tolist() == [2, 2, 1, 2, 1]
    assert rows["next", "terminated"].flatten().tolist() == [False, True, True, False, False]
    assert rows["history"][..., 0].tolist() == [[0, 1], [1, 2], [2, 3], [0, 11], [11, 12]]
    assert rows["history"][:, 0, 1].tolist() == [0, 1, 1, 0, 1]
    assert rows["next", "history"][..., 0].tolist() == [[2, 3], [3, 4], [3, 4], [12, 13], [12, 13]]


def test_logged_images_are_stacked(offline, tmp_path):
    arrays = dict(np.load(write_counting_log(tmp_path / "counts.npz")))
    for name in "observations", "next_observations":
        arrays[name] = np.ones((5, 16, 16), np.uint8) * arrays[name][:, None].astype(np.uint8)
    np.savez(tmp_path / "images.npz", **arrays)
    settings = {"frame_stack": 2, "encoder_channels": 2, "image_shift": 0}
    rows = offline(dataset=tmp_path / "images.npz", **settings).replay_buffer[:]
    assert rows["observation_frames"][..., 0, 0].tolist() == [
        [0, 1],
        [1, 2],
        [2, 3],
        [0, 11],
        [11, 12],
    ]


def test_logged_goals_are_relabelled(offline, tmp_path):
    (tmp_path / "log.csv").write_text("x,goal,u,r,end\n1,9,0,-1,0\n2,9,0,-1,1\n")
    observation = {"achieved_goal": "x", "desired_goal": "goal"}
    columns = {"observation": observation, "action": "u", "reward": "r", "truncated": "end"}
    run = offline(
        Reaching, dataset=tmp_path / "log.csv", dataset_columns=columns, hindsight=1, eval_every=0
    )
    rows = run.replay_buffer[:]
    pairs = torch.cat([rows["desired_goal"], rows["next", "reward"]], -1).tolist()
    assert sorted(pairs) == [[2, 0], [9, -1]]


def test_prefill_works_beside_a_dataset(mixed):
    given = mixed(out="first", dataset=None).replay_buffer[:7]
    assert len(mixed(prefill=given).replay_buffer) == 40 + 7 + 40


@pytest.mark.parametrize("how", ["python", "flags", "toml"])
def test_a_tables_columns_are_named_and_its_actions_clipped(how, offline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(TABLE)
    (tmp_path / "run.toml").write_text(
        'dataset = "log.csv"\n'
        "dataset_options = {action_low = -2, action_high = 2, clip_actions = true}\n"
        '[dataset_columns]\nobservation = ["x", "v"]\naction = "force"\nreward = "gain"\n'
        'episode = "run"\n'
    )
    flags = {
        "toml": "--config run.toml",
        "flags": "--dataset log.csv --dataset-columns observation=x,v action=force reward=gain "
        "episode=run --dataset-options action_low=-2 action_high=2 clip_actions=true",
    }
    if how == "python":
        options = {"action_low": -2, "action_high": 2, "clip_actions": True}
        offline(dataset="log.csv", dataset_columns=COLUMNS, dataset_options=options)
    else:
        tiny = "--recipe td3-bc --out run --steps 2 --hidden-sizes 4 --no-compile"
        assert main(["train", *tiny.split(), *flags[how].split()]) == 0
    monkeypatch.chdir(tmp_path / "run")
    rows = resume(".", steps=10).replay_buffer[:]
    assert rows["observation"].tolist() == [[0, 5], [1, 6], [3, 8]]
    assert rows["action"].flatten().tolist() == [1, 2, -1]


def test_a_run_prints_the_order_of_its_columns(offline, tmp_path, capsys):
    (tmp_path / "log.csv").write_text(TABLE)
    offline(dataset=tmp_path / "log.csv", dataset_columns=COLUMNS | {"observation": "v,x"})
    printed = capsys.readouterr().err
    assert "The observation is, in this order: V, X." in printed
    assert "The action is" not in printed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset_columns": None}, "no header row .* or --dataset-columns ROLE=NAME"),
        ({"dataset_columns": {"observation": "x", "action": "force"}}, "as dataset_columns"),
        ({"dataset_columns": COLUMNS | {"episode": []}}, "--dataset-options time_limit=VALUE"),
        ({"dataset_options": {"action_low": -2, "action_high": 2}}, "clip_actions in dataset_opt"),
        ({"columns": COLUMNS}, "not a setting. Give the data set's columns as dataset_columns"),
        ({"time_limit": 3}, "not a setting. Give it in dataset_options"),
    ],
)
def test_a_logs_fault_names_the_setting_that_fixes_it(settings, message, offline, tmp_path):
    (tmp_path / "log.csv").write_text(TABLE)
    with pytest.raises(InputError, match=message):
        offline(dataset=tmp_path / "log.csv", **{"dataset_columns": COLUMNS} | settings)


def test_a_run_without_an_env_shows_its_errors_in_place_of_a_return(offline, tmp_path, capsys):
    run = offline()
    assert "held-out loss" in capsys.readouterr().err
    assert main(["report", str(run.path), "--out", str(tmp_path / "run.png")]) == 0
    assert "no return to score. The picture shows its other metrics." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("offline", {"n_steps": 2, "replay": "lap", "held_out": 0.25} | WINDOW),
        ("offline", {"actor": own.actor, "normalize": False}),
        ("mixed", {"n_steps": 3, "num_envs": 2}),
    ],
)
@pytest.mark.filterwarnings("error:The data set", "ignore:hidden_sizes")
def test_a_run_resumes_bit_for_bit(kind, settings, request):
    run = request.getfixturevalue(kind)
    half = run(steps=22, **settings)
    assert_same_run(resume(half.path, steps=44).path, run(out="whole", steps=44, **settings).path)


@pytest.mark.parametrize("kind", ["offline", "mixed"])
@pytest.mark.parametrize("fate", ["has changed", "is gone", "can no longer be read"])
def test_a_data_set_that_is_not_as_it_was_is_named_and_not_needed(kind, fate, log, request):
    run = request.getfixturevalue(kind)
    whole, half = run(out="whole", steps=44), run(steps=24)
    log.unlink()
    if fate == "has changed":
        write_log(log, rewards=np.zeros(40))
    elif fate != "is gone":
        log.write_text("notes")
    with pytest.warns(UserWarning, match=f"log.npz {fate}"):
        assert_same_run(resume(half.path, steps=44).path, whole.path)


@pytest.mark.compiles
@pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")
def test_an_offline_run_compiles_and_exports(offline, tmp_path):
    eager, compiled = offline(out="eager"), offline(compile=True)
    states = [run.learner.state_dict() for run in (eager, compiled)]
    torch.testing.assert_close(*states, atol=1e-5, rtol=1e-3)
    export(compiled.path, tmp_path / "policy.pt2")
    observation = torch.randn(3, 3)
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    torch.testing.assert_close(exported(observation), load_policy(compiled.path)(observation))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": None}, "no dataset is given"),
        ({"dataset": "nowhere.npz"}, "nowhere.npz does not exist"),
        ({"offline": False}, "No environment is given"),
        ({"recipe": "ppo-transformer"}, "dataset does not apply"),
        ({"recipe": "dqn"}, "data set's are continuous"),
        ({"warmup_steps": 5}, "warmup_steps has no effect unless offline is false"),
        ({"workers": 2}, "workers has no effect"),
        ({"eval_every": 4}, "eval_every has no effect unless env is given"),
        (
            {"env": "Pendulum-v1", "eval_every": 0, "stop_at_return": 1},
            "unless eval_every is above",
        ),
        ({"dataset_options": {"clip": True}}, "Did you mean 'clip_actions'"),
        ({"env": "Pendulum-v1", "dataset_options": {"action_low": -1}}, "the environment gives"),
        ({"env": "Pendulum-v1", "offline": False, "held_out": 0.1}, "unless offline is true"),
        ({"env": Walk, "dataset_options": {"clip_actions": True}}, r"shape \[3\], but .* \[1\]"),
        ({"env": Walk}, "clip_actions"),
        ({"env": Reaching, "dataset_options": {"clip_actions": True}}, "observes 'achieved_goal'"),
    ],
)
def test_what_cannot_train_is_refused_before_a_folder_is_made(settings, message, offline, tmp_path):
    with pytest.raises(InputError, match=message):
        offline(**settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("error:The data set")
@pytest.mark.parametrize("form", ["TensorDict", "DataFrame", "file"])
def test_a_data_set_in_memory_gives_the_run_of_its_file(form, offline, tmp_path):
    (file := tmp_path / "log.csv").write_text(TABLE)
    rows = load_transitions(file, columns=COLUMNS)
    torch.save(rows.to_dict(), tmp_path / "log.pt")
    given = {
        "TensorDict": {"dataset": rows},
        "DataFrame": {"dataset": pd.read_csv(file, sep=";"), "dataset_columns": COLUMNS},
        "file": {"dataset": tmp_path / "log.pt"},
    }[form]
    whole = offline(dataset=file, dataset_columns=COLUMNS, steps=16, out="whole")
    resumed = resume(offline(**given).path, steps=16)
    torch.testing.assert_close(
        resumed.learner.state_dict(), whole.learner.state_dict(), atol=0, rtol=0
    )
    assert (rows == load_transitions(file, columns=COLUMNS)).all()


@pytest.mark.parametrize("setting", ["dataset", "prefill"])
@pytest.mark.parametrize(("order", "sums"), [([0, 1, 2], [2, 3.5, 3]), ([2, 1, 0], [3, 2, 1])])
def test_rows_get_n_step_returns_only_where_they_follow_on(setting, order, sums, mixed, tmp_path):
    rows = load_transitions(write_counting_log(tmp_path / "counts.npz"))[order]
    run = mixed(Walk, **{"dataset": None, setting: rows}, n_steps=2, gamma=0.5)
    assert run.replay_buffer[:3]["next", "reward"].flatten().tolist() == sums


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda td: td.exclude(("next", "observation")), "both at its root and under 'next'"),
        (lambda td: td.set("action", torch.zeros(5, 2)), r"'action' has shape \[2\].* is \[1\]"),
        (lambda td: td.set(("next", "reward"), torch.ones(5, 1) / 0), "row 0.* is infinite"),
        (lambda td: td.set("action", torch.full((5, 1), 3.0)), "outside the action's bounds"),
        (lambda td: td.set("steps_to_next_obs", torch.full((5, 1), 2)), "one-step"),
        (lambda td: td[[1, 0]], "not in order, and have no 'history'"),
    ],
)
def test_prefill_names_the_mismatch(spoil, message, mixed, tmp_path):
    rows = spoil(load_transitions(write_counting_log(tmp_path / "counts.npz")))
    with pytest.raises(InputError, match=message):
        mixed(Walk, dataset=None, prefill=rows, history=2)


@pytest.mark.parametrize(
    ("columns", "actions", "known"),
    [({}, [3, 3, -1], [1, 0, 0]), ({"next_action": "then"}, [3, 0, 0], [1, 1, 1])],
)
def test_rebrac_gets_the_logged_next_actions(columns, actions, known, offline, tmp_path):
    table = pd.read_csv(io.StringIO(TABLE), sep=";")
    table["then"] = table.groupby("Run")["Force"].shift(-1)
    run = offline(recipe="rebrac", dataset=table, dataset_columns=COLUMNS | columns)
    after = run.replay_buffer[:]["next"]
    assert after["action"].flatten().tolist() == actions
    assert after["has_action"].flatten().tolist() == known


@pytest.mark.parametrize("bounds", [(-2, 2), ([-2.0], [2.0]), (np.float32([-2]), 2)])
def test_the_environments_own_bounds_may_be_given_again(bounds, mixed):
    options = dict(zip(("action_low", "action_high"), bounds, strict=True))
    assert len(mixed(dataset_options=options).replay_buffer) == 80
