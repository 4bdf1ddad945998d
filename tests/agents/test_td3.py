import copy
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from modularl_td3.agents import TD3
from modularl_td3.errors import InputError
from modularl_td3.replay.prioritized import PrioritizedSampler
from tests.reference_td3 import HIGH, LOW, Actor, Critic, ReferenceTD3, make_batch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class PlainActor(Actor):
    """As in ModulaRL, only `get_action` is in the environment's units."""

    low_action, high_action = LOW.numpy(), HIGH.numpy()
    get_action = Actor.forward

    def forward(self, observation):
        return self.net(observation).tanh()


class LastBatch:
    """The least that a buffer needs."""

    def extend(self, transitions):
        self.transitions = transitions

    def sample(self, batch_size):
        return self.transitions


def make_agent(actor=None, critics=None, buffer=None, lr=1e-2, **settings):
    actor, critics = actor or PlainActor(), nn.ModuleList(critics or [Critic(), Critic()])
    adams = (torch.optim.Adam(network.parameters(), lr=lr) for network in (actor, critics))
    return TD3(actor, *critics, *adams, LastBatch() if buffer is None else buffer, **settings)


def arguments(batch):
    after = batch["next"]
    reward, done = after["reward"].flatten(), after["terminated"].flatten()
    return [batch["observation"], batch["action"], reward, after["observation"], done]


def observe(agent, steps, seed=1):
    torch.manual_seed(seed)
    for _ in range(steps):
        agent.observe(*arguments(make_batch()))


def weights(agent):
    names = "actor", "qf1", "qf2", "target_actor", "qf1_target", "qf2_target"
    return copy.deepcopy([getattr(agent, name).state_dict() for name in names])


@pytest.mark.parametrize("assigned", [False, True])
def test_updates_match_the_reference_and_the_delay_counts_them(assigned):
    settings = {
        "gamma": 0.9,
        "tau": 0.1,
        "policy_noise": 0.5,
        "noise_clip": 0.3,
        "policy_frequency": 3,
    }
    agent = make_agent(learning_starts=1, **({} if assigned else settings))
    vars(agent).update(settings if assigned else {})
    actor = Actor()
    actor.load_state_dict(agent.actor.state_dict())
    reference = ReferenceTD3(
        actor,
        [agent.qf1, agent.qf2],
        gamma=0.9,
        tau=0.1,
        sigma=0.5,
        clip=0.3,
        policy_delay=3,
        lr=1e-2,
    )
    observe(agent, 1)
    for _ in range(7):
        batch = make_batch()
        with torch.random.fork_rng():
            reference.update(batch)
        agent.observe(*arguments(batch))

    expected = (
        reference.actor,
        *reference.critics,
        reference.target_actor,
        *reference.target_critics,
    )
    assert_close(weights(agent), [network.state_dict() for network in expected])
    assert agent.global_step == 8


def test_the_buffer_keeps_copies_under_modularls_keys():
    agent, given = make_agent(learning_starts=9), arguments(make_batch())
    expected = copy.deepcopy(given)
    agent.observe(*given)
    given[0].zero_()
    keys = "observations", "actions", "rewards", "next_observations", "dones"
    assert_close(agent.rb.transitions.to_dict(), dict(zip(keys, expected, strict=True)))


def test_exploration_is_scaled_and_bounded():
    agent, rows = make_agent(), torch.zeros(20_000, 3)
    spread = (agent.act_train(rows) - agent.act_eval(rows)).std(0)
    assert_close(spread, torch.tensor([0.05, 0.4]), rtol=0.02, atol=0)
    agent.exploration_noise = 10
    assert_close(tuple(agent.act_train(rows).aminmax(dim=0)), (LOW, HIGH))


def test_burning_actions_last_until_learning_starts():
    agent = make_agent(learning_starts=2, burning_action_func=lambda obs: torch.full((1, 2), 9.0))
    before, burning = weights(agent), []
    for _ in range(2):
        burning.append(agent.act_train(torch.zeros(1, 3)).max() == 9)
        observe(agent, 1)
    assert all(burning) and agent.act_train(torch.zeros(1, 3)).max() <= 5
    assert_close(weights(agent), before)


