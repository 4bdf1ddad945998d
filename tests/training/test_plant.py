"""Learning on a plant: in real time, after a controller, behind a limiter, over a poor line."""

import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from modularl_td3 import InputError, RunError, resume, train
from modularl_td3.cli import main
from modularl_td3.collectors import realtime
from modularl_td3.training import loop
from tests.recipes.runs import TINY_REPLAY

SMALL = TINY_REPLAY | {"buffer_size": 1000}


class Plant(gym.Env):
    """Observes its count of steps and a disturbance. A limiter holds the action to ±0.5."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,))

    def __init__(self, on_step=None, on_close=None):
        self.on_step, self.on_close, self.count = on_step, on_close, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return self.observe(), {}

    def observe(self):
        return np.float32([self.count, self.np_random.uniform(-1, 1)])

    def step(self, action):
        if self.on_step:
            self.on_step(self.count)
        self.count, self.elapsed = self.count + 1, self.elapsed + 1
        info = {"sent": action.clip(-0.5, 0.5), "asked": action[0]}
        return self.observe(), -abs(action[0]), False, self.elapsed == 25, info

    def close(self):
        if self.on_close:
            self.on_close()


def lose_the_line(count=33):
    if count == 33:
        raise ConnectionResetError("the line is down")


def unreliable():
    return Plant(lose_the_line, lose_the_line)


def assert_no_step_is_lost(run, steps):
    rows = run.replay_buffer[:]
    assert rows["observation"][:, 0].tolist() == steps
    assert rows["next", "observation"][:, 0].tolist() == [step + 1 for step in steps]


@pytest.mark.parametrize("is_realtime", [False, True])
def test_replay_has_the_action_that_the_plant_got(is_realtime, tmp_path):
    settings = {"applied_action": "sent", "info_keys": ["asked"], "realtime": is_realtime}
    rows = train(Plant, **SMALL, **settings, steps=40, out=tmp_path).replay_buffer[:]
    asked = rows["next", "info", "asked"]
    assert asked.abs().max() > 0.5 and torch.equal(rows["action"], asked.clamp(-0.5, 0.5))


@pytest.mark.parametrize("is_realtime", [False, True])
def test_a_lost_connection_costs_no_step_and_leaves_no_transition_across_it(is_realtime, tmp_path):
    closed, settings = [], SMALL | {"realtime": is_realtime, "steps": 60, "out": tmp_path}
    with pytest.raises(ConnectionResetError, match=r"down\n.* saved at step 33. Go on with"):
        train(lambda: Plant(lose_the_line, lambda: (closed.append(1), 1 / 0)), **settings)
    assert closed
    with pytest.warns(UserWarning, match="cannot be restored"):
        run = resume(tmp_path, env=lambda: Plant())
    assert_no_step_is_lost(run, [*range(33), *range(27)])
    assert run.replay_buffer[:]["next", "truncated"].nonzero()[:, 0].tolist() == [24, 32, 57]


def test_the_command_names_a_lost_connection(tmp_path, capsys):
    words = ["train", f"{__name__}:unreliable()", "--no-compile", "--out", str(tmp_path)]
    assert main(words) == 1
    assert "ConnectionResetError: the line is down" in capsys.readouterr().err


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_the_plant_goes_on_while_learning_stands_still(compile, tmp_path, monkeypatch):
    """The first callback returns only once the plant has taken all its steps."""
    monkeypatch.setattr(loop, "MOST_STEPS_BEHIND", 50)
    is_done, waits = threading.Event(), []
    plant = partial(Plant, lambda count: count == 199 and is_done.set())
    settings = SMALL | {"updates_per_step": 1, "compile": compile, "steps": 200, "out": tmp_path}
    run = train(plant, realtime=True, callback=lambda _: waits.append(is_done.wait(60)), **settings)
    assert all(waits)
    assert_no_step_is_lost(run, [*range(200)])
    assert all("info/asked" in row for row in run.metrics)
    assert [row["update_ratio"] for row in run.metrics] == [0] * 7 + [1] * 3


def test_the_acting_copy_gets_the_learned_weights_and_a_stop_keeps_every_step(tmp_path):
    may_go_on, counts = threading.Event(), []

    def on_step(count):
        counts.append(count)
        assert count != 30 or may_go_on.wait(60)

    def callback(run):
        if run.step == 20:
            run.learner.loss.actor_network.module.mlp.output.bias.data.fill_(1e9)
            may_go_on.set()
        elif run.step == 400:
            run.stop()

    settings = SMALL | {"exploration_noise": 0, "updates_per_step": 0, "buffer_size": 10**5}
    with pytest.warns(UserWarning, match="Nothing will be learned"):
        run = train(
            lambda: Plant(on_step), realtime=True, callback=callback, **settings, out=tmp_path
        )
    assert run.step == len(counts) and run.replay_buffer[399]["action"] == 1
    assert not any(thread.name == "acting" for thread in threading.enumerate())


def test_late_steps_are_counted_and_evaluation_waits_for_an_episodes_end(tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr(realtime, "perf_counter", lambda: clock[0])
    plant = partial(Plant, lambda count: clock.__setitem__(0, clock[0] + 1 + (count in (5, 30))))
    settings = SMALL | {"steps": 100, "eval_every": 40, "eval_episodes": 1, "log_every": 100}
    run = train(plant, realtime=True, **settings, out=tmp_path)
    assert sum(row["late_steps"] for row in run.metrics) == 2
    assert all(row["step"] % 25 == 0 for row in run.metrics if "eval_return" in row)
    assert run.replay_buffer[:]["next", "done"].nonzero()[:, 0].tolist() == [24, 49, 74, 99]


def proportional(observation):
    return -2 * observation[1]


@pytest.mark.compiles
@pytest.mark.parametrize(
    "more",
    [
        {},
        pytest.param({"recipe": "td3-cross"}, marks=pytest.mark.slow),
        {"recurrent": "gru", "recurrent_size": 8},
    ],
)
def test_the_controller_drives_the_warm_up_and_the_policy_takes_over_from_it(more, tmp_path):
    settings = SMALL | {
        "warmup_steps": 300,
        "compile": True,
        "hidden_sizes": (32,),
        "batch_size": 32,
    }
    settings |= {"normalize": True, "exploration_noise": 0, "eval_every": 100, "eval_envs": 1}
    sent = []

    def plant():
        env = gym.wrappers.TransformObservation(Plant(), lambda x: np.float32([0, 1]) * x, None)
        return gym.wrappers.TransformAction(env, lambda action: sent.append(action) or action, None)

    run = train(plant, controller=proportional, **settings | more, steps=400, out=tmp_path)
    seen = np.float32([[0, -0.9], [0, -0.2], [0, 0.1], [0, 0.7]])
    np.testing.assert_allclose(run.policy.predict(seen)[:, 0], [1, 0.4, -0.2, -1], atol=0.15)
    assert [row["step"] for row in run.metrics if "eval_return" in row] == [300, 400]
    if not more:
        rows = run.replay_buffer[:]
        is_controllers = rows["action"][:, 0] == (-2 * rows["observation"][:, 1]).clamp(-1, 1)
        assert is_controllers[:300].all() and is_controllers[300:].float().mean() < 0.5


@pytest.mark.compiles
def test_a_controller_that_cannot_be_imitated_keeps_the_plant(tmp_path):
    random, steps = np.random.default_rng(0), []
    settings = SMALL | {"warmup_steps": 900, "compile": True, "out": tmp_path}
    with pytest.raises(RunError, match="cannot imitate"):
        train(lambda: Plant(steps.append), controller=lambda _: random.choice([-1, 1]), **settings)
    assert len(steps) == 900
    with pytest.warns(UserWarning, match="cannot be restored"):
        assert (
            len(resume(tmp_path, env=Plant, controller=proportional, steps=900).replay_buffer)
            == 900
        )


@pytest.mark.compiles
def test_the_policy_imitates_the_controller_and_not_a_log(tmp_path):
    seen = np.random.default_rng(0).uniform([0, -1], [100, 1], (2000, 2))
    log = {"observations": seen, "actions": np.full((2000, 1), -0.8), "rewards": np.zeros(2000)}
    np.savez(tmp_path / "log.npz", **log, timeouts=np.arange(2000) % 25 == 24)
    settings = SMALL | {"warmup_steps": 100, "steps": 110, "compile": True, "normalize": True}
    run = train(
        Plant,
        controller=lambda _: 0.4,
        dataset=tmp_path / "log.npz",
        **settings,
        out=tmp_path / "run",
    )
    assert run.policy.predict(np.float32([50, 0])) == pytest.approx(0.4, abs=0.1)


def test_reaching_the_return_in_real_time_keeps_every_step(tmp_path):
    counts, is_ahead = [], threading.Event()
    plant = partial(Plant, lambda count: (counts.append(count), count == 90 and is_ahead.set()))
    settings = SMALL | {
        "steps": 900,
        "stop_at_return": -99,
        "callback": lambda _: is_ahead.wait(60),
    }
    run = train(plant, realtime=True, **settings, out=tmp_path)
    assert run.step == len(counts) > 90


def test_stopping_does_not_hide_a_lost_connection(tmp_path):
    def callback(run):
        for thread in (one for one in threading.enumerate() if one.name == "acting"):
            thread.join(60)
        run.stop()

    with pytest.raises(ConnectionResetError, match="saved at step 33"):
        train(unreliable, realtime=True, callback=callback, **SMALL, steps=60, out=tmp_path)


def test_a_controller_gets_the_observation_as_gymnasium_gives_it(tmp_path):
    space, seen = Dict({"gear": Discrete(3, start=1), "x": Box(-9, 9, (), np.float64)}), []
    wrapped = partial(gym.wrappers.TransformObservation, func=lambda _: {"gear": 3, "x": 0.5})
    settings = SMALL | {"warmup_steps": 99, "steps": 20, "out": tmp_path}
    with pytest.warns(UserWarning, match="Nothing will be learned"):
        train(
            lambda: wrapped(Plant(), observation_space=space),
            controller=lambda x: seen.append(x) or 0,
            **settings,
        )
    assert seen[0] == {"gear": 3, "x": 0.5}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"applied_action": "got"}, r"'got', but a step's info has only \['sent', 'asked'\]"),
        ({"controller": lambda _: [1, 2]}, r"controller's action is \[1, 2\]"),
        ({"controller": proportional, "warmup_steps": 0}, "too few to imitate"),
        ({"realtime": True, "workers": 2}, "one process"),
        ({"realtime": True, "env": "Pendulum-v1", "backend": "batched"}, "needs a gymnasium.Env"),
        ({"anchor_updates": 5}, "no effect"),
    ],
)
def test_what_cannot_work_is_named(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(**{"env": Plant, "steps": 40, "out": tmp_path} | SMALL | settings)


class Glitching(Plant):
    def observe(self):
        return super().observe() * np.float32([1, np.nan if self.count == 34 else 1])


@pytest.mark.parametrize("is_realtime", [False, True])
@pytest.mark.parametrize("more", [{}, {"controller": proportional, "warmup_steps": 99}])
@pytest.mark.filterwarnings("ignore:Nothing will be learned", "ignore:.*cannot be restored")
def test_a_bad_reading_costs_only_its_own_step(is_realtime, more, tmp_path):
    with pytest.raises(RunError, match=r"At step 34, .*'observation' is NaN.*\n.*saved at step 33"):
        train(lambda: Glitching(), **SMALL | more, realtime=is_realtime, steps=60, out=tmp_path)
    assert_no_step_is_lost(resume(tmp_path, env=lambda: Plant()), [*range(33), *range(27)])
