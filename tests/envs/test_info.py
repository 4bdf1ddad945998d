"""The numbers in a step's info, and success at an episode's end, from each kind of env."""

import copy
import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from tensordict.nn import TensorDictModule

from modularl_td3 import DeviceCollector, make_env, resume, train
from modularl_td3.collectors.processes import WorkerCollector
from modularl_td3.envs.gym.methods import env_method
from modularl_td3.envs.info import MOST_NAMES, InfoMeans, columns_of, scalars_of
from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.training.evaluation import score
from tests.envs.simulators import Counters
from tests.envs.toys import Slider

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

IDLE = TensorDictModule(torch.zeros_like, ["observation"], ["action"])


class Reporter(gym.Env):
    """Episodes of 3 steps. One with an odd seed ends in success, and the others begin with it."""

    observation_space = action_space = gym.spaces.Box(-9, 9, (1,))

    def __init__(self, key="is_success"):
        self.key, self.info, self.wins = key, {}, False

    def reset(self, *, seed=None, options=None):
        self.count, self.wins = 0, self.wins if seed is None else seed % 2 == 1
        return np.zeros(1, np.float32), {"count": 100, "at_reset": 1, self.key: not self.wins}

    def step(self, action):
        self.count += 1
        ended = self.count == 3
        self.info.clear()
        self.info |= {"count": self.count, "arm": {"angle": np.float32(0.5)}, "mode": "up"}
        self.info["space"] = self.action_space  # it has a shape, but is no array
        self.info |= {"goal": np.ones(3), self.key: np.bool_(ended == self.wins)}
        self.info |= {"bonus": 7.0} if ended else {}
        return np.float32([self.count]), 1.0, False, ended, self.info

    def compute_reward(self, achieved, desired, info):
        return achieved - desired


def vector_sources(make):
    for mode in AutoresetMode:
        sync = partial(SyncVectorEnv, [make] * 2, autoreset_mode=mode)
        yield f"wrapped {mode.value}", lambda sync=sync: gym.vector.VectorWrapper(sync())
        yield f"listed {mode.value}", lambda sync=sync: vector.DictInfoToList(sync())
        options = {"context": "fork", "autoreset_mode": mode}
        yield f"async {mode.value}", partial(AsyncVectorEnv, [make] * 2, **options)


SOURCES = {"single": Reporter, **dict(vector_sources(Reporter))}
# Of four steps, with the counts 1, 2, 3, 1, in an env that wins and one that does not.
MEANS = {"info/count": 7 / 4, "info/arm/angle": 0.5, "info/is_success": 4 / 8, "info/bonus": 7}


def collector_of(source):
    env = make_env(source, num_envs=2, seed=0)
    return DeviceCollector(env, IDLE, frames_per_batch=2, compile=False)


@pytest.mark.parametrize("kind", SOURCES)
def test_a_mean_is_over_the_steps_that_report_it_and_no_reset(kind):
    collector = collector_of(SOURCES[kind])
    collector.collect(8)
    assert collector.take_info() == MEANS
    collector.collect(2)
    assert collector.take_info() == {"info/count": 2, "info/arm/angle": 0.5, "info/is_success": 0.5}
    assert collector.take_info() == {}
    assert env_method(collector.env, "compute_reward")(5, 3, {}) == 2
    assert env_method(collector.env, "compute_terminated") is None
    collector.shutdown()


@pytest.mark.parametrize("kind", SOURCES)
def test_success_is_read_at_an_episodes_end(kind):
    result = score(IDLE, SOURCES[kind], episodes=3, device="cpu", seed=1)
    assert result.metrics() == {"eval_return": 3, "eval_success_rate": 2 / 3}


def test_success_has_a_second_name_and_no_rate_without_either():
    rate = partial(score, IDLE, episodes=4, device="cpu", seed=0)
    assert rate(partial(Reporter, "success")).success_rate == 0.5
    assert rate(partial(Reporter, "solved")).metrics() == {"eval_return": 3}
    assert rate(Slider).success_rate is None


