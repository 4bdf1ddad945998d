"""The classic tasks against Gymnasium's own, from shared states."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp

from modularl_td3.envs.make import CLASSIC_TASKS, make_env
from tests.envs.toys import random_actions, started

# Our names for the entries of Gymnasium's state, and a box that reaches past every limit.
PENDULUM = {"angle": (-np.pi, np.pi), "speed": (-8, 8)}
CART_POLE = {"position": (-2.6, 2.6), "speed": (-3, 3), "angle": (-0.25, 0.25), "spin": (-3, 3)}
STATES = {
    "CartPole-v1": CART_POLE,
    "CartPoleNoVel-v1": CART_POLE,
    "MountainCarContinuous-v0": {"position": (-1.2, 0.6), "speed": (-0.07, 0.07)},
    "Pendulum-v1": PENDULUM,
    "PendulumNoVel-v1": PENDULUM,
}


def state_of(env, env_id):
    return torch.cat([env.state.get_buffer(name) for name in STATES[env_id]], -1).double().numpy()


def assert_same_step(ours, action, their_steps):
    outcome = ours.advance(action)
    observation, reward, terminated, *_ = zip(*their_steps, strict=True)
    np.testing.assert_allclose(outcome.observation["observation"], observation, rtol=0, atol=1e-4)
    np.testing.assert_allclose(outcome.reward[:, 0], reward, rtol=0, atol=1e-4)
    assert outcome.terminated[:, 0].tolist() == list(terminated)
    return outcome


@pytest.mark.parametrize("env_id", CLASSIC_TASKS)
def test_one_step_matches_all_over_the_state_space(env_id):
    ours, theirs = started(env_id, num_envs=1000), gym.make(env_id)
    for name, (low, high) in STATES[env_id].items():
        ours.state.get_buffer(name).uniform_(low, high)
    (action,) = random_actions(ours, 1)
    if action.is_floating_point():
        action = 1.5 * action  # a third are out of bounds
    steps = []
    for state, own_action in zip(state_of(ours, env_id), action.numpy(), strict=True):
        theirs.reset()
        theirs.unwrapped.state = state
        steps.append(theirs.step(own_action))
    outcome = assert_same_step(ours, action, steps)
    assert outcome.terminated.sum() > 20 or "Pendulum" in env_id


@pytest.mark.parametrize("env_id", ["CartPole-v1", "MountainCarContinuous-v0", "Pendulum-v1"])
def test_an_episode_matches_to_its_last_step(env_id):
    ours, theirs = started(env_id, num_envs=1), gym.make(env_id)
    theirs.reset(seed=0)
    ended = False
    while not ended:
        (theirs.unwrapped.state,) = state_of(ours, env_id)
        speed = ours.state.speed  # pushing along with the motion reaches the speed limits
        action = (speed[0] > 0).long() if env_id == "CartPole-v1" else speed.sign() + 0.1
        step = theirs.step(action[0].numpy())
        assert assert_same_step(ours, action, [step]).truncated.item() == step[3]
        ended = step[2] or step[3]
    assert step[2] == (env_id != "Pendulum-v1")


@pytest.mark.parametrize("env_id", ["CartPole-v1", "MountainCarContinuous-v0", "Pendulum-v1"])
def test_resets_have_gymnasiums_distribution(env_id):
    theirs = gym.make(env_id).unwrapped
    theirs.reset(seed=0)
    expected = []
    for _ in range(2000):
        theirs.reset()
        expected.append(theirs.state)
    drawn = state_of(started(env_id, num_envs=2000), env_id)
    assert ks_2samp(drawn, expected, method="asymp").statistic.max() < 0.06
    spread = np.ptp(expected, axis=0).min(initial=1, where=np.ptp(expected, axis=0) > 0)
    for end in (np.min, np.max):
        np.testing.assert_allclose(end(drawn, 0), end(expected, 0), atol=spread / 50)


@pytest.mark.parametrize("env_id", CLASSIC_TASKS)
def test_spaces_and_time_limit_match(env_id):
    ours, theirs = CLASSIC_TASKS[env_id], gym.make(env_id)
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert ours.max_episode_steps == theirs.spec.max_episode_steps


@pytest.mark.parametrize("backend", ["batched", "gymnasium"])
@pytest.mark.parametrize(("task", "visible"), [("Pendulum", [1, 1, 0]), ("CartPole", [1, 0, 1, 0])])
def test_novel_tasks_hide_the_velocities_and_change_nothing_else(task, visible, backend):
    def rollout(env_id):
        torch.manual_seed(0)
        env = make_env(env_id, num_envs=2, backend=backend, seed=0)
        return env.rollout(30, break_when_any_done=False)

    full, hidden = rollout(f"{task}-v1"), rollout(f"{task}NoVel-v1")
    for key in ("observation", ("next", "observation")):
        assert full[key].all()
        full[key] = full[key] * torch.tensor(visible)
    assert (full == hidden).all()
