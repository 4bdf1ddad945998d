import copy
import gc
import weakref

import pytest
import torch
from tensordict import TensorDict

from modularl_td3.replay import gather
from modularl_td3.replay.feeder import Feeder
from modularl_td3.replay.ring import RingBuffer
from tests.launch_count import Launches

pytestmark = pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")


@pytest.fixture
def feeder(monkeypatch):
    Launches(monkeypatch)
    monkeypatch.setattr(gather, "INDICES_AT_ONCE", 8)
    return Feeder(compile=True)


def extended(buffer, first):
    values = torch.arange(first, first + 10)
    buffer.extend(TensorDict(value=values, odd=values % 2 == 1, batch_size=[10]))
    return buffer


def fed(feeder, buffer, size):
    batches = []

    def update(columns, _):
        batches.append({key: column.tolist() for key, column in columns.items()})

    feeder.run(buffer, update, times=3, batch_size=size, weight_key="weight")
    return batches


def test_batches_are_the_buffers_own_as_buffers_grow_and_sizes_change(feeder):
    one, other = RingBuffer(25), RingBuffer(25)
    for turn, (buffer, size) in enumerate([(one, 4), (other, 4), (one, 4), (one, 9), (other, 4)]):
        extended(buffer, 100 * turn)
        torch.manual_seed(turn)
        expected = [buffer.sample(size) for _ in range(3)]
        torch.manual_seed(turn)
        assert fed(feeder, buffer, size) == [
            {key: batch[key].tolist() for key in ("value", "odd")} for batch in expected
        ]


def test_neither_a_feeder_nor_its_copy_keeps_a_buffers_rows(feeder):
    buffer = extended(RingBuffer(25), 0)
    fed(feeder, buffer, 4)
    twin = copy.deepcopy(feeder)
    assert len(fed(twin, buffer, 4)) == 3
    rows = weakref.ref(buffer._columns["value"])
    del buffer
    gc.collect()
    gc.collect()  # the first ends the buffer, and the second its graph
    assert rows() is None
