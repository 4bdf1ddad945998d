"""`hindsight` in `train`, on each kind of environment."""

import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from torchrl.envs import GymWrapper

import modularl_td3 as td3
from examples import goals
from modularl_td3.policies.export import export
from tests.recipes.runs import TINY_REPLAY, WINDOW, assert_same_run

LINE = Box(-9, 9, (1,))
SPACE = Dict(observation=LINE, achieved_goal=LINE, desired_goal=LINE)
SETTINGS = TINY_REPLAY | {"hindsight": 4, "steps": 60}


class Reach(td3.TensorEnv):
    observation_space, action_space, max_episode_steps = SPACE, Box(-1, 1, (1,)), 7

    def initial_state(self, random):
        return {"place": random.uniform(-1, 1), "goal": random.uniform(-2, 2)}

    def transition(self, state, action):
        place, goal = state["place"] + action, state["goal"]
        ends = self.compute_terminated(place, goal, {})
        return {"place": place, "goal": goal}, self.compute_reward(place, goal, {}), ends

    def observe(self, state):
        place = state["place"]
        return {"observation": place, "achieved_goal": place, "desired_goal": state["goal"]}

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info).float() - 1

    def compute_terminated(self, achieved, desired, info):
        return (achieved - desired).abs() < 0.2


class GymReach(gym.Env):
    """Its reward takes one pair of arrays, and raises on a batch."""

    observation_space, action_space = SPACE, Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.count = np.zeros(1, np.float32), 0
        return self.observe(), {}

    def step(self, action):
        self.place, self.count = self.place + action, self.count + 1
        seen = self.observe()
        return (
            seen,
            self.compute_reward(self.place, seen["desired_goal"], {}),
            False,
            self.count == 5,
            {},
        )

    def observe(self):
        return dict.fromkeys(SPACE, self.place) | {"desired_goal": np.float32([8])}

    def compute_reward(self, achieved, desired, info):
        return 0.0 if np.abs(achieved - desired).astype(float) < 0.2 else -1.0


@pytest.mark.parametrize(
    "env",
    [
        GymReach,
        pytest.param(
            partial(gym.vector.AsyncVectorEnv, [GymReach] * 2, context="fork"),
            marks=pytest.mark.processes,
        ),
        lambda: GymWrapper(GymReach()),
    ],
    ids=["gymnasium", "async", "torchrl"],
)
def test_four_in_five_rows_have_another_goal_and_its_reward(env, tmp_path):
    rows = td3.train(env, out=tmp_path / "run", **SETTINGS).replay_buffer[:]
    assert (len(rows), (rows["desired_goal"] == 8).sum()) == (300, 60)
    is_near = (rows["next", "achieved_goal"] - rows["desired_goal"]).abs() < 0.2
    assert torch.equal(rows["next", "reward"], is_near.float() - 1)
    assert is_near.sum() > 60


def test_a_run_resumes_bit_for_bit_across_the_wrap_and_exports(tmp_path):
    settings = SETTINGS | WINDOW | {"num_envs": 4, "n_steps": 2, "buffer_size": 30}
    settings |= {"replay": "prioritized", "recent_updates_per_step": 0.1, "recent_share": 0.5}
    td3.train(Reach, out=tmp_path / "whole", **settings | {"steps": 120})
    td3.train(Reach, out=tmp_path / "parts", **settings | {"steps": 68})
    td3.resume(tmp_path / "parts", steps=120)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")

    export(tmp_path / "parts", tmp_path / "policy.pt2")
    seen = td3.make_env(Reach, num_envs=3).reset()
    inputs = [*(seen[key] for key in SPACE), torch.zeros(3, 3, 4)]
    action, _ = torch.export.load(tmp_path / "policy.pt2").module()(*inputs)
    torch.testing.assert_close(action, td3.load_policy(tmp_path / "parts")(seen)["action"])


