"""Each MuJoCo Warp task against Gymnasium's own, from shared states."""

import gymnasium
import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp

from modularl_td3.envs.mujoco import TASKS, make_task

mujoco = pytest.importorskip("mujoco")
pytest.importorskip("mujoco_warp")
pytestmark = pytest.mark.warp

WORLDS = 4
# The largest |ours - theirs| / (1 + |theirs|) that any observation entry or reward may have.
TOLERANCE = dict.fromkeys(TASKS, 1e-3) | {"Humanoid-v5": 1e-2, "InvertedPendulum-v5": 1e-5}


@pytest.fixture(autouse=True)
def no_mujoco_log():
    """Gymnasium's HalfCheetah would write a deprecation notice to ./MUJOCO_LOG.TXT."""
    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    yield
    mujoco.set_mju_user_warning(previous)


def stack(rows):
    return torch.tensor(np.array(rows), dtype=torch.float32)


def errors(ours, theirs):
    theirs = np.array(theirs, dtype=float).reshape(ours.shape)
    return (np.abs(ours.numpy() - theirs) / (1 + np.abs(theirs))).max(-1)


class Twins:
    """Our worlds beside as many of Gymnasium's envs, which lend them their states."""

    def __init__(self, env_id, worlds=WORLDS):
        self.ours = make_task(env_id, num_envs=worlds)
        self.theirs = [gymnasium.make(env_id).unwrapped for _ in range(worlds)]
        for seed, env in enumerate(self.theirs):
            env.reset(seed=seed)

    def state(self):
        qpos, qvel = zip(*[(env.data.qpos, env.data.qvel) for env in self.theirs], strict=True)
        return stack(qpos), stack(qvel)

    def start(self, mask):
        """Start our masked worlds where theirs are; return the errors of all observations."""
        rows = torch.tensor(mask)[:, None]
        self.ours.initial_state = lambda _: dict(zip(("qpos", "qvel"), self.state(), strict=True))
        self.ours.begin_restart(rows)
        self.ours.run_restart()
        self.ours.end_restart(rows)
        observation = self.ours.restart(torch.zeros(len(mask), 1, dtype=torch.bool))
        return errors(observation["observation"], [env._get_obs() for env in self.theirs])

    def follow(self):
        qpos, qvel = self.state()
        self.ours.data.qpos.copy_(qpos)
        self.ours.data.qvel.copy_(qvel)

    def step(self, actions):
        """Return the errors of the observations and rewards, and the agreed terminations."""
        outcome = self.ours.advance(stack(actions))
        steps = [env.step(action) for env, action in zip(self.theirs, actions, strict=True)]
        observations, rewards, terminated, *_ = zip(*steps, strict=True)
        assert outcome.terminated[:, 0].tolist() == list(terminated)
        found = [errors(outcome.observation["observation"], observations)]
        return np.maximum(*found, errors(outcome.reward, rewards)), np.array(terminated)

    def random_actions(self, rng):
        """Some are out of bounds: the simulator clips them, and the control cost does not."""
        high = self.theirs[0].action_space.high
        return (rng.uniform(-1.2, 1.2, (len(self.theirs), len(high))) * high).astype(np.float32)


def compare_steps(env_id, steps):
    """Play random episodes; return each step's error, and counts of contacts and terminations."""
    twins, rng = Twins(env_id), np.random.default_rng(0)
    assert twins.start([True] * WORLDS).max() < 1e-5
    found, contacts, terminations = [], 0, 0
    for _ in range(steps):
        twins.follow()
        error, ended = twins.step(twins.random_actions(rng))
        found.extend(error)
        contacts += sum(env.data.ncon > 0 for env in twins.theirs)
        terminations += ended.sum()
        if ended.any():
            for row in ended.nonzero()[0]:
                twins.theirs[row].reset()
            error = twins.start(ended)
            assert error[ended].max() < 1e-5
            assert error.max() < TOLERANCE[env_id]  # the others keep their last observation
    return np.array(found), contacts, terminations


@pytest.mark.parametrize("env_id", TASKS)
def test_every_step_matches(env_id):
    found, contacts, terminations = compare_steps(env_id, steps=150)
    assert found.max() < TOLERANCE[env_id]
    assert np.median(found) < 2e-5
    assert contacts > 50 or env_id == "InvertedPendulum-v5"
    assert terminations > 2 or env_id == "HalfCheetah-v5"


