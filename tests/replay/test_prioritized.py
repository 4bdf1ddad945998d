import pytest
import torch
from scipy.stats import chisquare
from tensordict import TensorDict
from torch.fx.experimental.proxy_tensor import make_fx
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.trainers import ReplayBufferTrainer

from modularl_td3.errors import InputError
from modularl_td3.replay.prioritized import PrioritizedSampler
from modularl_td3.replay.sum_tree import SumTree
from tests.device_check import StaysOnDevice
from tests.replay.streams import through_disk


@pytest.fixture(autouse=True)
def without_the_extension(monkeypatch):
    monkeypatch.setattr("torchrl.data.replay_buffers.samplers.prioritized.SumSegmentTreeFp32", None)


def numbered(count):
    return TensorDict(number=torch.arange(count), batch_size=[count])


def filled(sampler, priorities, **options):
    storage = LazyTensorStorage(sampler.max_size)
    buffer = TensorDictReplayBuffer(storage=storage, sampler=sampler, **options)
    index = buffer.extend(numbered(len(priorities)))
    buffer.update_priority(index, torch.as_tensor(priorities))
    return buffer


def masses(sampler, count):
    return sampler.masses(torch.arange(count)).tolist()


@pytest.mark.parametrize(("capacity", "count"), [(5, 5), (32, 32), (33, 33), (40_000, 1500)])
def test_frequencies_match_the_priorities(capacity, count):
    priorities = 0.2 + 10 * torch.rand(count, dtype=torch.float64) * torch.linspace(0, 1, count)
    buffer = filled(PrioritizedSampler(capacity, alpha=0.7, beta=0.4), priorities)
    seen = torch.bincount(buffer.sample(100_000)["number"], minlength=count)
    chances = priorities**0.7 / (priorities**0.7).sum()
    assert chisquare(seen, 100_000 * chances).pvalue > 1e-3


def test_a_new_row_gets_the_largest_priority():
    sampler = PrioritizedSampler(3, alpha=0.5, beta=0.4)
    buffer = filled(sampler, [16.0, 9.0])
    buffer.extend(numbered(1))
    assert masses(sampler, 3) == [4, 3, 4]
    buffer.add(numbered(1)[0])
    buffer.extend(numbered(1))  # overwrites the row of priority 9
    assert masses(sampler, 3) == [4, 4, 4]


def test_weights_and_their_annealing():
    sampler = PrioritizedSampler(2, alpha=0.5, beta=0.5, anneal_batches=2)
    buffer = filled(sampler, [256.0, 1.0])  # masses 16 and 1
    for weight in [1 / 4, 1 / 8, 1 / 16, 1 / 16]:
        batch = buffer.sample(500)
        expected = torch.where(batch["number"] == 0, weight, 1.0)
        torch.testing.assert_close(batch["priority_weight"], expected)
    assert sampler.beta == 1


def test_lap():
    sampler = PrioritizedSampler.lap(4)
    buffer = filled(sampler, [0.0, 0.5, 32.0, -32.0])
    assert masses(sampler, 4) == pytest.approx([1, 1, 4, 4])
    assert "priority_weight" not in buffer.sample(2)


def test_torchrls_hooks_write_td_errors_back():
    sampler = PrioritizedSampler(4, alpha=0.5, beta=0.4)
    hooks = ReplayBufferTrainer(filled(sampler, [1.0] * 4), batch_size=64)
    batch = hooks.sample(None)
    batch["td_error"] = (batch["number"] + 1.0) ** 2
    hooks.update_priority(batch)
    assert masses(sampler, 4) == [1, 2, 3, 4]


def test_a_row_named_twice_keeps_the_larger_priority():
    sampler = PrioritizedSampler(100, alpha=1, beta=0)
    sampler.write(torch.tensor([2, 0, 2, 0, 2]), torch.tensor([1.0, 2, 7, 5, 3]))
    assert masses(sampler, 3) == [5, 0, 7]


def test_extreme_priorities_leave_every_row_drawable():
    sampler = PrioritizedSampler(40, alpha=8, beta=1)
    buffer = filled(sampler, [0.0, float("nan"), float("inf"), 3e38, 3e38])
    assert all(0 < mass < float("inf") for mass in masses(sampler, 5))
    batch = buffer.sample(100)
    assert set(batch["number"].tolist()) == {3, 4}
    assert batch["priority_weight"].isfinite().all()


