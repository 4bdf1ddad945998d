"""`estimate_return`, against returns that are known."""

import json
import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import modularl_td3 as td3
from benchmarks import estimation
from modularl_td3.cli import main
from modularl_td3.datasets.replaying import along_the_log
from modularl_td3.policies.loading import evaluation_policy
from tests.recipes.runs import TINY

pytestmark = pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")


def tank_log(noise=0.5, episodes=300):
    """The level is the sum of the actions so far, and it is the reward. An episode has 4 steps."""
    actions = noise * torch.randn(episodes, 4, 1)
    after, ends = actions.cumsum(1), (torch.arange(4) == 3).expand(episodes, 4)[..., None]
    before = torch.cat([torch.zeros(episodes, 1, 1), after[:, :-1]], 1)
    outcome = {"observation": after, "reward": after, "truncated": ends, "done": ends}
    outcome["terminated"] = torch.zeros_like(ends)
    return TensorDict(observation=before, action=actions, next=outcome, batch_size=[episodes, 4])


def constant(action):
    return TensorDictModule(lambda seen: 0 * seen + action, ["observation"], ["action"])


@pytest.mark.compiles
@pytest.mark.parametrize(("gamma", "truth"), [(1, 0.25 * 10), (0.5, 0.25 * (1 + 1 + 0.75 + 0.5))])
def test_the_return_of_episodes_as_long_as_the_logs(gamma, truth):
    log, before = tank_log(), torch.get_rng_state()
    found = td3.estimate_return(constant(0.25), log, gamma=gamma, updates=2000)
    logged = (log["next", "reward"][..., 0] * gamma ** torch.arange(4)).sum(1).mean().item()
    assert found.mean == pytest.approx(truth, rel=0.05) and found.low < truth < found.high
    assert found.logged == pytest.approx(logged, abs=1e-4) and "is better" in str(found)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.compiles
@pytest.mark.parametrize(("action", "noise"), [(2, 0.5), (0.25, 0)])
def test_a_policy_that_the_log_cannot_judge_gets_no_number(action, noise):
    found = td3.estimate_return(constant(action), tank_log(noise), updates=2000)
    assert math.isnan(found.mean) and (found.low, found.high) == (-math.inf, math.inf)
    assert "too far from the log" in str(found)


@pytest.mark.parametrize("memory", [{"history": 3, "history_size": 8}, {"recurrent": "lstm"}])
def test_a_policy_with_a_memory_follows_each_episode(memory):
    env = td3.make_env("Pendulum-v1", num_envs=2)
    architecture = td3.Architecture.from_env(env, hidden_sizes=(8,), **memory)
    weights = td3.make_actor(architecture).state_dict()
    policy = evaluation_policy(td3.make_actor, architecture, weights)
    steps = env.rollout(6)
    log = td3.load_transitions(
        torch.cat([steps[0, :3], steps[1]]).select("observation", "action", "next")
    )
    expected = []
    for episode in steps[0, :3], steps[1]:
        policy.reset()
        seen = torch.cat([episode["observation"], episode["next", "observation"][-1:]])
        expected.append(torch.tensor([policy.predict(one.numpy()[None]).item() for one in seen]))
    now, after = along_the_log(policy, log)
    torch.testing.assert_close(now[:, 0], torch.cat([one[:-1] for one in expected]))
    torch.testing.assert_close(after[:, 0], torch.cat([one[1:] for one in expected]))


@pytest.mark.compiles
def test_the_command(tmp_path, capsys):
    torch.save(tank_log().reshape(-1).to_dict(), log := str(tmp_path / "log.pt"))
    td3.train(None, dataset=log, recipe="td3-bc", **TINY, steps=2, gamma=0.5, out=tmp_path / "run")
    words = ["eval", str(tmp_path / "run"), "--dataset", log]
    capsys.readouterr()
    assert main([*words, "--json"]) == 0
    expected = td3.estimate_return(td3.load_policy(tmp_path / "run"), log, gamma=0.5)
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(expected.mean)
    assert main([*words, "--episodes", "3"]) == main([*words[:2], "--gamma", "0.9"]) == 2


def test_a_policy_of_another_task_is_refused():
    wide = TensorDictModule(lambda seen: seen.expand(-1, 2), ["observation"], ["action"])
    with pytest.raises(td3.InputError, match=r"shape \[2\], but the log's have shape \[1\]"):
        td3.estimate_return(wide, tank_log())
    with pytest.raises(td3.InputError, match="reads 'level'"):
        td3.estimate_return(TensorDictModule(abs, ["level"], ["action"]), tank_log())


@pytest.mark.slow
def test_twelve_controllers_on_two_tasks(tmp_path):
    for correlation, error in estimation.main(out=tmp_path):
        assert correlation > 0.8 and error < 0.1


def switched_log(actions):
    """Episodes of one step, which earns the action's square."""
    seen, ends = torch.randn(len(actions), 1), torch.ones(len(actions), 1, dtype=torch.bool)
    outcome = {"observation": seen, "reward": actions.float().reshape(-1, 1) ** 2}
    outcome |= {"terminated": ends, "truncated": ~ends, "done": ends}
    return TensorDict(observation=seen, action=actions, next=outcome, batch_size=[len(actions)])


@pytest.mark.compiles
def test_an_on_off_log_judges_on_and_not_half_way():
    log = switched_log(torch.randn(1000, 1).sign())
    assert td3.estimate_return(constant(0), log, updates=2000).unseen > 0.9
    assert td3.estimate_return(constant(1), log, updates=2000).mean == pytest.approx(1, abs=0.05)


@pytest.mark.compiles
def test_one_of_ten_discrete_actions_is_seen_often_enough():
    policy = TensorDictModule(lambda seen: 0 * seen[..., 0].long() + 3, ["observation"], ["action"])
    found = td3.estimate_return(policy, switched_log(torch.arange(1000) % 10), num_actions=10)
    assert found.mean == pytest.approx(9, rel=0.1)
