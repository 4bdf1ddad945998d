import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import TransformedEnv
from torchrl.modules.utils import get_primers_from_module

from modularl_td3.envs.make import make_env
from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.policies.loading import KINDS, evaluation_policy
from tests.policies import actors

VECTOR = spaces.Box(-1, 1, (3,), np.float64)
CAMERA = spaces.Box(0, 255, (16, 16, 3), np.uint8)
NESTED = spaces.Dict(
    arm=spaces.Dict(angles=VECTOR, load=spaces.Box(0, 1, ())),
    mode=spaces.Discrete(3),
    pair=spaces.Tuple([spaces.MultiBinary(2), VECTOR]),
)


class Noise(gym.Env):
    """Observes samples of its space, in episodes of 3 steps."""

    action_space = spaces.Box(-2, 3, (2,))

    def __init__(self, space):
        self.observation_space = copy.deepcopy(space)
        self.seen = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), 0.0, False, self.steps == 3, {}

    def observe(self):
        self.observation_space.seed(len(self.seen))
        self.seen.append(self.observation_space.sample())
        return self.seen[-1]


def policy_for(env, actor=KINDS["actor"], **options):
    torch.manual_seed(0)
    architecture = Architecture.from_env(env, hidden_sizes=(8,), **options)
    return evaluation_policy(actor, architecture, actor(architecture).state_dict())


def pendulum_policy(actor=KINDS["actor"], **options):
    return policy_for(make_env("Pendulum-v1"), actor, **options)


@pytest.mark.parametrize(
    ("space", "actor", "options"),
    [
        (VECTOR, KINDS["actor"], {}),
        (VECTOR, KINDS["actor"], {"history": 3}),
        (VECTOR, actors.recurrent, {}),
        (NESTED, KINDS["actor"], {}),
        (NESTED, KINDS["actor"], {"actor_keys": ["mode"], "history": 2}),
        (spaces.Tuple([VECTOR, spaces.Discrete(2)]), KINDS["actor"], {}),
        (spaces.Discrete(4), KINDS["actor"], {}),
        (CAMERA, KINDS["actor"], {"frame_stack": 2}),
    ],
)
def test_predict_acts_on_gymnasiums_observations_as_a_rollout_does(space, actor, options):
    played = Noise(space)
    env = make_env(lambda: played)
    policy = policy_for(env, actor, **options)
    if actor is actors.recurrent:
        env = TransformedEnv(env, get_primers_from_module(policy))
    for _ in range(2):
        start = env.reset()
        first = len(played.seen) - 1
        rollout = env.rollout(3, copy.deepcopy(policy), auto_reset=False, tensordict=start)
        observations, expected = played.seen[first : first + 3], rollout["action"][0].numpy()
        policy.reset()
        actions = [policy.predict(observation) for observation in observations]
        np.testing.assert_allclose(actions, expected, atol=1e-5)
        assert (type(actions[0]), actions[0].dtype) == (np.ndarray, np.float32)
    if not isinstance(space, spaces.Discrete) and "actor_keys" not in options:
        # A batch of 3, which is also the size of the one-hot "mode".
        empty = gym.vector.utils.create_empty_array(space, 3)
        policy.reset()
        batch = policy.predict(gym.vector.utils.concatenate(space, observations, empty))
        assert batch.shape == (3, 2)
        np.testing.assert_allclose(batch[0], expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("actor", "options"), [(KINDS["actor"], {"history": 3}), (actors.recurrent, {})]
)
def test_reset_starts_the_flagged_episodes_of_a_batch_and_no_others(actor, options):
    policy = pendulum_policy(actor, **options)
    first, second = np.random.default_rng(0).normal(size=(2, 2, 3))
    fresh = policy.predict(second)
    policy.reset()
    policy.predict(first)
    continued = copy.deepcopy(policy).predict(second)
    assert (abs(continued - fresh) > 1e-4).all()
    policy.reset(np.array([False, True]))
    np.testing.assert_allclose(policy.predict(second), [continued[0], fresh[1]], atol=1e-6)
    with pytest.raises(InputError, match=r"batch of shape \[2\], but now gets one of \[\]"):
        policy.predict(second[0])
    with pytest.raises(InputError, match="one True or False for each of the 2 episodes"):
        policy.reset([0, 1])


def test_a_discrete_action_is_an_index_that_gymnasium_takes():
    policy, env = policy_for(make_env("CartPole-v1"), KINDS["q_network"]), gym.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    action = policy.predict(observation)
    assert type(action) is np.int64
    assert action == policy(TensorDict(observation=observation))["action"]
    env.step(action)
    assert policy.predict(np.zeros((5, 2, 4))).shape == (5, 2)


def test_a_policy_is_still_the_tensordict_module_that_it_was():
    plain, windowed = pendulum_policy(), pendulum_policy(history=2)
    assert isinstance(plain, TensorDictModule)
    assert "module.mlp.output.weight" in plain.state_dict()
    assert isinstance(windowed, TensorDictSequential)
    assert isinstance(windowed[0], HistoryWindow)
    assert windowed[1:].in_keys == ["history"]
    for policy in (plain, windowed):
        assert pickle.loads(pickle.dumps(policy)).predict([1, 0, 0]) == policy.predict([1, 0, 0])


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (np.zeros(4), r"has shape \[4\], but the policy takes \[3\]"),
        ([1, 0], r"has shape \[2\]"),
        (np.zeros((3, 5)), r"has shape \[3, 5\]"),
        ([0, np.nan, 0], "NaN or infinite"),
        ([0, 1e39, 0], "NaN or infinite"),
        ((np.zeros(3), {}), "without the info"),
        ({"state": np.zeros(3)}, "has no entry 'observation'"),
    ],
)
def test_a_wrong_observation_is_named(observation, message):
    with pytest.raises(InputError, match=message):
        pendulum_policy().predict(observation)


def test_a_frame_may_be_a_flipped_view_but_not_scaled():
    policy = policy_for(make_env(lambda: Noise(CAMERA)))
    frame = np.random.default_rng(0).integers(256, size=CAMERA.shape, dtype=np.uint8)[::-1]
    assert (policy.predict(frame) == policy.predict(frame.astype(float))).all()
    with pytest.raises(InputError, match="values that uint8 cannot hold"):
        policy.predict(frame / 255)
