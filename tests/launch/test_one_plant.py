"""A user's environment may be the client of a real plant, which a run must treat with care."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import GymWrapper

import modularl_td3 as td3
from tests.recipes.runs import TINY_REPLAY, Walk

SETTINGS = TINY_REPLAY | {"steps": 100, "eval_every": 40, "eval_episodes": 2}


def plant():
    """Return a client of one machine that counts to 7, and what the machine has seen."""

    class Client(Walk):
        position, clients, most_clients, actions = 0, 0, 0, []

        def __init__(self):
            Client.clients += 1
            Client.most_clients = max(Client.most_clients, Client.clients)

        def reset(self, *, seed=None, options=None):
            Client.position = 0
            return np.zeros(1, np.float32), {}

        def step(self, action):
            Client.position += 1
            Client.actions.append(action.item())
            return np.float32([self.position]), float(self.position), False, self.position == 7, {}

        def close(self):
            Client.clients -= 1

    return Client


@pytest.mark.parametrize(
    "wrap", [lambda env: env, GymWrapper, gym.wrappers.RecordEpisodeStatistics]
)
@pytest.mark.parametrize("settings", [{}, {"n_steps": 3, "history": 2, "history_size": 8}])
def test_it_is_evaluated_between_its_own_episodes(wrap, settings, tmp_path):
    client = plant()
    run = td3.train(lambda: wrap(client()), **SETTINGS | settings, out=tmp_path)
    scores = {row["step"]: row["eval_return"] for row in run.metrics if "eval_return" in row}
    assert scores == {42: 28, 84: 28, 100: 28}
    assert (client.most_clients, client.clients) == (1, 0)
    rows = run.replay_buffer[:]
    assert rows["observation"].flatten().tolist() == [step % 7 for step in range(100)]
    assert rows["next", "observation"].equal(rows["observation"] + rows.get("steps_to_next_obs", 1))
    assert run.evaluate(3).tolist() == [28] * 3
    assert client.most_clients == 1


def test_an_evaluation_in_a_callback_takes_the_same_connection(tmp_path):
    client, scores = plant(), []
    settings = SETTINGS | {"eval_every": 0, "steps": 40}
    run = td3.train(
        client, **settings, out=tmp_path, callback=lambda r: scores.append(r.evaluate(1))
    )
    assert (scores, client.most_clients) == ([28, 28], 1)
    rows = run.replay_buffer[:]
    assert rows["next", "observation"].equal(rows["observation"] + 1)
    assert rows["next", "truncated"].flatten().nonzero().flatten().tolist() == [
        6,
        13,
        19,
        26,
        33,
        39,
    ]


@pytest.mark.parametrize(("settings", "most"), [({"num_envs": 2}, 2), ({"eval_envs": 2}, 3)])
def test_more_are_opened_only_if_asked_for(settings, most, tmp_path):
    opened, counts = set(), []

    class Separate(Walk):
        def __init__(self):
            super().__init__(length=7)
            opened.add(self)
            counts.append(len(opened))

        def close(self):
            opened.discard(self)

    td3.train(Separate, **SETTINGS | settings, out=tmp_path)
    assert max(counts) == most


@pytest.mark.processes
def test_workers_evaluate_on_their_own_envs(tmp_path):
    run = td3.train(Walk, env_kwargs={"length": 7}, **SETTINGS, workers=2, out=tmp_path)
    scores = {row["step"]: row["eval_return"] for row in run.metrics if "eval_return" in row}
    assert scores == {42: 7, 84: 7, 100: 7}


@pytest.mark.parametrize("value", [5.0, -np.inf, np.nan])
def test_no_action_leaves_the_space(value, tmp_path):
    class Wild(torch.nn.Linear):
        def forward(self, observation):
            return super().forward(observation).tanh().where(observation < 3, value)

    class Noiseless(td3.TD3Recipe):
        def actor(architecture):
            return TensorDictModule(Wild(1, 1), ["observation"], ["action"])

        def make_exploration(self, action_spec):
            return None

    client, settings = plant(), SETTINGS | {"recipe": Noiseless, "updates_per_step": 0}
    if np.isnan(value):
        # The first step after the warm-up observes 20 % 7.
        with pytest.raises(td3.RunError, match="At step 21, the policy's action is NaN"):
            td3.train(client, **settings, out=tmp_path)
    else:
        td3.train(client, **settings, out=tmp_path)
    assert len(client.actions) >= 20
    assert all(-1 <= action <= 1 for action in client.actions)


@pytest.mark.parametrize("where", ["__init__", "reset", "step"])
@pytest.mark.parametrize("wrap", [lambda env: env, GymWrapper])
def test_an_env_that_seeds_the_global_generators_leaves_the_runs_alone(where, wrap, tmp_path):
    def seeding(self, *arguments, **options):
        torch.manual_seed(7), np.random.seed(7), random.seed(7)
        return getattr(Walk, where)(self, *arguments, **options)

    kind, draws, actions = type("Seeding", (Walk,), {where: seeding}), set(), set()
    for seed in 0, 1:
        run = td3.train(
            lambda: wrap(kind(length=5)),
            **TINY_REPLAY | {"warmup_steps": 99},
            steps=100,
            seed=seed,
            out=tmp_path / str(seed),
            callback=lambda _: draws.update([np.random.rand(), random.random()]),
        )
        actions |= {*run.replay_buffer[:]["action"].flatten().tolist()}
    assert (len(actions), len(draws)) == (200, 20)