def test_batch_norm_acts_on_one_env_and_reaches_the_target():
    agent = make_agent(PlainActor(nn.BatchNorm1d(16)))
    observe(agent, 2)
    agent.act_train(torch.zeros(1, 3))
    assert agent.actor.net[1].training
    assert agent.actor.net[1].num_batches_tracked == 1
    assert_close(agent.target_actor.net[1].running_mean, agent.actor.net[1].running_mean)


def test_logs_at_a_step_without_an_actor_update():
    logged = {}
    writer = SimpleNamespace(
        add_scalar=lambda tag, value, step: logged.update({(tag, step): value})
    )
    agent = make_agent(learning_starts=95, policy_frequency=3, gamma=0, writer=writer)
    observe(agent, 99)
    batch = make_batch()
    q = [critic(batch["observation"], batch["action"]) for critic in (agent.qf1, agent.qf2)]
    errors = [(values - batch["next", "reward"]).square().mean().item() for values in q]
    agent.observe(*arguments(batch))

    assert logged.pop(("charts/SPS", 100)) > 0
    assert isinstance(logged.pop(("losses/actor_loss", 100)), float)
    assert logged == pytest.approx(
        {
            ("losses/qf1_values", 100): q[0].mean().item(),
            ("losses/qf2_values", 100): q[1].mean().item(),
            ("losses/qf1_loss", 100): errors[0],
            ("losses/qf2_loss", 100): errors[1],
            ("losses/qf_loss", 100): sum(errors) / 2,
        },
        rel=1e-5,
    )


def test_a_prioritised_buffer_draws_the_surprising_row():
    sampler = PrioritizedSampler(12, alpha=1, beta=1)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(12), sampler=sampler)
    agent, batch = make_agent(buffer=buffer, batch_size=64), make_batch()
    batch["next", "reward"][5] = 1e4
    agent.observe(*arguments(batch))
    assert (buffer.sample(100)["index"] == 5).sum() > 90


def test_a_loaded_or_copied_agent_goes_on_as_the_original(tmp_path):
    saved, loaded = make_agent(), make_agent()
    observe(saved, 3)
    saved.save(tmp_path / "new" / "agent.pt")
    loaded.load(tmp_path / "new" / "agent.pt")
    copied = copy.deepcopy(saved)
    for agent in saved, loaded, copied:
        observe(agent, 3, seed=2)
    assert_close([weights(loaded), weights(copied)], [weights(saved)] * 2, rtol=0, atol=0)
    assert loaded.global_step == 6


@pytest.mark.parametrize("number", [np.float64, np.float32])
def test_numpys_numbers_are_saved_and_loaded(number, tmp_path):
    agent, loaded = make_agent(lr=number(1e-3), tau=number(0.5)), make_agent(tau=0.5)
    agent.qf_optimizer.param_groups[0] |= {"trial": np.int64(3), "schedule": np.arange(2.0)}
    observe(agent, 2)
    agent.save(tmp_path / "agent.pt")
    allowed = set(torch.serialization.get_safe_globals())
    loaded.load(tmp_path / "agent.pt")
    assert loaded.qf_optimizer.param_groups[0]["lr"] == number(1e-3)
    assert set(torch.serialization.get_safe_globals()) == allowed
    for one in agent, loaded:
        observe(one, 2)
    assert_close(weights(loaded), weights(agent), rtol=0, atol=0)


def test_what_could_not_be_loaded_does_not_replace_a_file(tmp_path):
    agent = make_agent()
    agent.save(tmp_path / "agent.pt")
    agent.qf_optimizer.param_groups[0]["notes"] = SimpleNamespace()
    with pytest.raises(InputError, match=r"hold a types\.SimpleNamespace"):
        agent.save(tmp_path / "agent.pt")
    make_agent().load(tmp_path / "agent.pt")