def test_the_sums_go_on_bit_for_bit_from_a_saved_state():
    pytest.importorskip("mujoco")
    policy = TensorDictModule(lambda x: x[:, :3].tanh(), ["observation"], ["action"])
    whole, first, second = (
        DeviceCollector(make_env("Hopper-v5", seed=0), policy, frames_per_batch=1, compile=False)
        for _ in range(3)
    )
    whole.collect(30)
    first.collect(7)
    second.load_state_dict(first.state_dict())
    second.collect(23)
    means = whole.take_info()
    assert "info/x_velocity" in means
    assert second.take_info() == means


@pytest.mark.processes
def test_workers_report_together_and_keep_their_sums_in_the_state():
    pool = WorkerCollector(Reporter, IDLE, workers=2, frames_per_batch=2, seed=0, compile=False)
    try:
        pool.collect(4)
        before = copy.deepcopy(pool.state_dict())
        assert pool.take_info()["info/count"] == (1 + 2) / 2
        after = copy.deepcopy(pool.state_dict())
        pool.collect(4)
        assert pool.take_info()["info/count"] == (3 + 1) / 2
        for state, expected in (before, (1 + 2 + 1) / 3), (after, 1):  # this env starts anew
            pool.load_state_dict(state)
            pool.collect(2)
            assert pool.take_info()["info/count"] == expected
    finally:
        pool.shutdown()


class ReportingSimulator(Counters):
    """Like ManiSkill's vector env. Row i ends at step i + 3, and only row 1 then succeeds."""

    groups = ("observation",)

    def report(self, ended):
        step = {"count": self.count.clone(), "success": self.count == 4}
        reset = {"count": self.count.masked_fill(ended, 100), "success": step["success"] ^ ended}
        log = {"log": {"level": torch.tensor(2), "rate": 0.25}, "pose": torch.ones(2, 7)}
        finals = {"final_obs": self.copied(), "final_info": step | log, "_final_info": ended}
        return reset | log | finals


def test_a_simulators_tensors_are_read_too():
    collector = collector_of(ReportingSimulator)
    collector.collect(8)
    counts = (1 + 2 + 3 + 1) + (1 + 2 + 3 + 4)
    expected = {"count": counts / 8, "success": 1 / 8, "log/level": 2, "log/rate": 0.25}
    assert collector.take_info() == {f"info/{name}": mean for name, mean in expected.items()}
    assert score(IDLE, ReportingSimulator, episodes=2, device="cpu", seed=0).success_rate == 0.5


def test_tensors_are_summed_without_reading_them():
    column = torch.ones(2, device="meta")
    info = {"a": column, "b": column.sum(), "final_info": {"a": column, "b": column.sum()}}
    columns = columns_of(info, column.bool())
    InfoMeans().add_columns(columns)
    assert {name: value.shape for name, value in columns.items()} == {"a": (2,), "b": (2,)}


def test_what_is_not_finite_is_left_out_and_names_are_bounded():
    means = InfoMeans()
    for value in (1, math.nan, math.inf, np.float32([2])):
        means.add(scalars_of({"x": value}))
    assert means.take() == {"info/x": 1.5}
    with pytest.warns(UserWarning, match="Only the first 100 numbers"):
        means.add({f"step {step}": 1.0 for step in range(200)})
    assert len(means.take()) == MOST_NAMES - 1


def test_a_run_logs_both_and_resumes_to_the_same_numbers(tmp_path):
    pytest.importorskip("mujoco")
    small = {"warmup_steps": 20, "hidden_sizes": [8], "batch_size": 4, "buffer_size": 99}
    small |= {"compile": False, "frames_per_batch": 10, "log_every": 20, "eval_episodes": 2}
    run = train(Reporter, out=tmp_path / "toy", steps=30, **small | {"log_every": 30})
    logged = read_metrics(run.path / "metrics.csv")
    assert [logged[name][-1] for name in ("info/count", "eval_success_rate")] == [2, 0.5]

    whole = train("Hopper-v5", out=tmp_path / "whole", steps=40, eval_every=0, **small)
    part = train("Hopper-v5", out=tmp_path / "part", steps=25, eval_every=0, **small)
    resume(part.path, steps=40)
    one, other = (read_metrics(run.path / "metrics.csv") for run in (whole, part))
    assert one["step"].tolist() == [20, 40]
    assert one["info/x_velocity"].tolist() == other["info/x_velocity"].tolist()
