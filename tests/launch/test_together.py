"""Where a run's features meet."""

from datetime import date
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.spaces import Box, Discrete

from modularl_td3 import Architecture, InputError, load_policy, resume, train
from modularl_td3.launch.resolve import resolve
from modularl_td3.launch.threads import WORK_PER_THREAD, useful_threads
from modularl_td3.modules.entries import Entry
from modularl_td3.policies.policy_file import read_policy
from modularl_td3.storage.settings_file import read_settings
from tests.compatibility.stored_envs import Stripe
from tests.launch.logs import TINY_OFFLINE, write_log
from tests.recipes import own
from tests.recipes.runs import CASES, TINY_REPLAY, WINDOW, Walk, assert_same_run

SHAPELESS = {name: value for name, value in TINY_REPLAY.items() if name != "hidden_sizes"}
OBSERVATIONS = np.random.default_rng(0).normal(size=(6, 3))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(
        "Pendulum-v1", out=tmp_path_factory.mktemp("run"), steps=40, **TINY_REPLAY | WINDOW
    )


def assert_rounds_to(eager, compiled):
    np.testing.assert_allclose(eager, compiled, rtol=0, atol=1e-6)


def dated(start):
    return Walk(length=start.day)


def test_predict_keeps_its_history_from_one_access_to_the_next(run):
    kept = load_policy(run.path)
    for index, observation in enumerate(OBSERVATIONS):
        if index == 2:
            run.evaluate(1, env_kwargs={"max_episode_steps": 3})
        if index == 4:
            kept.reset(), run.policy.reset()
        assert_rounds_to(run.policy.predict(observation), kept.predict(observation))


def test_a_copy_of_the_policy_is_left_alone_by_later_ones(run):
    one, other = run.policy, load_policy(run.path)
    one.reset()
    for observation in OBSERVATIONS:
        assert_rounds_to(one.predict(observation), other.predict(observation))
        run.policy.predict(-observation)
    run.policy.reset()


@pytest.mark.parametrize(
    ("space", "fault"), [(Box(-2, 2, (2,)), r"actions of shape \[2\]"), (Discrete(2), "2 discrete")]
)
def test_an_evaluation_names_other_actions(space, fault, run):
    with pytest.raises(InputError, match=rf"shape \[1\], but this environment has {fault}"):
        run.evaluate(
            1, env=lambda: gym.wrappers.TransformAction(gym.make("Pendulum-v1"), id, space)
        )


def test_an_evaluation_refuses_bounds_that_the_policy_exceeds(run):
    def within(limit):
        return gym.wrappers.RescaleAction(gym.make("Pendulum-v1", 3), -limit, limit)

    run.evaluate(1, env=within, env_kwargs={"limit": 3})
    with pytest.raises(InputError, match=r"\[-2.0\] to \[2.0\], beyond .* \[-1.0\] to \[1.0\]"):
        run.evaluate(1, env=within, env_kwargs={"limit": 1})


@pytest.mark.filterwarnings("ignore:The environment's state cannot be restored")
def test_a_date_in_env_kwargs_is_saved_and_resumed(tmp_path):
    train(dated, env_kwargs={"start": date(2020, 1, 5)}, out=tmp_path, steps=40, **TINY_REPLAY)
    assert resume(tmp_path, steps=60).metrics[-1]["episode_return"] == 5


def unplug():
    raise ConnectionError("the robot is gone")


@pytest.mark.filterwarnings("ignore:The environment's state cannot be restored")
def test_an_env_that_raises_costs_no_step(tmp_path):
    with pytest.raises(ConnectionError):
        train(lambda: Walk(unplug, at=70), out=tmp_path, steps=100, **TINY_REPLAY)
    assert read_policy(tmp_path / "policy.td3")[0]["step"] == 69
    rows = resume(tmp_path, env=Walk).replay_buffer[:]
    assert rows["next", "observation"][:, 0].tolist() == [*range(1, 70), *range(1, 32)]
    assert rows["next", "truncated"][:, 0].nonzero().tolist() == [[68]]


def test_a_restorable_env_that_raises_leaves_its_policy_and_resumes_exactly(tmp_path, monkeypatch):
    settings = TINY_REPLAY | {"env": "Pendulum-v1", "backend": "gymnasium", "steps": 100}
    whole, step, calls = train(**settings, out=tmp_path / "whole"), PendulumEnv.step, count(1)
    monkeypatch.setattr(PendulumEnv, "step", lambda *a: unplug() if next(calls) == 70 else step(*a))
    with pytest.raises(ConnectionError):
        train(**settings, out=tmp_path / "run")
    assert read_policy(tmp_path / "run/policy.td3")[0]["step"] == 60
    assert_same_run(resume(tmp_path / "run").path, whole.path)


def test_td7s_inherited_actor_keeps_the_encoder_that_it_was_judged_with(tmp_path):
    """Its kept policy is older than the encoders in the checkpoint."""
    settings = CASES["td7"] | {"recipe": "td7", "steps": 100}
    earlier = train(**settings, lr=0.03, out=tmp_path / "first")
    later = train(**settings, lr=0, init_from=earlier.path, out=tmp_path / "second")
    assert later.learner.critic_updates > settings["target_every"]
    states = later.replay_buffer[:].select("observation")
    with torch.no_grad():
        actions = later.learner.loss.actor_network(states.copy())["action"]
    torch.testing.assert_close(actions, earlier.policy(states)["action"])


@pytest.mark.filterwarnings("error:.*no effect")
def test_what_was_adopted_is_not_held_against_a_users_networks(tmp_path):
    settings = SHAPELESS | {"env": "Pendulum-v1", "steps": 40}
    earlier = train(**settings, actor=own.actor, critic=own.critic, out=tmp_path / "first")
    later = train(**settings, recipe="td3-modern", init_from=earlier.path, out=tmp_path / "second")
    assert later.learner.critic_updates == 3


def test_the_held_out_error_is_that_of_the_policy_that_is_saved(tmp_path):
    log = np.load(write_log(tmp_path / "log.npz", episodes=1, length=20))
    settings = TINY_OFFLINE | {"steps": 60, "lr": 0.01, "average_updates": 50, "held_out": 0.5}
    settings["dataset_options"] = {"action_low": -2, "action_high": 2}
    run = train(None, dataset=tmp_path / "log.npz", out=tmp_path / "run", **settings)
    errors = (load_policy(run.path).predict(log["observations"][10:]) - log["actions"][10:]) / 2
    assert run.metrics[-1]["held_out_action_error"] == pytest.approx(np.mean(errors**2), rel=1e-5)


def test_convolutions_count_towards_the_threads():
    camera = Architecture(observations=(Entry("camera", (32, 32, 3), "uint8"),), frame_stack=3)
    recipe = resolve({"env": "Any-v0", "hidden_sizes": (8,), "batch_size": 1000})
    work = 15**2 * 81 * 32 + 7**2 * 288 * 32 + 7**2 * 32 * 50 + 8
    assert useful_threads(recipe, Architecture(observations=(Entry("observation", (3,)),))) == 1
    assert useful_threads(recipe, camera) == 1000 * work // WORK_PER_THREAD == 278


def test_a_run_on_images_takes_those_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", (taken := []).append)
    train(Stripe, out=tmp_path, steps=21, **TINY_REPLAY | {"batch_size": 256})
    assert taken[0] == read_settings(tmp_path / "settings.toml")["threads"] == 2
