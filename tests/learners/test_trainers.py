"""The loss and the learner inside TorchRL's trainers."""

import pytest
import torch
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.trainers import ReplayBufferTrainer, Trainer
from torchrl.trainers.algorithms.td3 import TD3OptimizationStepper, TD3Trainer

import modularl_td3 as td3

pytestmark = pytest.mark.filterwarnings("ignore:TD3Trainer is an experimental")


def parts(**options):
    torch.manual_seed(0)
    env = td3.make_env("Pendulum-v1", seed=0)
    sizes = td3.Architecture.from_env(env, hidden_sizes=(8,))
    actor = td3.make_actor(sizes)
    loss = td3.TD3Loss(actor, td3.make_critic(sizes), action_spec=env.action_spec, **options)
    collector = td3.DeviceCollector(env, actor, frames_per_batch=20, total_frames=40, compile=False)
    return loss, {
        "collector": collector,
        "loss_module": loss,
        "total_frames": 40,
        "frame_skip": 1,
        "optim_steps_per_batch": 2,
        "progress_bar": False,
    }


def stepped(learner_options, **trainer_options):
    loss, options = parts()
    learner = td3.TD3Learner(loss, compile=False, **learner_options)
    Trainer(optimization_stepper=td3.TD3Stepper(learner), **options, **trainer_options).train()
    return learner.state_dict()["modules"]


def test_the_trainers_clip_norm_limits_both_gradients():
    clipped = stepped({}, clip_norm=1e-3)
    assert_close(clipped, stepped({"actor_max_grad_norm": 1e-3, "critic_max_grad_norm": 1e-3}))
    assert clipped["critic.means.0"].norm() < 1e-3 < stepped({})["critic.means.0"].norm()


def test_the_trainers_buffer_gets_the_priorities_of_the_stepper():
    loss, options = parts()
    stepper = td3.TD3Stepper(td3.TD3Learner(loss, compile=False))
    trainer = Trainer(optimization_stepper=stepper, **options)
    sampler = td3.PrioritizedSampler(40, alpha=1, beta=0.4)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(40), sampler=sampler, batch_size=16)
    ReplayBufferTrainer(buffer, flatten_tensordicts=True).register(trainer)
    trainer.train()
    assert len(sampler.masses(torch.arange(40)).unique()) > 10


def test_a_limit_that_the_stepper_cannot_honour_is_named():
    with pytest.raises(td3.InputError, match="clip_grad_norm=False"):
        stepped({}, clip_norm=1, clip_grad_norm=False)
    with pytest.raises(td3.InputError, match="in one place"):
        stepped({"critic_max_grad_norm": 2}, clip_norm=1)


def test_torchrls_td3_trainer_runs_and_gets_a_priority_for_each_row():
    loss, options = parts(td_error_per_critic=True)
    sampler = td3.PrioritizedSampler(40, alpha=1, beta=0.4)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(40), sampler=sampler, batch_size=16)
    stepper = TD3OptimizationStepper(
        optimizer_actor=torch.optim.Adam(loss.actor_parameters()),
        optimizer_critic=torch.optim.Adam(loss.critic_parameters()),
    )
    TD3Trainer(
        optimization_stepper=stepper,
        replay_buffer=buffer,
        target_net_updater=td3.SoftUpdate(loss),
        enable_logging=False,
        **options,
    ).train()
    assert len(sampler.masses(torch.arange(40)).unique()) > 10
