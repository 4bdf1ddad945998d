"""`td3-cross` and its public parts."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.data import Bounded

import modularl_td3 as td3
from modularl_td3.modules.normalizer import RunningNormalizer
from modularl_td3.policies.export import export
from tests.recipes.runs import TINY_REPLAY

CROSS = TINY_REPLAY | {"recipe": "td3-cross", "critic_hidden_sizes": (8, 8), "steps": 120}


def in_units(observations, rewards):
    env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: rewards * reward)
    space = gym.spaces.Box(-np.inf, np.inf, (3,))
    return gym.wrappers.TransformObservation(env, lambda seen: observations * seen, space)


def test_a_run_does_not_depend_on_the_units(tmp_path):
    def prime(run):
        """Or the first two updates would meet an actor that has no statistics yet."""
        if not run.learner.critic_updates:
            run.learner.loss.actor_network(run.replay_buffer[:])

    actions = []
    for units, rewards in (np.float32([1, 1, 1]), 1), (np.float32([2**-12, 2**9, 4]), 2**-14):
        run = td3.train(
            partial(in_units, units, rewards), **CROSS, callback=prime, out=tmp_path / str(rewards)
        )
        actions.append(run.policy.predict(units * np.float32([[1, 0, 2], [0, -1, -3]])))
    np.testing.assert_allclose(*actions, atol=1e-4)


@pytest.mark.parametrize("unit_norm", [True, False])
def test_hidden_units_keep_norm_1_and_the_policy_exports(unit_norm, tmp_path):
    run = td3.train("Pendulum-v1", **CROSS, unit_norm=unit_norm, out=tmp_path)
    for network in run.learner.loss.networks():
        norms = torch.cat([layer.weight.norm(dim=1) for layer in network.module.mlp.hidden])
        assert norms.allclose(torch.ones_like(norms)) == unit_norm
    export(tmp_path, tmp_path / "policy.pt2")
    seen = torch.randn(3, 3)
    found = torch.export.load(tmp_path / "policy.pt2").module()(seen)
    assert_close(found, torch.from_numpy(run.policy.predict(seen.numpy())))


def test_unit_norm_without_a_normalisation_is_refused_at_once(tmp_path):
    with pytest.raises(td3.InputError, match="unit_norm has no effect unless batch_norm is true"):
        td3.train("Pendulum-v1", **CROSS, batch_norm=False, unit_norm=True, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("rewards", "ending", "edge"),
    [
        ([0.05] * 100, 0, 2.5 * 0.05 * 100),
        ([1.0] * 100, 20, 2.5 * 4 * 5),  # four episodes of five steps
        ([0.0] * 99 + [1.0], 100, 1.25),  # the largest reward
        ([0.0] * 100, 0, 1),
    ],
)
def test_the_support_by_hand(rewards, ending, edge):
    support = td3.AdaptiveSupport(3)
    support.observe(torch.tensor(rewards), torch.arange(100) < ending, gamma=0.99)
    assert support().tolist() == pytest.approx([-edge, 0, edge], rel=1e-4)


def test_the_support_grows_to_hold_the_values_and_keeps_a_given_end():
    support = td3.AdaptiveSupport(2, low=-1)
    for _ in range(5000):
        support.observe(torch.ones(1), torch.zeros(1).bool(), gamma=0.5)
        support.observe_values(torch.tensor([3.0, -80]))
    assert support().tolist() == pytest.approx([-1, 100], rel=0.01)


def test_pessimism_mixes_the_critics_distributions():
    architecture = td3.Architecture.from_env(td3.make_env("Pendulum-v1"), hidden_sizes=(2,))
    networks = td3.make_actor(architecture), td3.make_critic(architecture, outputs=2)
    loss = td3.CategoricalTD3Loss(*networks, bounds=(-2, 2), atoms=2, pessimism=0.6)
    assert_close(loss.combine_next_values(torch.eye(2)[:, None]), torch.tensor([[0.8, 0.2]]))


def test_held_noise_keeps_a_draw_at_its_rate_and_never_into_an_episode():
    noise, envs = td3.HeldNoise(Bounded(-1, 1, (2,)), hold=0.7, sigma=0.1), 4000
    starts = torch.arange(envs) < 1000
    steps = [
        TensorDict(action=torch.zeros(envs, 2), is_init=starts, batch_size=[envs]) for _ in "ab"
    ]
    first, second = (noise(step)["action"] for step in steps)
    kept = (first == second).all(-1).float()
    assert kept[starts].sum() == 0 and kept[~starts].mean() == pytest.approx(0.7, abs=0.03)
    assert second.std() == pytest.approx(0.1, rel=0.05)


def test_a_feature_at_rest_is_scaled_by_its_moves_unless_it_was_stored_otherwise():
    force = torch.tensor([5.0, -5] + [0] * 98)[:, None]
    normalizer, stored = RunningNormalizer(1), RunningNormalizer(1)
    assert normalizer(force)[0] == pytest.approx((np.pi / 2) ** 0.5)
    stored.load_state_dict({k: v for k, v in normalizer.state_dict().items() if k != "distance"})
    assert stored(force)[0] == pytest.approx(50**0.5)


def test_a_balanced_action_weighs_as_much_as_the_observation():
    env, seen = td3.make_env("Pendulum-v1"), []
    critic = td3.make_critic(td3.Architecture.from_env(env, normalize=True, balance_action=True))
    critic.module.mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    critic(TensorDict(observation=torch.ones(3), action=torch.tensor([2.0])))
    assert seen[0][-1] ** 2 == pytest.approx(3)


@pytest.mark.parametrize("norm", ["layer_norm", "batch_norm"])
def test_unit_norm_leaves_what_a_network_computes(norm):
    env = td3.make_env("Pendulum-v1", num_envs=64)
    actor, seen = td3.make_actor(td3.Architecture.from_env(env, **{norm: True})), env.reset()
    with torch.no_grad():
        for layer in actor.module.mlp.hidden:  # large, so that the norm's epsilon does not count
            layer.weight.mul_(5 + 50 * torch.rand(len(layer.weight), 1))
        before = actor(seen.copy())["action"]
        td3.normalize_weights(actor)
        torch.testing.assert_close(actor(seen)["action"], before, rtol=0, atol=0.01)