class NoReward(GymReach):
    compute_reward = None


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {}, "Box named 'achieved_goal', but its entries are observation"),
        (NoReward, {}, "needs the environment's compute_reward"),
        (Reach, {"actor_keys": ["observation"]}, "an actor that sees desired_goal"),
    ],
)
def test_a_task_without_goals_is_named(env, settings, message, tmp_path):
    with pytest.raises(td3.InputError, match=message):
        td3.train(env, out=tmp_path / "run", **SETTINGS | settings)
    assert not (tmp_path / "run").exists()


def test_rewards_of_minus_one_and_zero_leave_the_success_memory_empty_with_a_warning(tmp_path):
    settings = TINY_REPLAY | {"recipe": "td3-memories", "steps": 60, "recent_share": 0.2}
    with pytest.warns(UserWarning, match="success buffer is still empty.*reward == 0") as given:
        td3.train(Reach, out=tmp_path / "silent", **settings)
    assert len(given) == 1


@pytest.mark.filterwarnings("error:The success buffer")
def test_a_fitting_predicate_gets_no_warning(tmp_path):
    settings = TINY_REPLAY | {"recipe": "td3-memories", "steps": 200, "recent_share": 0.2}
    td3.train(Reach, out=tmp_path, success_predicate=lambda b: b["next", "reward"] == 0, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_hindsight_solves_a_maze_that_the_same_run_without_it_does_not(seed, tmp_path):
    pytest.importorskip("gymnasium_robotics")
    rates = {}
    for hindsight in 4, 0:
        clock = {}
        rates[hindsight] = goals.main(
            hindsight=hindsight,
            seed=seed,
            out=tmp_path / str(hindsight),
            callback=lambda run, clock=clock: clock.update({run.step: time.process_time()}),
        )
        seconds = clock[29_000] - clock[4000]  # without compilation and evaluation
        print(f"seed {seed}, hindsight {hindsight}: {rates[hindsight]:.0%}, {seconds:.1f} CPU s")
    assert rates[4] >= 0.9
    assert rates[0] < 0.5


class Line(gym.Env):
    """Walks a unit a step towards a goal at 3."""

    observation_space, action_space = SPACE, Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.reached = 0, np.float32([3]), []
        return self.observe(), {}

    def observe(self):
        place = np.float32([self.place])
        return {"observation": place, "achieved_goal": place, "desired_goal": self.goal.copy()}

    def step(self, action):
        self.place += 1
        info = {"bumped": self.place == 2}
        reward = self.compute_reward(np.float32([self.place]), self.goal, info)
        return self.observe(), reward, False, self.place == 6, info

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired)[..., 0]


@pytest.mark.parametrize(
    "penalty",
    [
        lambda env, info: info.get("bumped", 0),
        lambda env, info: "bumped" in info,
        lambda env, info: env.place == 5,
    ],
)
def test_a_reward_that_relabelling_would_lose_a_part_of_is_named(penalty, tmp_path):
    class Bumpy(Line):
        def compute_reward(self, achieved, desired, info):
            return super().compute_reward(achieved, desired, info) - penalty(self, info)

    with pytest.raises(td3.InputError, match="relabelled steps would get wrong rewards"):
        td3.train(Bumpy, **SETTINGS, out=tmp_path)


@pytest.mark.parametrize(
    ("touch", "name"),
    [
        (lambda env: env.goal.fill(5), "goal"),
        (lambda env: env.reached.append(1), "reached"),
        (lambda env: env.np_random.uniform(), "_np_random"),
    ],
)
def test_a_relabelling_that_touches_the_env_is_named(touch, name, tmp_path):
    class Moving(Line):
        def compute_terminated(self, achieved, desired, info):
            touch(self)
            return np.zeros(achieved.shape[:-1], bool)

    with pytest.raises(td3.InputError, match=f"has changed the environment's '{name}'"):
        td3.train(Moving, **SETTINGS, out=tmp_path)
