import copy

import pytest
import torch
from tensordict import TensorDict
from torch.func import functional_call, stack_module_state
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import ClipPPOLoss, DQNLoss, SoftUpdate

from modularl_td3.capture import Captured
from modularl_td3.errors import InputError
from modularl_td3.modules.networks import (
    MLP,
    make_actor,
    make_categorical_actor,
    make_critic,
    make_q_network,
    make_value_network,
)
from tests.device_check import StaysOnDevice
from tests.modules.architectures import MIXED, continuous, discrete, random_inputs

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*compiler")

VARIANTS = pytest.mark.parametrize(
    "options",
    [
        {"observations": MIXED, "normalize": True, "dense": True},
        {"history": 3, "history_layers": 2, "normalize": True},
    ],
    ids=["mixed", "history"],
)
NETWORKS = pytest.mark.parametrize(
    ("make", "describe", "key", "shape"),
    [
        (make_actor, continuous, "action", (2,)),
        (make_critic, continuous, "state_action_value", (1,)),
        (make_q_network, discrete, "action_value", (3,)),
        (make_categorical_actor, discrete, "action_log_prob", ()),
        (make_value_network, discrete, "state_value", (1,)),
    ],
)


def with_output(network, bias):
    """Make the last layer give `bias` whatever its input."""
    (mlp,) = (part for part in network.modules() if isinstance(part, MLP))
    mlp.output.weight.data.zero_()
    mlp.output.bias.data.copy_(torch.tensor(bias))
    return network


@VARIANTS
@NETWORKS
def test_batch_dimensions_do_not_change_a_row(options, make, describe, key, shape):
    architecture = describe(**options)
    network, inputs = make(architecture).eval(), random_inputs(architecture, 2, 5)
    whole = network(inputs.clone())[key]
    assert whole.shape == (2, 5, *shape)
    assert_close(network(inputs[1].clone())[key], whole[1])
    assert_close(network(inputs[1, 2].clone())[key], whole[1, 2])


@VARIANTS
@NETWORKS
def test_never_reads_the_host(options, make, describe, key, shape):
    architecture = describe(**options)
    network, inputs = make(architecture).to("meta"), random_inputs(architecture, 4).to("meta")
    with StaysOnDevice(), set_exploration_type(ExplorationType.RANDOM):
        network(inputs)[key].sum().backward()


@VARIANTS
def test_stacked_critics_agree_with_separate_ones(options):
    architecture = continuous(**options)
    critics = [make_critic(architecture, outputs=5).module for _ in range(2)]
    batch = random_inputs(architecture, 6)
    inputs = tuple(batch[key] for key in [*architecture.input_keys, "action"])
    parameters, buffers = stack_module_state(critics)
    stacked = torch.vmap(lambda state: functional_call(critics[0], state, inputs))(
        parameters | buffers
    )
    stacked.sum().backward()
    separate = torch.stack([critic(*inputs) for critic in critics])
    separate.sum().backward()
    assert_close(stacked, separate)
    assert not torch.allclose(stacked[0], stacked[1])
    assert_close(buffers, stack_module_state(critics)[1])
    for name, parameter in critics[1].named_parameters():
        assert_close(parameters[name].grad[1], parameter.grad)


def test_a_captured_actor_keeps_normalising(no_compiler):
    architecture = continuous(history=3, normalize=True)
    actor = make_actor(architecture).module
    eager = copy.deepcopy(actor)
    captured = Captured(actor, name="actor")
    for _ in range(3):
        window = random_inputs(architecture, 4)["history"]
        assert_close(captured(window), eager(window))
    assert captured.enabled
    assert actor.encoder.normalizer.count == 12


@pytest.mark.parametrize(
    ("low", "high", "bias", "expected"),
    [
        ((0, -3), (1, 5), [0.0, 0.0], [0.5, 1]),
        ((0, -3), (1, 5), [-50.0, 50.0], [0, 5]),
        ((0.1, -0.3), (0.7, 0.9), [50.0, -50.0], [0.7, -0.3]),
        ((-1, -1), (1, 1), [0.0, -50.0], [0, -1]),
    ],
)
def test_actor_reaches_the_middle_and_exactly_the_ends(low, high, bias, expected):
    architecture = continuous(action_low=low, action_high=high)
    actor = with_output(make_actor(architecture), bias)
    assert torch.equal(actor(torch.randn(3)), torch.tensor(expected).float())


