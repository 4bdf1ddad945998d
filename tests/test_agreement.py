"""Compiled and eager runs collect the same steps, and learn the same from them."""

import pytest
import torch
from torch.testing import assert_close

import modularl_td3 as td3
from modularl_td3.capture import Captured
from modularl_td3.envs.make import CLASSIC_TASKS
from modularl_td3.storage.checkpoints import Checkpoints
from tests.recipes.runs import CASES

pytestmark = [
    pytest.mark.compiles,
    pytest.mark.filterwarnings("ignore:Pruning reaches", "error:.*(eagerly|uncompiled)"),
]


@pytest.mark.parametrize("recipe", CASES)
def test_every_recipe(recipe, tmp_path):
    states = []
    for compile in False, True:
        settings = CASES[recipe] | {"recipe": recipe, "compile": compile}
        run = td3.train(**settings, steps=60, out=tmp_path / str(compile))
        states.append(_tensors(Checkpoints(run.path / "checkpoints").load()["algorithm"]))
    assert run.learner.critic_updates >= 6
    assert_close(*states, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("num_envs", [1, 70])
@pytest.mark.parametrize("task", [task for task in CLASSIC_TASKS if "NoVel" not in task])
def test_every_classic_task_across_its_resets(task, num_envs):
    def collect(compile):
        torch.manual_seed(0)
        env = td3.make_env(task, num_envs=num_envs, seed=0, env_kwargs={"max_episode_steps": 7})
        sizes = td3.Architecture.from_env(env, hidden_sizes=(4,))
        policy = (td3.make_q_network if sizes.num_actions else td3.make_actor)(sizes)
        collector = td3.DeviceCollector(
            env, policy, frames_per_batch=20 * num_envs, compile=compile
        )
        return collector.next().to_dict()

    assert_close(collect(True), collect(False), atol=1e-4, rtol=1e-4)


def test_a_write_goes_where_its_cursor_stood_before_it_moved():
    tape, cursor = torch.zeros(4), torch.zeros(1, dtype=torch.long)

    def record(value):
        tape.index_copy_(0, cursor, 2 * value + cursor)
        cursor.add_(1)

    step = Captured(record, name="record")
    for value in 10.0, 20.0, 30.0:
        step(torch.tensor([value]))
    assert tape.tolist() == [20, 41, 62, 0]


def _tensors(state, path=()):
    if not isinstance(state, dict):
        return {path: state} if torch.is_tensor(state) else {}
    return {k: t for name, part in state.items() for k, t in _tensors(part, (*path, name)).items()}
