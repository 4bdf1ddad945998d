"""A batch reaches the loss in the shape that its buffer gave it."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.data import HERReplayBuffer, LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.modules import MultiAgentMLP
from torchrl.objectives import ValueEstimators

from modularl_td3 import NStep, PrioritizedSampler, TD3Learner, TD3Loss
from tests.learners.test_td3 import CLOSE, is_compiled, make_learner, update_alike
from tests.objectives.parts import Constant, make_loss
from tests.reference_td3 import Actor, Critic, make_batch

pytestmark = pytest.mark.filterwarnings("error:.*(eagerly|No phase)")


def buffer_of(rows, kind=TensorDictReplayBuffer, **options):
    buffer = kind(storage=LazyTensorStorage(len(rows)), **options)
    buffer.extend(rows)
    return buffer


def sequences():
    """Four episodes of five steps, cut by a time limit, with a reward of 1 at each."""
    batch = make_batch(4, 5)
    batch["next", "reward"].fill_(1)
    batch["next", "terminated"].fill_(False)
    for flag in "done", "truncated":
        batch["next", flag] = (torch.arange(5) == 4).expand(4, 5)[..., None].clone()
    return batch.set("episode", torch.arange(4)[:, None].expand(4, 5))


def slices(**options):
    sampler = SliceSampler(traj_key="episode", **options)
    return buffer_of(sequences().flatten(), sampler=sampler)


FEEDS = {
    "update": lambda learner: learner.update(sequences()),
    "rows that are sequences": lambda learner: learner.learn(buffer_of(sequences()), 1),
    "slices end to end": lambda learner: learner.learn(slices(slice_len=5), 1),
    "a number of slices": lambda learner: learner.learn(slices(num_slices=4), 1),
    "batch and time": lambda learner: learner.learn(
        slices(slice_len=5, output_layout="batch_time"), 1
    ),
}


@pytest.mark.parametrize("feed", FEEDS)
def test_a_lambda_return_runs_along_each_sequence(feed):
    shapes, critic = [], Constant(0)
    critic.register_forward_hook(lambda _, inputs, result: shapes.append(result.shape[-3:]))
    loss = make_loss([critic], gamma=0.5).make_value_estimator(ValueEstimators.TDLambda, lmbda=1)
    metrics = FEEDS[feed](TD3Learner(loss, batch_size=20, compile=False))
    assert metrics["target_value"] == pytest.approx((1.9375 + 1.875 + 1.75 + 1.5 + 1) / 5)
    assert set(shapes) == {(20 if feed.startswith("rows") else 4, 5, 1)}


def test_slices_stay_end_to_end_for_batch_norm():
    norm = nn.BatchNorm1d(16)
    make_learner(Actor(norm), [Critic()], batch_size=20).learn(slices(slice_len=5), 2)
    assert norm.num_batches_tracked == 1


class GRUActor(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 2, batch_first=True)

    def forward(self, observations):
        return self.gru(observations)[0]


@pytest.mark.compiles
def test_pytorchs_gru_sees_sequences_and_compiles():
    actor, critics, batch = GRUActor(), [Critic(), Critic()], make_batch(4, 5)
    expected = -critics[0](batch["observation"], actor(batch["observation"])).mean()
    learner = make_learner(actor, critics, lr=0, policy_delay=1, compile=True)
    for _ in range(3):
        assert_close(learner.update(batch)["loss_actor"], expected.detach())
    assert is_compiled(learner)
    assert batch["td_error"].shape == (4, 5)


def test_a_buffers_own_way_of_sampling_is_used():
    relabelled = []

    class Counting(HERReplayBuffer):
        def _sample(self, batch_size):
            relabelled.append(batch_size)
            return super()._sample(batch_size)

    def reward(rows):
        return torch.full((len(rows), 1), 7.0)

    rows = sequences().flatten()
    for part in rows, rows["next"]:
        part.update({"desired_goal": torch.zeros(20, 1), "achieved_goal": torch.ones(20, 1)})
    for kind in HERReplayBuffer, Counting:
        buffer = buffer_of(rows, kind, reward_fn=reward, her_ratio=1.0)
        learner = TD3Learner(make_loss([Constant(0)], gamma=0), batch_size=8, compile=False)
        assert learner.learn(buffer, 10)["target_value"] == 7
    assert relabelled == [8] * 10


class Concatenating(MultiAgentMLP):
    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


def team_loss(shared=False):
    def network(inputs, outputs, *in_keys, out):
        options = {"n_agents": 3, "centralized": False, "share_params": shared, "num_cells": [8]}
        keys = [("agents", key) for key in in_keys]
        return TensorDictModule(Concatenating(inputs, outputs, **options), keys, [("agents", out)])

    torch.manual_seed(0)
    critics = [network(5, 1, "observation", "action", out="q") for _ in range(2)]
    loss = TD3Loss(network(3, 2, "observation", out="action"), critics, bounds=(-1, 1))
    keys = {name: ("agents", name) for name in ("action", "reward", "done", "terminated")}
    loss.set_keys(**keys, state_action_value=("agents", "q"))
    return loss


def team_batch():
    agents = make_batch(16, 3)
    return TensorDict(
        agents=agents.exclude("next"), next={"agents": agents["next"]}, batch_size=[16]
    )


@pytest.mark.compiles
@pytest.mark.parametrize("shared", [False, True])
def test_a_team_of_agents_learns_compiled_and_with_priorities(shared):
    eager, compiled = (
        TD3Learner(team_loss(shared), batch_size=16, compile=c) for c in (False, True)
    )
    start, batch, masses = copy.deepcopy(eager.loss.state_dict()), team_batch(), []
    for learner in eager, compiled:
        torch.manual_seed(1)
        buffer = buffer_of(batch, sampler=PrioritizedSampler(16, alpha=1, beta=0.4))
        learner.learn(buffer, 2)
        masses.append(buffer.sampler.masses(torch.arange(16)))
        for _ in range(2):
            learner.update(rows := batch.clone())
        assert rows["td_error"].shape == (16, 3)
    assert is_compiled(compiled)
    assert_close(compiled.state_dict(), eager.state_dict(), **CLOSE)
    assert_close(*masses)
    assert masses[0].std() > 0
    assert not any(torch.equal(w, start[name]) for name, w in eager.loss.named_parameters())


def test_a_teams_n_step_rows_are_discounted_by_their_length():
    loss, batch = team_loss(), team_batch()
    for flag in "done", "terminated", "truncated":
        batch["next", "agents", flag].fill_(False)
    batch["next", "done"] = torch.zeros(16, 1, dtype=torch.bool)
    batch["next", "agents", "reward"].fill_(1)
    loss.gamma = 0.5
    about = TD3Learner(loss).loss.value_loss(NStep(3, 0.5)(batch))[1]
    assert_close(about["target_value"], 1.75 + about["next_state_value"] / 8)


def test_an_agent_that_is_cut_off_early_is_discounted_by_its_own_steps():
    loss, batch = team_loss(), team_batch()
    batch["next", "agents", "terminated"].fill_(False)
    batch["next", "agents", "reward"].fill_(0)
    batch["steps_to_next_obs"] = torch.full((16, 1), 3)
    batch["agents", "steps_to_next_obs"] = torch.tensor([[1], [2], [3]]).expand(16, 3, 1)
    loss.gamma = 0.5
    about = TD3Learner(loss).loss.value_loss(batch)[1]
    assert_close(about["target_value"], about["next_state_value"] / torch.tensor([2, 4, 8]))


def test_batches_of_two_layouts_may_alternate(no_compiler):
    networks = GRUActor(), [Critic()]
    eager, compiled = (make_learner(*copy.deepcopy(networks), compile=c) for c in (False, True))
    for batch in make_batch(4, 5), make_batch(5), make_batch(4, 5), make_batch(5):
        for learner in eager, compiled:
            torch.manual_seed(0)
            learner.update(batch.clone())
    update_alike(eager, compiled, times=1)
    assert_close(compiled.state_dict(), eager.state_dict(), **CLOSE)
