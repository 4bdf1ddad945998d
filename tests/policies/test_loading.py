import sys

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torchrl.envs import ExplorationType, set_exploration_type

from modularl_td3.envs.make import make_env
from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.policies.loading import KINDS, evaluation_policy, load_policy, save_policy
from modularl_td3.policies.policy_file import read_policy, write_policy
from tests.modules.architectures import MIXED, continuous, random_inputs, random_observations
from tests.policies import actors


def fresh_policy(architecture):
    return evaluation_policy(
        KINDS["actor"], architecture, KINDS["actor"](architecture).state_dict()
    )


@pytest.mark.parametrize("history", [0, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_policy_acts_as_its_network_does_without_exploring(tmp_path, kind, history):
    env = make_env("Pendulum-v1" if kind in ("actor", "td7_actor") else "CartPole-v1", num_envs=8)
    architecture = Architecture.from_env(env, hidden_sizes=(16,), normalize=True, history=history)
    network = KINDS[kind](architecture)
    network(random_inputs(architecture, 9).apply(lambda value: value / 50))
    save_policy(tmp_path / "policy.td3", KINDS[kind], architecture, network)
    windows = [HistoryWindow(architecture)] if history else []

    def actions(policy, mode):
        env.set_seed(0)
        with set_exploration_type(mode):
            return env.rollout(6, policy)["action"]

    original = TensorDictSequential(*windows, network).eval()
    expected = actions(original, ExplorationType.DETERMINISTIC)
    for path in (tmp_path, str(tmp_path / "policy.td3")):
        torch.testing.assert_close(
            actions(load_policy(path), ExplorationType.RANDOM), expected, rtol=0, atol=1e-3
        )


def test_a_copy_leaves_the_random_state_and_shares_no_weights():
    network, inputs = KINDS["actor"](continuous()), random_observations(continuous())
    expected = network(inputs.clone())["action"]
    random_state = torch.get_rng_state()
    policy = evaluation_policy(KINDS["actor"], continuous(), network.state_dict())
    assert torch.equal(torch.get_rng_state(), random_state)
    for parameter in network.parameters():
        parameter.data.zero_()
    action = policy(inputs)["action"]
    assert torch.equal(action, expected)
    assert not action.requires_grad


def test_a_history_policy_needs_is_init_and_no_batch():
    architecture = continuous(history=2)
    policy, inputs = fresh_policy(architecture), random_observations(architecture)
    with pytest.raises(InputError, match="no 'is_init'"):
        policy(inputs)
    assert policy(inputs.set("is_init", True))["action"].shape == (2,)


@pytest.mark.parametrize(
    ("actor", "history"),
    [
        (actors.sequential, 0),
        (actors.probabilistic, 0),
        (actors.probabilistic, 3),
        (actors.recurrent, 0),
    ],
)
def test_any_actor_loads_and_acts_without_exploring(tmp_path, actor, history):
    env = make_env("Pendulum-v1", num_envs=3)
    architecture = Architecture.from_env(env, history=history)
    network = actor(architecture)
    original = TensorDictSequential(*[HistoryWindow(architecture)] if history else [], network)

    def rollout(policy, mode):
        env.set_seed(0)
        with set_exploration_type(mode):
            return env.rollout(6, policy)

    expected = rollout(original.eval(), ExplorationType.DETERMINISTIC)
    save_policy(tmp_path / "policy.td3", actor, architecture, network)
    played = rollout(load_policy(tmp_path, actor=actor), ExplorationType.RANDOM)
    assert torch.equal(played["action"], expected["action"])
    assert "features" not in played


def test_a_file_imports_nothing_and_names_the_function_that_it_needs(tmp_path, monkeypatch):
    path, architecture = tmp_path / "policy.td3", continuous()
    save_policy(path, actors.recurrent, architecture, actors.recurrent(architecture))
    with pytest.raises(InputError, match=r"built by tests\.policies\.actors:recurrent,.* actor="):
        load_policy(path)

    (tmp_path / "planted.py").write_text("def actor(architecture): ...")
    monkeypatch.syspath_prepend(tmp_path)
    description, weights = read_policy(path)
    write_policy(path, description | {"actor": "planted:actor"}, weights)
    with pytest.raises(InputError, match="planted:actor"):
        load_policy(path)
    assert "planted" not in sys.modules


@pytest.mark.parametrize("history", [0, 2])
def test_a_policy_needs_only_the_actors_entries(history):
    architecture = continuous(observations=MIXED, actor_keys=["switch"], history=history)
    policy = fresh_policy(architecture)
    inputs = random_observations(architecture).select("switch").set("is_init", True)
    assert set(policy.in_keys) <= set(inputs.keys())
    assert policy(inputs)["action"].shape == (2,)


def test_misuse_is_named(tmp_path):
    network = KINDS["actor"](continuous())
    with pytest.raises(InputError, match="must be the function that builds"):
        evaluation_policy(network, continuous(), network.state_dict())
    with pytest.raises(InputError, match="TensorDict module that writes 'action'"):
        evaluation_policy(actors.Join, continuous(), {})
    with pytest.raises(InputError, match=r"not those of .*make_actor"):
        evaluation_policy(KINDS["actor"], continuous(dense=True), network.state_dict())
    with pytest.raises(InputError, match=r"policy\.td3 cannot be read"):
        load_policy(tmp_path)
