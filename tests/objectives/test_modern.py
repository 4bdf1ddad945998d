import math

import gymnasium as gym
import pytest
import torch
from torch.testing import assert_close

import modularl_td3 as td3
from tests.recipes.runs import TINY_REPLAY
from tests.reference_td3 import HIGH, LOW, make_batch, make_networks, wrap


def make_loss(**options):
    actor, critics = make_networks()
    loss = td3.ModernTD3Loss(*wrap(actor, critics), bounds=(LOW, HIGH), policy_noise=0, **options)
    return loss, actor, critics


def test_the_target_is_of_scaled_rewards_and_between_the_mean_and_the_minimum():
    loss, actor, critics = make_loss(reward_size=0.5, pessimism=0.25, gamma=0.9)
    batch = make_batch(2)
    batch["next", "reward"] = torch.tensor([[-2.0], [14.0]])  # a root mean square of 10
    batch["next", "terminated"] = torch.tensor([[False], [True]])
    after = batch["next", "observation"]
    first, second = (critic(after, actor(after))[0].item() for critic in critics)
    y = torch.tensor([-0.1 + 0.9 * ((first + second) / 2 - abs(first - second) / 8), 0.7])
    q = torch.cat([critic(batch["observation"], batch["action"]).T for critic in critics])
    value, about = loss.value_loss(batch)
    assert_close(value, (q - y).square().mean(1).sum())
    assert_close(about["target_value"], 20 * y)


def test_the_scale_is_that_of_one_step_over_all_batches_in_training():
    loss, batch = make_loss(reward_size=1)[0], make_batch(2)
    batch["next", "reward"].zero_()
    assert loss.value_loss(batch)[0].isfinite()
    assert loss.value_unit == 1
    batch["next", "reward"].fill_(6)
    batch["steps_to_next_obs"] = torch.full((2, 1), 3)
    loss.value_loss(batch)
    loss.eval().value_loss(batch)
    assert loss.value_unit.item() == pytest.approx(math.sqrt((0 + 2**2) / 2))


def test_the_penalty_pulls_on_a_saturated_actor():
    loss, actor, critics = make_loss(saturation_penalty=0.5)
    for layer in actor.net[-1], *(critic.net[-1] for critic in critics):
        torch.nn.init.zeros_(layer.weight)
    actor.net[-1].bias.data.copy_(torch.tensor([4.0, -0.5]))
    loss.actor_loss(make_batch())[0].backward()
    # -log(1 - tanh²u) has the slope 2 tanh u, and is averaged over two dimensions.
    expected = 0.5 * torch.tensor([4.0, -0.5]).tanh()
    assert_close(actor.net[-1].bias.grad, expected, atol=1e-3, rtol=0)


def pendulum_in(observation_unit, reward_unit):
    env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda r: r * reward_unit)
    space = gym.spaces.Box(-math.inf, math.inf, (3,))
    return gym.wrappers.TransformObservation(env, lambda o: o * observation_unit, space)


def test_the_recipe_takes_the_same_steps_whatever_the_unit_of_rewards(tmp_path):
    def weights(unit):
        settings = TINY_REPLAY | {"updates_per_step": 0.5, "out": tmp_path / str(unit)}
        units = {"observation_unit": 1, "reward_unit": unit}
        run = td3.train(pendulum_in, env_kwargs=units, recipe="td3-modern", steps=60, **settings)
        return list(run.policy.parameters())

    assert_close(weights(1e-6), weights(1e4), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_the_recipe_learns_pendulum_in_any_units(unit, tmp_path):
    units = {"observation_unit": unit, "reward_unit": 1 / unit}
    settings = {"recipe": "td3-modern", "steps": 15_000, "eval_every": 0, "out": tmp_path}
    mean = td3.train(pendulum_in, env_kwargs=units, **settings).evaluate(50).mean() * unit
    print(f"td3-modern with observations × {unit:g} and rewards ÷ {unit:g}: {mean:.1f}")
    assert mean >= -200


def test_whole_number_rewards_are_measured_too():
    loss, batch = make_loss(reward_size=1)[0], make_batch(2)
    batch["next", "reward"] = torch.tensor([[-2], [14]])
    assert loss.value_loss(batch)[0].isfinite()
    assert loss.value_unit == 10


def test_pessimism_is_refused_with_one_critic(tmp_path):
    with pytest.raises(td3.InputError, match="pessimism has no effect"):
        td3.train("Pendulum-v1", recipe="td3-modern", num_critics=1, pessimism=0, out=tmp_path)
