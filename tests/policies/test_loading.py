import pytest
import torch
from tensordict.nn import TensorDictSequential
from torchrl.envs import ExplorationType, set_exploration_type

from modularl_td3.envs.make import make_env
from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.policies.loading import KINDS, evaluation_policy, load_policy, save_policy
from tests.modules.architectures import continuous, random_inputs, random_observations


def fresh_policy(architecture):
    return evaluation_policy("actor", architecture, KINDS["actor"](architecture).state_dict())


@pytest.mark.parametrize("history", [0, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_policy_acts_as_its_network_does_without_exploring(tmp_path, kind, history):
    env = make_env("Pendulum-v1" if kind == "actor" else "CartPole-v1", num_envs=8)
    architecture = Architecture.from_env(env, hidden_sizes=(16,), normalize=True, history=history)
    network = KINDS[kind](architecture)
    network(random_inputs(architecture, 9).apply(lambda value: value / 50))
    save_policy(tmp_path / "policy.td3", kind, architecture, network)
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
    policy = evaluation_policy("actor", continuous(), network.state_dict())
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


def test_misuse_is_named(tmp_path):
    network = KINDS["actor"](continuous())
    with pytest.raises(InputError, match="Did you mean 'actor'"):
        save_policy(tmp_path / "policy.td3", "acter", continuous(), network)
    with pytest.raises(InputError, match="not those of this actor"):
        evaluation_policy("actor", continuous(dense=True), network.state_dict())
    with pytest.raises(InputError, match=r"policy\.td3 cannot be read"):
        load_policy(tmp_path)
