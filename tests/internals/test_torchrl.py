"""Each private name is checked against what TorchRL's public interface shows."""

import inspect
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import _runner
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler, TensorDictReplayBuffer
from torchrl.data.replay_buffers.sample_units import Transition
from torchrl.envs import GymWrapper, SerialEnv
from torchrl.objectives import LossModule, ValueEstimators

from modularl_td3 import DeviceCollector, PrioritizedSampler, make_env
from modularl_td3.collectors.serving import Worker
from modularl_td3.internals import torchrl as internals
from modularl_td3.internals.tensordict import CONTENTS
from modularl_td3.internals.torchrl import (
    estimator_settings,
    loss_device,
    note_target_updater,
    present_estimator,
    reduce_loss,
    refuse_key_arguments,
)


def buffer(**options):
    return TensorDictReplayBuffer(storage=LazyTensorStorage(8), **options)


def rows(count):
    return TensorDict(step=torch.arange(count), batch_size=[count])


def linear_policy():
    return TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"])


def test_a_tensordict_keeps_its_entries_in_a_dict():
    batch = rows(2)
    holders = [vars(one) for one in (batch, lazy_stack([batch]))]
    found = [[own[name] for name in CONTENTS & own.keys()] for own in holders]
    assert found == [[{"step": batch["step"]}], [[batch]]]


def test_an_unchecked_tensordict_is_like_any_other():
    step, shape, cpu = torch.ones(2, 3), torch.Size([2, 3]), torch.device("cpu")
    batch = internals.unchecked_tensordict({"step": step}, shape, cpu, [None, "time"])
    assert batch["step"] is step
    assert (batch.shape, batch.device, batch.names) == (shape, cpu, [None, "time"])
    assert batch[0].names == ["time"]


def test_the_lock_holds_a_sample_back():
    replay = buffer()
    replay.extend(rows(2))
    with ThreadPoolExecutor(1) as pool:
        with internals.buffer_lock(replay):
            sample = pool.submit(replay.sample, 1)
            with pytest.raises(TimeoutError):
                sample.result(timeout=0.1)
        assert len(sample.result()) == 1


def test_a_sampler_gets_the_buffers_generator():
    generator = torch.Generator()
    assert internals.sampler_generator(buffer().sampler) is None
    assert internals.sampler_generator(buffer(generator=generator).sampler) is generator


def test_what_alters_samples_is_seen():
    assert not internals.alters_samples(buffer())
    assert not internals.alters_samples(ReplayBuffer(storage=LazyTensorStorage(8)))
    for option in (
        {"transform": lambda batch: batch},
        {"collate_fn": lambda batch: batch},
        {"prefetch": 1, "batch_size": 2},
        {"sample_unit": Transition()},
    ):
        assert internals.alters_samples(buffer(**option))


def test_rows_written_by_hand_are_counted_as_extend_counts_them():
    ours, theirs, memory = buffer(), buffer(), rows(8)
    internals.adopt_rows(ours.storage, memory)
    assert internals.stored_rows(ours.storage) is memory
    for count, cursor in [(5, 5), (6, 3)]:
        internals.count_writes(ours, count)
        theirs.extend(rows(count))
        assert internals.write_cursor(ours) == internals.write_cursor(theirs) == cursor
        assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count)
        assert len(internals.stored_rows(theirs.storage)) == 8
    assert ours[:]["step"].tolist() == list(range(8))
    assert ours.extend(rows(1)).tolist() == [3]


def test_a_slice_sampler_sees_rows_written_by_hand():
    replay = buffer(sampler=SliceSampler(slice_len=2, traj_key="step", cache_values=True))
    replay.extend(TensorDict(step=torch.tensor([0, 0, 1, 2, 3, 4, 5, 6]), batch_size=[8]))
    assert replay.sample(2)["step"].tolist() == [0, 0]
    internals.stored_rows(replay.storage)["step"].copy_(torch.tensor([0, 1, 2, 3, 7, 7, 5, 6]))
    internals.count_writes(replay, 8)
    assert replay.sample(2)["step"].tolist() == [7, 7]


def test_a_waiting_sample_is_woken():
    replay, waiting = buffer(), threading.Event()
    internals.adopt_rows(replay.storage, rows(8))
    can_sample = replay.sampler.can_sample
    replay.sampler.can_sample = lambda *args: (can_sample(*args), waiting.set())[0]
    with ThreadPoolExecutor(1) as pool:
        sample = pool.submit(replay.sample, 1, wait=True, timeout=20)
        assert waiting.wait(10)
        internals.count_writes(replay, 1)
        internals.wake_samplers(replay)
        assert sample.result(timeout=10)["step"] == 0


class TestHooksOfBaseClasses:
    def test_emptying_a_buffer_empties_its_sampler(self):
        replay = buffer(sampler=PrioritizedSampler(8, alpha=1, beta=None))
        index = replay.extend(rows(2))
        replay.empty()
        assert replay.sampler.masses(index).tolist() == [0, 0]

    def test_a_collector_is_handed_new_weights(self):
        policy, new = linear_policy(), linear_policy()
        collector = DeviceCollector(make_env("Pendulum-v1"), policy, frames_per_batch=1)
        collector.update_policy_weights_(new)
        assert torch.equal(policy.module.weight, new.module.weight)

    def test_a_worker_has_what_torchrls_loop_reads(self):
        assert "inner_collector._use_buffers" in inspect.getsource(_runner)
        assert Worker._use_buffers is False


class Plain(LossModule):
    @dataclass
    class Keys:
        priority_weight: str = "weight"

    _AcceptedKeys, reduction = Keys, "mean"
    actor: nn.Module
    actor_params: nn.Module
    target_actor_params: nn.Module

    def __init__(self):
        super().__init__()
        self.convert_to_functional(nn.Linear(1, 1), "actor", create_target_params=True)


def test_a_loss_knows_its_device_and_refuses_keys_as_arguments():
    loss = Plain().to("meta")
    assert loss_device(loss) == torch.device("meta")
    with pytest.raises(RuntimeError, match="set_keys"):
        refuse_key_arguments(loss, priority="p")


def test_a_loss_is_weighted_and_masked():
    batch = TensorDict(weight=[1.0, 3, 9], collector={"mask": [True, True, False]}, batch_size=[3])
    assert reduce_loss(Plain(), torch.tensor([8.0, 4, 100]), batch) == (8 + 3 * 4) / 4


def test_an_estimator_gets_its_defaults_and_is_not_built_by_looking():
    loss = Plain()
    kind, settings = estimator_settings(loss, ValueEstimators.TDLambda, gamma=0.5)
    assert (kind, settings["gamma"], settings["lmbda"]) == (ValueEstimators.TDLambda, 0.5, 0.95)
    assert present_estimator(loss) is None


def test_a_loss_stops_warning_once_it_has_an_updater():
    loss = Plain()
    with pytest.warns(UserWarning, match="No target network updater"):
        assert loss.target_actor_params is not None
    note_target_updater(loss)
    with warnings.catch_warnings(action="error"):
        assert loss.target_actor_params is not None


def test_the_envs_inside_a_serial_env_and_a_wrapper_are_those_that_step():
    env = SerialEnv(2, lambda: GymWrapper(gym.make("MountainCarContinuous-v0")))
    tasks = [internals.wrapped_env(member) for member in internals.serial_members(env)]
    positions = env.reset()["observation"][:, 0]
    assert positions.tolist() == pytest.approx([task.unwrapped.state[0] for task in tasks])