@pytest.mark.parametrize("env_id", TASKS)
def test_a_few_steps_match_without_correction(env_id):
    twins, rng = Twins(env_id), np.random.default_rng(1)
    twins.start([True] * WORLDS)
    for _ in range(8):
        error, _ = twins.step(0.1 * twins.random_actions(rng))
        assert error.max() < TOLERANCE[env_id]


@pytest.mark.parametrize(
    ("env_id", "qpos", "qvel", "terminates"),
    [
        pytest.param("HalfCheetah-v5", {1: -0.55, 2: 3.14}, {}, False, id="cheetah on its back"),
        pytest.param("HalfCheetah-v5", {0: 5000, 1: -0.1}, {0: 9}, False, id="cheetah far away"),
        pytest.param("Hopper-v5", {1: 2}, {0: 95}, False, id="hopper fast"),
        pytest.param("Hopper-v5", {1: 2}, {0: 105}, True, id="hopper too fast"),
        pytest.param("Hopper-v5", {1: 0.68, 3: -1.5, 4: -0.2}, {}, True, id="hopper low"),
        pytest.param("Hopper-v5", {1: 0.72, 3: -1.5, 4: -0.2}, {}, False, id="hopper crouched"),
        pytest.param("Hopper-v5", {1: 2, 2: 0.22}, {}, True, id="hopper tilted"),
        pytest.param("Walker2d-v5", {1: 1.98}, {0: 105}, False, id="walker fast"),
        pytest.param("Walker2d-v5", {1: 2.02}, {}, True, id="walker high"),
        pytest.param("Walker2d-v5", {1: 0.78, 3: -1.5, 6: -1.5}, {}, True, id="walker low"),
        pytest.param("Walker2d-v5", {1: 1.5, 2: 1.02}, {}, True, id="walker tilted"),
        pytest.param("Ant-v5", {2: 1.05}, {}, True, id="ant high"),
        pytest.param("Ant-v5", {2: 0.25, 3: 0, 4: 1}, {}, False, id="ant on its back"),
        pytest.param("Ant-v5", {2: 0.05, 3: 0, 4: 1}, {2: -5}, True, id="ant low"),
        pytest.param("Ant-v5", {0: 3000, 1: -3000, 2: 0.5}, {}, False, id="ant far away"),
        pytest.param("Humanoid-v5", {2: 2.02}, {}, True, id="humanoid high"),
        pytest.param("Humanoid-v5", {2: 1.3}, {2: -8}, False, id="humanoid lands hard"),
        pytest.param("InvertedPendulum-v5", {0: 0.99}, {0: 1}, False, id="cart at its limit"),
    ],
)
def test_states_that_random_play_misses(env_id, qpos, qvel, terminates):
    twins = Twins(env_id, worlds=1)
    (env,) = twins.theirs
    position, velocity = env.data.qpos.copy(), env.data.qvel.copy()
    position[list(qpos)], velocity[list(qvel)] = list(qpos.values()), list(qvel.values())
    env.set_state(position, velocity)
    twins.start([True])
    error, ended = twins.step(np.zeros((1, *env.action_space.shape), np.float32))
    assert error.max() < TOLERANCE[env_id]
    assert ended.tolist() == [terminates]


@pytest.mark.parametrize("env_id", TASKS)
def test_resets_have_gymnasiums_distribution(env_id):
    ours, theirs = make_task(env_id, num_envs=1000), gymnasium.make(env_id).unwrapped
    ours.set_seed(0)
    ours.reset()
    theirs.reset(seed=0)
    states = []
    for _ in range(1000):
        theirs.reset()
        states.append(theirs.state_vector())
    expected, drawn = np.array(states), torch.cat([ours.data.qpos, ours.data.qvel], -1).numpy()

    assert ks_2samp(drawn, expected).statistic.max() < 0.1
    np.testing.assert_allclose(drawn.std(0), expected.std(0), rtol=0.12)
    correlations = np.corrcoef(drawn.T) - np.eye(drawn.shape[1])
    assert np.abs(correlations).max() < 0.15


@pytest.mark.parametrize("env_id", TASKS)
def test_spaces_and_time_limit_match(env_id):
    ours, theirs = make_task(env_id, num_envs=2), gymnasium.make(env_id)
    assert ours.observation_spec["observation"].shape == (2, *theirs.observation_space.shape)
    np.testing.assert_array_equal(ours.action_spec.space.low[1], theirs.action_space.low)
    np.testing.assert_array_equal(ours.action_spec.space.high[1], theirs.action_space.high)
    assert ours.max_episode_steps == theirs.spec.max_episode_steps