@pytest.mark.parametrize("share", [0.0, 0.5, 1 - 2**-24, 1.0])
def test_empty_slots_are_never_drawn(share):
    for _ in range(30):
        tree, index = SumTree(3000, "cpu"), torch.randperm(3000)[:50]
        tree.set(index, 10 ** (40 * torch.rand(50) - 20))
        assert tree.draw(torch.full((3, 1), share)).item() in index


def test_huge_masses_leave_no_trace_once_overwritten():
    tree, index = SumTree(2000, "cpu"), torch.arange(2000)
    tree.set(index, 1e20 * torch.rand(2000))
    for part in index.split(300):
        tree.set(part, torch.ones(len(part)))
    assert tree.levels[-1].sum() == 2000


def test_emptying_forgets_the_rows():
    buffer = filled(PrioritizedSampler(50, alpha=1, beta=1), [9.0] * 50)
    buffer.empty()
    with pytest.raises(InputError, match="empty"):
        buffer.sample(1)
    buffer.extend(numbered(2))
    assert masses(buffer.sampler, 3) == [1, 1, 0]


def test_uses_the_buffers_generator():
    def draws():
        sampler = PrioritizedSampler(50, alpha=1, beta=1)
        buffer = filled(sampler, [1.0] * 50, generator=torch.Generator().manual_seed(1))
        return buffer.sample(20)["number"].tolist()

    assert draws() == draws()


@pytest.mark.parametrize("way", ["state_dict", "dumps"])
def test_save_and_load(way, tmp_path):
    first, second = (
        filled(
            PrioritizedSampler(100, alpha=0.6, beta=0.4, anneal_batches=9), scale * torch.rand(70)
        )
        for scale in (50, 1)
    )
    first.sample(8)
    leaves = second.sampler._tree.levels[0]
    if way == "dumps":
        first.dumps(tmp_path)
        second.loads(tmp_path)
    else:
        second.sampler.load_state_dict(through_disk(first.sampler.state_dict()))
    assert second.sampler._tree.levels[0] is leaves

    def carry_on(buffer):
        torch.manual_seed(1)
        buffer.extend(numbered(5))
        return buffer.sample(64)

    assert (carry_on(first) == carry_on(second)).all()
    with pytest.raises(InputError, match=r"alpha=0\.6"):
        PrioritizedSampler(100, alpha=1, beta=1).load_state_dict(first.sampler.state_dict())


def test_a_traced_step_follows_the_state():
    sampler = PrioritizedSampler(100, alpha=1, beta=0, anneal_batches=10)
    filled(sampler, [1.0])

    def step(priority):
        index, _ = sampler.draw(4)
        sampler.write(index, priority)
        return index

    traced = make_fx(step)(torch.ones(4))
    sampler.update_priority(77, 1e12)
    assert traced(torch.full((4,), 5.0)).tolist() == [77] * 4
    assert masses(sampler, 78)[77] == 5
    assert sampler.beta == pytest.approx(0.2)


def test_stays_on_the_device():
    sampler = PrioritizedSampler(5000, alpha=0.6, beta=0.4, anneal_batches=9, device="meta")
    with StaysOnDevice():
        index, weights = sampler.draw(8)
        sampler.write(index, weights)
        sampler.update_priority(index, weights[:, None])
        sampler.mark_update(index)
    assert index.shape == weights.shape == (8,)


@pytest.mark.parametrize(
    "bad",
    [
        {"alpha": -1},
        {"beta": 2},
        {"min_priority": 0},
        {"anneal_batches": 0},
        {"anneal_batches": 5, "beta": None},
    ],
)
def test_refuses_bad_settings(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        PrioritizedSampler(10, **{"alpha": 0.5, "beta": 0.5} | bad)


def test_refuses_what_does_not_fit():
    sampler = PrioritizedSampler(10, alpha=1, beta=1)
    with pytest.raises(InputError, match="3 priorities for 2 rows"):
        sampler.update_priority(torch.arange(2), torch.ones(3))
    with pytest.raises(InputError, match="max_capacity is 10"):
        TensorDictReplayBuffer(storage=LazyTensorStorage(20), sampler=sampler).extend(numbered(1))
    with pytest.raises(InputError, match="buffer_size"):
        PrioritizedSampler(10**15, alpha=1, beta=1)
