"""`train` on images."""

import pytest
import torch
from gymnasium.spaces import Discrete
from torch import nn

import modularl_td3 as td3
from examples import cameras
from modularl_td3.policies.export import export
from tests.compatibility.stored_envs import Stripe
from tests.recipes.runs import TINY, TINY_REPLAY, WINDOW, assert_same_run

SETTINGS = TINY_REPLAY | {"steps": 60, "encoder_channels": 4, "encoder_size": 6}


class SteppedStripe(Stripe):
    action_space = Discrete(3)

    def transition(self, state, action):
        return super().transition(state, action[:, None] - 1)


def convolutions(network):
    return [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]


def test_actor_and_critics_share_an_encoder_that_only_the_critics_train(tmp_path):
    loss = td3.train(Stripe, out=tmp_path, **SETTINGS).learner.loss
    (layer,) = convolutions(loss.actor_network)
    assert (layer.in_channels, convolutions(loss.qvalue_network)) == (3, [layer])
    assert any(weight is layer.weight for weight in loss.critic_parameters())
    assert not any(weight is layer.weight for weight in loss.actor_parameters())


def test_td7_shares_the_encoder_that_is_not_its_state_embeddings(tmp_path):
    run = td3.train(Stripe, recipe="td7", judged_episodes=0, out=tmp_path, **SETTINGS)
    loss = run.learner.loss
    _, shared = convolutions(loss.actor_network)
    assert convolutions(loss.qvalue_network)[1:] == [shared]  # after the embedding's
    assert not any(weight is shared.weight for weight in loss.actor_parameters())


@pytest.mark.parametrize("shift", [0, None])
def test_samples_are_shifted_unless_the_shift_is_0(shift, tmp_path):
    batch = td3.train(Stripe, out=tmp_path, image_shift=shift, **SETTINGS).replay_buffer.sample(99)
    for side in batch, batch["next"]:
        true = Stripe().observe({"place": side["place"]})["camera"]
        assert torch.equal(side["camera_frames"][:, -1], true) == (shift == 0)


def test_flat_images_get_no_encoder(tmp_path):
    run = td3.train(Stripe, out=tmp_path, flat_images=True, steps=60, **TINY_REPLAY)
    assert next(run.policy.parameters()).shape == (8, 16 * 16 + 1)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Stripe, SETTINGS | {"num_envs": 2, "n_steps": 3, "buffer_size": 30, "replay": "lap"}),
        (Stripe, SETTINGS | {"recipe": "fast-td3", "num_envs": 4, "atoms": 11} | WINDOW),
        (SteppedStripe, SETTINGS | {"recipe": "dqn", "frame_stack": 1}),
        (SteppedStripe, TINY | {"recipe": "ppo-transformer", "epochs": 1} | WINDOW),
    ],
    ids=["td3", "history", "dqn", "ppo"],
)
def test_a_run_resumes_bit_for_bit(env, settings, tmp_path):
    td3.train(env, out=tmp_path / "whole", **settings | {"steps": 80})
    td3.train(env, out=tmp_path / "parts", **settings | {"steps": 48})
    td3.resume(tmp_path / "parts", steps=80)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_an_exported_policy_carries_its_stack_as_the_loaded_one_does(tmp_path):
    run = td3.train(Stripe, out=tmp_path / "run", **SETTINGS)
    export(run.path, tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    stack = torch.zeros(3, 3, 16, 16, dtype=torch.uint8)
    for step in td3.make_env(Stripe, num_envs=3).rollout(5, td3.load_policy(run.path)).unbind(1):
        action, stack = exported(step["camera"], step["place"], stack)
        torch.testing.assert_close(action, step["action"])


@pytest.mark.compiles
@pytest.mark.filterwarnings("error:.*(eagerly|uncompiled|No phase)")
def test_it_trains_compiled_as_it_does_eagerly(tmp_path):
    runs = [
        td3.train(Stripe, out=tmp_path / str(c), **SETTINGS | {"compile": c}) for c in (False, True)
    ]
    torch.testing.assert_close(*(run.learner.state_dict() for run in runs), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {"frame_stack": 4}, "frame_stack has no effect unless .* is an image"),
        (Stripe, {"image_shift": 1, "flat_images": True}, "unless flat_images is false"),
        (Stripe, {"frame_stack": 2, "history": 4}, "unless history is 0"),
        (Stripe, {"image_shift": 8}, "A shift of 8 pixels would move half of 'camera'"),
    ],
)
def test_a_setting_that_does_not_fit_is_named(env, settings, message, tmp_path):
    with pytest.raises(td3.InputError, match=message):
        td3.train(env, out=tmp_path / "run", steps=20, **TINY_REPLAY | settings)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_pendulum_is_solved_from_pixels(seed, tmp_path):
    print(f"pixels, seed {seed}: {(score := cameras.main(seed=seed, out=tmp_path)):.1f}")
    assert score >= -300
