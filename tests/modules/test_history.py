import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.envs import step_mdp

from modularl_td3 import make_actor
from modularl_td3.envs.make import make_env
from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry
from modularl_td3.modules.history import Block, HistoryEncoder, HistoryWindow
from modularl_td3.modules.networks import Network, make_categorical_actor
from tests.device_check import StaysOnDevice
from tests.modules.architectures import continuous, random_inputs

COUNTER = continuous(observations=(Entry("observation", (1,)),), history=3)


def step(values, starts):
    observation, is_init = torch.tensor(values).float()[:, None], torch.tensor(starts).bool()
    return TensorDict(observation=observation, is_init=is_init[:, None], batch_size=[len(values)])


def test_slides_and_clears_only_the_restarted_row():
    window = HistoryWindow(COUNTER)
    first = window(step([1, 10], [1, 1]))["history"]
    window(step([2, 20], [0, 0]))
    window(step([3, 30], [0, 0]))
    last = window(step([4, 40], [0, 1]))["history"]
    assert last.tolist() == [[[2, 1], [3, 1], [4, 1]], [[0, 0], [0, 0], [40, 1]]]
    assert first.tolist() == [[[0, 0], [0, 0], [1, 1]], [[0, 0], [0, 0], [10, 1]]]


def test_loads_a_saved_window_and_forgets_it_for_another_batch_size():
    saved, window = HistoryWindow(COUNTER), HistoryWindow(COUNTER)
    saved(step([1, 10], [1, 1]))
    window.load_state_dict(saved.state_dict())
    assert window(step([2, 20], [0, 0]))["history"][..., 0].tolist() == [[0, 1, 2], [0, 10, 20]]
    assert window(step([5], [0]))["history"][..., 0].tolist() == [[0, 0, 5]]


def test_next_windows_are_those_that_the_policy_then_acts_on():
    env = make_env("CartPoleNoVel-v1", num_envs=2, seed=0)
    architecture = Architecture.from_env(env, history=4, hidden_sizes=(8,))
    window = HistoryWindow(architecture)
    policy = TensorDictSequential(window, make_categorical_actor(architecture))
    batch = window.add_next(env.rollout(30, policy, break_when_any_done=False))
    done, following = batch["next", "done"][:, :-1, 0], batch["next", "history"]
    assert done.any()
    assert torch.equal(following[:, :-1][~done], batch["history"][:, 1:][~done])
    assert torch.equal(following[..., -1, :-1], batch["next", "observation"])
    assert not batch["history"][:, 1:][done][:, :-1].any()


def test_window_never_reads_the_host():
    window, inputs = HistoryWindow(COUNTER).to("meta"), step([1, 2], [1, 0]).to("meta")
    with StaysOnDevice():
        assert window(inputs)["history"].shape == (2, 3, 2)


def test_bad_flags_are_named():
    with pytest.raises(InputError, match=r"no 'is_init'.*InitTracker"):
        HistoryWindow(COUNTER)(step([1], [1]).exclude("is_init"))
    with pytest.raises(InputError, match=r"'is_init' has shape \[2, 3\]"):
        HistoryWindow(COUNTER)(step([1, 2], [1, 1]).set("is_init", torch.ones(2, 3).bool()))


@pytest.mark.parametrize("newest_only", [False, True])
def test_block_is_pytorchs_causal_layer(newest_only):
    block = Block(8, 2, newest_only=newest_only)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True, norm_first=True)
    attention = layer.self_attn
    attention.in_proj_weight.data = torch.cat(
        [block.query.weight, block.key.weight, block.value.weight]
    )
    attention.in_proj_bias.data[:8] = block.query.bias.data
    attention.out_proj = block.project
    layer.linear1, layer.linear2 = block.feed_forward[1], block.feed_forward[3]
    hidden, empty = torch.randn(3, 5, 8), (torch.arange(5) < 2).expand(3, 5)
    expected = layer(hidden[:, 2:], nn.Transformer.generate_square_subsequent_mask(3))
    kept = 1 if newest_only else 3
    assert_close(block(hidden, empty[..., None])[:, -kept:], expected[:, -kept:])


@pytest.mark.parametrize(("history", "layers"), [(5, 1), (200, 2)])
def test_encoder_reads_every_filled_row_and_no_other(history, layers):
    architecture = continuous(history=history, history_layers=layers, normalize=True)
    window = random_inputs(architecture, 4)["history"]
    window[:, :2] = 0
    HistoryEncoder(architecture)(window.requires_grad_()).square().sum().backward()
    influence = window.grad[..., :-1].abs().sum(dim=(0, 2))
    assert (influence[:2] == 0).all()
    assert (influence[2:] > 0).all()


def test_a_window_of_one_works():
    architecture = continuous(history=1)
    window = HistoryWindow(architecture)(TensorDict(observation=torch.ones(3), is_init=[False]))
    assert HistoryEncoder(architecture)(window["history"])[-6:].tolist() == [1, 1, 1, 0, 0, 0]


def test_learns_velocity_from_positions_in_a_hundred_updates():
    network = Network(continuous(observations=(Entry("x", (1,)),), history=4), outputs=1)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
    for _ in range(100):
        velocity = torch.randn(64, 1)
        positions = torch.randn(64, 1) + 0.02 * velocity * torch.arange(4)
        window = torch.stack([positions, torch.ones(64, 4)], dim=-1)
        error = (network(window) - velocity).square().mean()
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
    assert error < 0.02


@pytest.mark.parametrize("loop", ["step by step", "in chunks"])
def test_a_loop_that_does_not_hand_the_state_on_gets_the_same_windows(loop):
    def parts():
        torch.manual_seed(0)
        env = make_env("PendulumNoVel-v1", seed=0)
        shape = Architecture.from_env(env, history=3, hidden_sizes=(8,))
        return env, TensorDictSequential(HistoryWindow(shape), make_actor(shape))

    (env, policy), (other, twin), windows = parts(), parts(), []
    step = env.reset()
    for _ in range(3 if loop == "in chunks" else 6):
        if loop == "in chunks":
            chunk = env.rollout(2, policy, auto_reset=False, tensordict=step)
            windows.append(chunk["history"])
            step = chunk[..., -1]["next"].exclude("reward")
        else:
            stepped = policy[0].add_next(env.step(policy(step)))
            windows.append(stepped["history"].unsqueeze(-3))
            step = step_mdp(stepped)
    whole = twin[0].add_next(other.rollout(6, twin))
    assert_close(torch.cat(windows, dim=-3), whole["history"])
    assert "_history" not in whole
