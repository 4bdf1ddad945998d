import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from modularl_td3 import memory as room
from modularl_td3.errors import InputError
from modularl_td3.replay.ring import RecentMemory
from tests.replay.streams import ring, slots, streams, through_disk


def rows(count, width=3):
    return TensorDict(observation=torch.rand(count, width), batch_size=[count])


@given(streams(), st.integers(1, 30))
def test_holds_the_newest_steps_across_envs(stream, capacity):
    memory = RecentMemory(capacity)
    for batch in stream.batches():
        memory.extend(batch)
        state, memory = through_disk(memory.state_dict()), RecentMemory(capacity)
        memory.load_state_dict(state)
    assert slots(memory) == ring([stream.row(*step) for step in stream.steps()], capacity)


def test_returns_the_slots_it_wrote():
    memory = RecentMemory(4)
    assert memory.extend(rows(3)).tolist() == [0, 1, 2]
    assert memory.extend(rows(2)).tolist() == [3, 0]
    assert memory.add(rows(1)[0]) == 1


def test_stores_values_and_no_gradients():
    memory, batch = RecentMemory(4, batch_size=2), rows(2)
    batch["observation"].requires_grad_()
    memory.extend(batch)
    assert not memory.sample()["observation"].requires_grad


def test_a_saved_file_holds_the_filled_rows_only(tmp_path):
    memory, loaded = RecentMemory(1_000_000), RecentMemory(1_000_000)
    memory.extend(rows(10))
    memory.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert (loaded[:] == memory[:]).all()
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 10_000
    saved = memory.state_dict()["rows"]["observation"]
    assert saved.data_ptr() == memory[:]["observation"].data_ptr()


def test_refuses_what_does_not_fit():
    memory = RecentMemory(4)
    memory.extend(rows(2))
    with pytest.raises(InputError, match=r"'observation' has shape \[1\]"):
        memory.extend(rows(2, width=1))
    with pytest.raises(InputError, match="no 'observation'"):
        memory.extend(rows(2).rename_key_("observation", "state"))
    with pytest.raises(InputError, match="capacity 4"):
        RecentMemory(5).load_state_dict(memory.state_dict())
    assert len(memory) == 2


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(room, "CONTAINER_LIMITS", [tmp_path / "gone", limit := tmp_path / "max"])
    limit.write_text("max\n")
    room.require_memory(10**6, torch.device("cpu"), what="It")
    limit.write_text("1000000\n")
    with pytest.raises(InputError, match="needs 1,000,000 bytes"):
        room.require_memory(10**6, torch.device("cpu"), what="It")


def _rewards(*values):
    memory = RecentMemory(8)
    for value in values:
        memory.add(TensorDict(reward=value))
    return memory[:]["reward"].tolist()


@pytest.mark.parametrize(
    ("first", "later", "change"),
    [
        (0, 0.75, "0.75 would become 0"),
        (0, float("nan"), "nan would become"),
        (True, 2, "2 would become True"),
        (torch.tensor(0, dtype=torch.uint8), torch.tensor(-1, dtype=torch.int8), "become 255"),
        (0.0, 2**24 + 1, "16777217 would become 16777216"),
        (0.0, torch.tensor(1e300, dtype=torch.float64), "would become inf"),
    ],
)
def test_a_value_that_the_first_rows_dtype_would_change_is_named(first, later, change):
    with pytest.raises(InputError, match=f"'reward' is torch.*first rows.*{change}"):
        _rewards(first, later)


def test_a_value_that_fits_another_dtype_is_kept_and_rounding_is_warned_of():
    assert _rewards(0.5, 3, True) == [0.5, 3, 1]
    with pytest.warns(UserWarning, match="float64, but the buffer holds torch.float32.*rounded"):
        assert _rewards(0.5, torch.tensor(0.1, dtype=torch.float64)) == pytest.approx([0.5, 0.1])
