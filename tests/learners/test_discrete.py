"""The learners of DQN and PPO, as their recipes wire them."""

import pytest
import torch
from tensordict import TensorDict

from modularl_td3 import InputError
from modularl_td3.launch.assembly import assembled
from modularl_td3.launch.resolve import resolve


def constant_learner(recipe, value, **settings):
    """Return a learner whose networks, targets included, all put out `value`."""
    given = {"env": "CartPole-v1", "recipe": recipe, "history": 0, "gamma": 0.9, "compile": False}
    with assembled(resolve(given | settings)) as assembly:
        learner = assembly.algorithm.learner
    for name, tensor in learner.loss.state_dict().items():
        if name.endswith(("weight", "bias")):
            tensor.fill_(value if name.endswith("bias") else 0)
    return learner


def steps(rewards, terminated, truncated):
    terminated, truncated = (torch.tensor(f).bool()[:, None] for f in (terminated, truncated))
    observation = torch.zeros(len(rewards), 4)
    after = {
        "observation": observation,
        "reward": torch.tensor(rewards)[:, None],
        "terminated": terminated,
        "done": terminated | truncated,
    }
    action = torch.zeros(len(rewards), dtype=torch.int64)
    return TensorDict(observation=observation, action=action, next=after, batch_size=[len(rewards)])


def test_dqn_bootstraps_past_a_time_limit_with_the_n_step_discount():
    batch = steps([1.0, 1.0, 1.0], terminated=[1, 0, 0], truncated=[0, 1, 0])
    batch["steps_to_next_obs"] = torch.tensor([[1], [1], [3]])
    constant_learner("dqn", 10).update(batch)
    targets = torch.tensor([1, 10, 1 + 7.29])
    torch.testing.assert_close(batch["td_error"], (10 - targets) ** 2)


@pytest.mark.parametrize(("terminated", "at_end"), [(1, -9.0), (0, 0.0)])
def test_no_advantage_flows_across_the_end_of_an_episode(terminated, at_end):
    batch = steps([2.0, 1.0, 101.0], [0, terminated, 0], [0, 1 - terminated, 0])
    learner = constant_learner("ppo-transformer", 10, gae_lambda=0.5)
    advantage = learner.with_advantages(batch[None].refine_names(None, "time"))["advantage"]
    assert advantage.flatten().tolist() == pytest.approx([1 + 0.45 * at_end, at_end, 100], abs=1e-5)


def test_dqn_ignores_what_follows_a_terminal_state():
    batch = steps([1.0, 1.0], terminated=[1, 0], truncated=[0, 0])
    batch["next", "observation"] = torch.tensor([[torch.nan] * 4, [0.0] * 4])
    constant_learner("dqn", 10).update(batch)
    assert batch["td_error"].tolist() == [81, 0]


@pytest.mark.parametrize(("recipe", "name"), [("dqn", "gamma"), ("ppo-transformer", "actor_lr")])
def test_an_assignment_that_would_do_nothing_is_refused(recipe, name):
    with pytest.raises(InputError, match=f"{name} cannot be changed"):
        setattr(constant_learner(recipe, 0), name, 0.5)


def test_dqns_target_passes_leave_the_statistics_alone():
    learner = constant_learner("dqn", 10, normalize=True)
    learner.update(steps([1.0] * 3, [0] * 3, [0] * 3))
    counts = [value for name, value in learner.loss.state_dict().items() if name.endswith("count")]
    assert counts == [3, 3]  # online and target