def test_the_actor_loads_alone_where_the_critics_differ(tmp_path):
    saved, other = make_agent(), make_agent(critics=[Critic(), Critic(nn.Linear(16, 16))])
    saved.save(path := tmp_path / "agent.pt")
    before, actor = weights(other), saved.actor.state_dict()
    with pytest.raises(InputError, match=r"'qf2\.net"):
        other.load(path)
    assert_close(weights(other), before)
    other.load_actor(path)
    assert_close(weights(other), [actor, *before[1:3], actor, *before[4:]])


def test_files_that_cannot_be_loaded(tmp_path):
    agent, path = make_agent(), tmp_path / "agent.pt"
    agent.save(path)
    state = torch.load(path, weights_only=True)
    for spoil, message in (
        (lambda: path.write_bytes(path.read_bytes()[:-500]), "damaged"),
        (lambda: torch.save({**state, "modularl_td3_agent_version": 2}, path), "Upgrade"),
        (lambda: torch.save({**state, "code": TensorDict.keys}, path), "not an agent's file"),
        (lambda: torch.save(agent.actor.state_dict(), path), "not an agent's file"),
    ):
        spoil()
        with pytest.raises(InputError, match=message):
            agent.load(path)


@pytest.mark.parametrize(
    ("reward", "message"), [(torch.ones(3), "one row per"), (torch.ones(12) / 0, "infinity")]
)
def test_bad_transitions_are_not_stored(reward, message):
    agent, given = make_agent(), arguments(make_batch())
    given[2] = reward
    with pytest.raises(InputError, match=f"rewards .*{message}"):
        agent.observe(*given)
    assert agent.global_step == 0 and not vars(agent.rb)


def test_bad_arguments():
    for name in "gamma", "tau", "batch_size", "policy_frequency", "exploration_noise":
        with pytest.raises(InputError, match=f"{name} is -1"):
            make_agent(**{name: -1})
    with pytest.raises(InputError, match="get_action"):
        make_agent(Actor())
    agent = make_agent()
    with pytest.raises(InputError, match="qf_optimizer holds no parameter of qf2"):
        TD3(agent.actor, agent.qf1, Critic(), agent.actor_optimizer, agent.qf_optimizer, agent.rb)


def layers(inputs):
    hidden = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return *hidden, nn.Linear(64, 1)


class PendulumActor(nn.Sequential):
    low_action, high_action = -2.0, 2.0

    def get_action(self, observation):
        return 2 * self(observation).tanh()


class PendulumCritic(nn.Sequential):
    def forward(self, observation, action):
        return super().forward(torch.cat([observation, action], 1))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_users_own_loop_learns_pendulum(seed):
    torch.manual_seed(seed)
    agent = make_agent(
        PendulumActor(*layers(3)),
        [PendulumCritic(*layers(4)) for _ in range(2)],
        TensorDictReplayBuffer(storage=LazyTensorStorage(10_000)),
        lr=3e-3,
        gamma=0.98,
        tau=0.02,
        batch_size=128,
        learning_starts=1000,
        burning_action_func=lambda obs: 4 * torch.rand(len(obs), 1) - 2,
    )
    env = gymnasium.make("Pendulum-v1")
    obs, _ = env.reset(seed=seed)
    for _ in range(6000):
        action = agent.act_train(torch.tensor(obs)[None])[0].numpy()
        after, reward, terminated, truncated, _ = env.step(action)
        agent.observe(*(torch.tensor(x)[None] for x in (obs, action, reward, after, terminated)))
        obs = env.reset()[0] if truncated else after

    envs = gymnasium.make_vec("Pendulum-v1", 50)
    obs, score = envs.reset(seed=1000)[0], 0
    for _ in range(200):
        obs, rewards, *_ = envs.step(agent.act_eval(torch.tensor(obs)).numpy())
        score += rewards.mean()
    print(f"seed {seed}: {score:.0f}")
    assert score > -200