@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_actions_keep_their_shape(shape):
    architecture = continuous(action_shape=shape, action_low=(0,), action_high=(1,))
    step = make_actor(architecture)(random_inputs(architecture, 4))
    assert step["action"].shape == (4, *shape)
    assert make_critic(architecture)(step)["state_action_value"].shape == (4, 1)


def test_actions_stay_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert make_actor(continuous())(torch.randn(4, 3)).dtype == torch.float32


def test_critic_sees_actions_in_the_unit_box():
    critic = make_critic(continuous(action_low=(2, -3), action_high=(2, 5)))
    unit = make_critic(continuous(action_low=(-1, -1), action_high=(1, 1)))
    unit.load_state_dict(critic.state_dict())
    observation = torch.randn(3)
    expected = unit(observation, torch.tensor([0, 0.5]))
    assert_close(critic(observation, torch.tensor([2.0, 3.0])), expected)


def test_dense_layers_get_the_input_again():
    mlp = MLP(1, (2, 2, 2), 1, dense=True)
    for name, parameter in mlp.named_parameters():
        parameter.data.fill_(name.endswith("weight"))
    # Each unit holds 1, then 1 + 1 + 1, then 3 + 3 + 1.
    assert mlp(torch.ones(1)).item() == 14


def test_q_network_suits_the_dqn_loss():
    network = with_output(make_q_network(discrete()), [1.0, 4.0, 2.0])
    assert network(random_inputs(discrete(), 2))["action"].tolist() == [1, 1]
    loss = DQNLoss(network, action_space="categorical")
    loss.make_value_estimator(gamma=0.5)
    SoftUpdate(loss, tau=0.1)
    done = torch.zeros(1, 1, dtype=torch.bool)
    following = {"observation": torch.randn(1, 3), "reward": [[3.0]], "done": done}
    batch = TensorDict(observation=torch.randn(1, 3), action=[2], next=following, batch_size=[1])
    assert loss(batch)["loss"].item() == (3 + 0.5 * 4 - 2) ** 2


def test_categorical_actor_samples_only_when_exploring_and_suits_the_ppo_loss():
    chances = torch.tensor([0.2, 0.5, 0.3])
    actor = with_output(make_categorical_actor(discrete()), chances.log().tolist())
    batch = random_inputs(discrete(), 4000)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert (actor(batch)["action"] == 1).all()
    with set_exploration_type(ExplorationType.RANDOM), torch.no_grad():
        actor(batch)
    assert_close(batch["action"].bincount() / 4000, chances, rtol=0, atol=0.03)
    assert_close(batch["action_log_prob"], chances.log()[batch["action"]])
    batch["advantage"] = batch["value_target"] = torch.full((4000, 1), 2.0)
    losses = ClipPPOLoss(actor, make_value_network(discrete()))(batch)
    assert losses["loss_objective"].item() == pytest.approx(-2)


def test_misuse_is_named():
    with pytest.raises(InputError, match="needs continuous actions"):
        make_actor(discrete())
    with pytest.raises(InputError, match="needs discrete actions"):
        make_q_network(continuous())
    with pytest.raises(InputError, match=r"'observation' has shape \[3, 4\]"):
        make_actor(continuous())(torch.zeros(3, 4))


@pytest.mark.parametrize(("name", "layer"), [("tanh", torch.nn.Tanh), ("silu", torch.nn.SiLU)])
def test_layer_norm_comes_between_each_hidden_layer_and_its_activation(name, layer):
    architecture = continuous(activation=name, layer_norm=True, hidden_sizes=(4, 5))
    mlp, inputs = make_actor(architecture).module.mlp, torch.randn(7, 3)
    first, second = mlp.hidden
    norm = torch.nn.LayerNorm
    plain = torch.nn.Sequential(first, norm(4), layer(), second, norm(5), layer(), mlp.output)
    assert torch.equal(mlp(inputs), plain(inputs))
