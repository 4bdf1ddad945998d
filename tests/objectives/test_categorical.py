import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchrl.objectives import ValueEstimators

from modularl_td3.errors import InputError
from modularl_td3.objectives.categorical import CategoricalTD3Loss, project
from tests.objectives.parts import Constant, make_loss, outcomes
from tests.reference_td3 import Actor, Critic, make_batch

SUPPORT = torch.tensor([-2.0, -1, 0, 1, 2])


def categorical(critics, actor=None, **options):
    options = {"v_min": -2, "v_max": 2, "atoms": 5, **options}
    return make_loss(critics, actor, CategoricalTD3Loss, **options)


def believing(*probabilities):
    return Constant(*(math.log(p) if p else -50 for p in probabilities))


@given(st.lists(st.integers(-3, 3) | st.floats(-3, 3, width=32), min_size=5, max_size=5))
def test_projection_matches_triangular_kernels(returns):
    returns, p = torch.tensor(returns).float(), torch.tensor([0.1, 0.15, 0.2, 0.25, 0.3])
    kernels = (1 - (returns.clamp(-2, 2)[:, None] - SUPPORT).abs()).clamp(min=0)
    assert_close(project(returns, p, SUPPORT), p @ kernels)


@pytest.mark.parametrize(
    ("reward", "terminated", "steps", "gamma", "target"),
    [
        (0, False, 1, 0.5, [0, 0.5, 0, 0.5, 0]),
        (1, False, 2, 0.5, [0, 0, 0.25, 0.5, 0.25]),
        (0.25, True, 1, 0.5, [0, 0, 0.75, 0.25, 0]),
        (9, False, 1, 0.5, [0, 0, 0, 0, 1]),
        (-2, False, 1, 0, [1, 0, 0, 0, 0]),
    ],
)
def test_the_target_comes_from_the_critic_with_the_lower_mean(
    reward, terminated, steps, gamma, target
):
    critics = [believing(0, 0, 0, 1, 0), believing(0.5, 0, 0, 0, 0.5)]  # means 1 and 0
    batch = outcomes([reward], [terminated], steps_to_next_obs=[[steps]])
    value, metadata = categorical(critics, gamma=gamma).value_loss(batch)
    value.backward()

    target = torch.tensor(target).float()
    for critic in critics:  # the gradient of a cross-entropy is p - target
        assert_close(critic.value.softmax(-1) - critic.value.grad, target)
    mean = target @ SUPPORT
    assert_close(metadata["support_edge"], target[0] + target[-1])
    assert_close(batch["td_error"], torch.maximum((1 - mean) ** 2, mean**2)[None])


def test_the_actor_maximises_the_smaller_value():
    actor, critics = Actor(), [Critic(outputs=5), Critic(outputs=5)]
    loss, batch = categorical(critics, actor), make_batch(64)
    value, _ = loss.actor_loss(batch)
    value.backward()

    state = batch["observation"]
    q = [critic(state, actor(state)).softmax(-1) @ SUPPORT for critic in critics]
    expected = -torch.minimum(*q).mean()
    assert_close(value, expected)
    gradients = torch.autograd.grad(expected, loss.actor_parameters())
    assert_close([p.grad for p in actor.parameters()], gradients)
    assert all(p.grad is None for p in loss.critic_parameters())
    assert not any(key.startswith("target_actor") for key in loss.state_dict())


def test_a_nan_reward_gives_a_nan_loss():
    loss = categorical([Critic(outputs=5)])
    assert loss.value_loss(outcomes([math.nan], [False]))[0].isnan()


def test_refusals():
    for options, message in (
        ({"v_min": 2}, "v_min is 2"),
        ({"v_max": math.inf}, "finite"),
        ({"atoms": 1}, "atoms is 1"),
        ({"loss_function": "l1"}, "loss_function"),
        ({"atoms": 7}, "write 5 numbers"),
    ):
        with pytest.raises(InputError, match=message):
            categorical([Critic(outputs=5)], **options)(make_batch())
    with pytest.raises(NotImplementedError):
        categorical([Critic(outputs=5)]).make_value_estimator(ValueEstimators.TDLambda)
