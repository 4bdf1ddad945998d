import sys
from functools import partial

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.envs import GymWrapper

from modularl_td3.envs.make import make_env
from modularl_td3.errors import InputError, RunError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.policies.loading import KINDS, evaluation_policy
from modularl_td3.training import evaluation


def evaluate(policy, env, **options):
    return evaluation.score(policy, env, **{"device": "cpu", "seed": 0} | options).returns


ECHO = TensorDictModule(torch.tanh, ["observation"], ["action"])


class Countdown(gym.Env):
    """Seed s gives episodes of s + 1 steps. Its picture gets brighter with each."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, reward=1.0, observation=0.0, closed=None):
        self.reward, self.observation, self.closed = reward, np.float32([observation]), closed
        self.length = 1

    def reset(self, *, seed=None, options=None):
        self.length, self.steps = self.length if seed is None else seed + 1, 0
        return self.observation, {}

    def step(self, action):
        self.steps += 1
        return self.observation, self.reward, self.steps == self.length, False, {}

    def render(self):
        return np.full((15, 21, 3), 60 * self.steps, np.uint8)

    def close(self):
        if self.closed is not None:
            self.closed.append(self)


def vector(size):
    return lambda: gym.vector.SyncVectorEnv([Countdown] * size)


@pytest.mark.parametrize(
    ("source", "expected"),
    [(Countdown, [1, 2, 3, 4, 5]), (vector(3), [1, 2, 3, 1, 2]), (vector(9), [1, 2, 3, 4, 5])],
)
def test_short_episodes_count_no_more_often_than_long_ones(source, expected):
    assert evaluate(ECHO, source, episodes=5).tolist() == expected


def test_many_episodes_take_equal_rounds():
    assert evaluate(ECHO, Countdown, episodes=65).tolist() == [*range(1, 34), *range(1, 33)]


def test_agrees_with_a_gymnasium_loop_and_leaves_the_policy_be():
    architecture = Architecture.from_env(make_env("CartPole-v1"), hidden_sizes=(16,), history=3)
    weights = KINDS["q_network"](architecture).state_dict()
    policy = evaluation_policy(KINDS["q_network"], architecture, weights)
    expected = []
    for seed in (7, 8, 9):
        env = gym.make("CartPole-v1")
        (observation, _), steps, ended = env.reset(seed=seed), 0, False
        while not ended:
            action = policy(TensorDict(observation=observation, is_init=steps == 0))["action"]
            observation, _, ended, _, _ = env.step(action.item())
            steps += 1
        expected.append(steps)
    before = {name: value.clone() for name, value in policy.state_dict().items()}
    assert evaluate(policy, "CartPole-v1", episodes=3, seed=7).tolist() == expected
    torch.testing.assert_close(dict(policy.state_dict()), before)


def test_a_torchrl_env_leaves_the_random_state_alone():
    class Short(Countdown):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=2)

    before = torch.get_rng_state()
    assert evaluate(ECHO, lambda: GymWrapper(Short()), episodes=2, seed=5).tolist() == [3, 3]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("policy", "fault", "message"),
    [
        (ECHO, {"reward": np.nan}, "reward is NaN"),
        (ECHO, {"observation": np.inf}, "'observation' is infinite"),
        (TensorDictModule(lambda x: x / x, ["observation"], ["action"]), {}, "action is NaN"),
    ],
)
def test_a_number_that_is_not_finite_is_named_and_the_env_closed(policy, fault, message):
    closed = []
    with pytest.raises(RunError, match=message):
        evaluate(policy, lambda: Countdown(closed=closed, **fault), episodes=2)
    assert len(closed) == 2


def test_an_endless_episode_is_an_error(monkeypatch):
    monkeypatch.setattr(evaluation, "LONGEST_EPISODE", 20)
    assert evaluate(ECHO, Countdown, episodes=1, seed=19).tolist() == [20]
    with pytest.raises(RunError, match="TimeLimit"):
        evaluate(ECHO, Countdown, episodes=1, seed=20)


def test_no_episodes_is_an_error():
    with pytest.raises(InputError, match="episodes is 0"):
        evaluate(ECHO, Countdown, episodes=0)


@pytest.mark.parametrize("name", ["episode.mp4", "episode.gif"])
def test_a_video_shows_the_first_episode_from_start_to_end(tmp_path, name):
    returns = evaluate(ECHO, Countdown, episodes=3, seed=2, video=tmp_path / name)
    assert returns.tolist() == [3, 4, 5]
    details, *frames = imageio_ffmpeg.read_frames(tmp_path / name)
    assert details["fps"] == 10
    brightness = [np.frombuffer(frame, np.uint8).mean() for frame in frames]
    assert brightness == pytest.approx([0, 60, 120, 180], abs=8)


def test_pygame_draws_quietly_without_a_display(tmp_path, capfd):
    push = TensorDictModule(lambda x: torch.zeros(len(x)).long(), ["observation"], ["action"])
    evaluate(push, "CartPole-v1", episodes=1, video=tmp_path / "pole.mp4")
    assert capfd.readouterr() == ("", "")
    details, *_ = imageio_ffmpeg.read_frames(tmp_path / "pole.mp4")
    assert details["size"] == (600, 400)


def test_a_video_that_cannot_be_made_says_why_and_leaves_no_file(tmp_path, monkeypatch):
    record = partial(evaluate, ECHO, Countdown, episodes=1)
    with pytest.raises(InputError, match=r"\.mp4 or \.gif"):
        record(video=tmp_path / "episode.txt")
    with pytest.raises(RunError, match="cannot be written"):
        record(video=tmp_path / "absent" / "episode.mp4")
    monkeypatch.setattr(Countdown, "render", lambda self: 1 / 0)
    with pytest.raises(InputError, match=r"renderer failed \(ZeroDivisionError"):
        record(video=tmp_path / "episode.mp4")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(InputError, match="'video' extra"):
        record(video=tmp_path / "episode.mp4")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("num_envs", [1, 2])
def test_a_limit_on_open_envs_changes_no_episode(num_envs):
    built, closed, most = [], [], 0

    def robot():
        nonlocal most
        built.append(Countdown(closed=closed))
        most = max(most, len(built) - len(closed))
        return built[-1]

    assert evaluate(ECHO, robot, episodes=5, num_envs=num_envs).tolist() == [1, 2, 3, 4, 5]
    assert (most, len(closed)) == (num_envs, len(built))
