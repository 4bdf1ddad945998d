import pytest
import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyTensorStorage,
    RandomSampler,
    ReplayBuffer,
    SliceSampler,
    TensorDictReplayBuffer,
)

from modularl_td3 import PrioritizedSampler, RecentMemory
from modularl_td3.replay.feeder import Feeder, plain_rows
from modularl_td3.replay.layout import Layout


def rows(*shape):
    step = torch.arange(float(torch.Size(shape).numel())).reshape(shape)
    agents = TensorDict(x=step[..., None, None].expand(*shape, 3, 2), batch_size=[*shape, 3])
    agents["limbs"] = TensorDict(x=agents["x"], batch_size=[*shape, 3, 2])
    return TensorDict(step=step, agents=agents, next={"agents": agents.clone()}, batch_size=shape)


def filled(kind=TensorDictReplayBuffer, storage=LazyTensorStorage, shape=(16,), **options):
    buffer = kind(storage=storage(16), **options)
    buffer.extend(rows(*shape))
    return buffer


def fed(buffer, error=lambda batch: None, times=3):
    batches = []

    def update(columns, layout):
        batches.append(layout.build(columns))
        return error(batches[-1])

    Feeder(compile=False).run(buffer, update, times=times, batch_size=4, weight_key="weight")
    return batches


def prioritized():
    return PrioritizedSampler(16, alpha=1, beta=1)


class Doubling(TensorDictReplayBuffer):
    def sample(self, *args, **kwargs):
        batch, about = super().sample(*args, **kwargs)
        return batch.apply(lambda value: 2 * value), about


def subclass(base):
    return type("Own", (base,), {})


PLAIN = {
    "TensorDict buffer": filled,
    "base buffer": lambda: filled(ReplayBuffer),
    "sequences": lambda: filled(shape=(16, 5)),
    "priorities": lambda: filled(sampler=prioritized()),
    "generator": lambda: filled(sampler=prioritized(), generator=torch.Generator().manual_seed(1)),
}
OTHER = {
    "buffer subclass": lambda: filled(Doubling),
    "storage subclass": lambda: filled(storage=subclass(LazyTensorStorage)),
    "sampler subclass": lambda: filled(sampler=subclass(RandomSampler)()),
    "transform": lambda: filled(transform=lambda batch: batch.set("step", -batch["step"])),
    "collate_fn": lambda: filled(collate_fn=lambda batch: batch.set("step", -batch["step"])),
}


@pytest.mark.parametrize("name", PLAIN | OTHER)
def test_batches_are_the_buffers_own(name):
    build = (PLAIN | OTHER)[name]
    assert bool(plain_rows(build())) == (name in PLAIN)
    torch.manual_seed(0)
    batches, twin = fed(build()), build()
    torch.manual_seed(0)
    assert len(batches) == 3
    for batch in batches:
        expected, _ = twin.sample(4, return_info=True)
        assert torch.equal(batch["step"], expected["step"])
        assert batch.shape == expected.shape
        for key in ("agents", ("next", "agents"), ("agents", "limbs")):
            assert batch[key].shape == expected[key].shape


def test_our_memories_are_plain_and_keep_their_groups_through_a_save():
    memory, loaded, own = RecentMemory(16), RecentMemory(16), subclass(RecentMemory)(16)
    memory.extend(rows(2, 4))
    own.extend(rows(2, 4))
    loaded.load_state_dict(memory.state_dict())
    assert plain_rows(loaded)
    assert not plain_rows(own)
    assert Layout.of(fed(loaded)[0]) == Layout.of(rows(4))


@pytest.mark.parametrize("kind", [TensorDictReplayBuffer, subclass(TensorDictReplayBuffer)])
def test_a_sequence_gets_its_largest_error_and_a_weight_for_each_step(kind):
    buffer = filled(kind, shape=(16, 5), sampler=prioritized())
    [batch] = fed(buffer, lambda batch: batch["step"].square(), times=1)
    assert batch["weight"].shape == (4, 5)
    index = batch["step"][:, 0].long() // 5
    assert buffer.sampler.masses(index).tolist() == (5 * index + 4).tolist()


def test_slices_keep_their_shape():
    sampler = SliceSampler(slice_len=2, traj_key="episode")
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(16), sampler=sampler, transform=lambda b: b.reshape(-1, 2)
    )
    buffer.extend(rows(16).set("episode", torch.arange(16) // 4))
    for batch in fed(buffer):
        assert batch["step"].diff().tolist() == [[1], [1]]
