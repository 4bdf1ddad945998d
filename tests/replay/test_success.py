import pytest
from hypothesis import given
from hypothesis import strategies as st

from modularl_td3.errors import InputError
from modularl_td3.replay.nstep import NStep
from modularl_td3.replay.success import SuccessMemory
from tests.replay.streams import Stream, ring, slots, streams, through_disk


def one_env(*rewards):
    return Stream([list(rewards)], [[""] * len(rewards)]).whole()


def times(memory):
    return [row[0] for row in slots(memory)]


@given(streams(), st.integers(1, 8), st.integers(1, 60), st.booleans())
def test_matches_a_python_loop(stream, window, capacity, reload):
    memory = SuccessMemory(capacity, window=window)
    for batch in stream.batches():
        memory.extend(batch)
        batch.zero_()
        if reload:
            state = through_disk(memory.state_dict())
            memory = SuccessMemory(capacity, window=window)
            memory.load_state_dict(state)
    expected = [stream.row(*step) for step in stream.success_steps(window)]
    assert slots(memory) == ring(expected, capacity)


@given(streams(), st.integers(2, 4))
def test_n_step_rows_are_judged_on_their_own_reward(stream, n_steps):
    memory, nstep = SuccessMemory(1000, window=4), NStep(n_steps, 0.5)
    for batch in stream.batches():
        memory.extend(nstep(memory.mark(batch)))
    memory.extend(nstep.flush())
    assert slots(memory) == [stream.row(*step, n_steps, 0.5) for step in stream.success_steps(4)]


def test_the_default_window_is_ten_steps():
    memory = SuccessMemory(100)
    memory.extend(one_env(*[0] * 14, 1, 0))
    assert times(memory) == list(range(5, 15))


def test_overlapping_windows_are_each_copied():
    memory = SuccessMemory(100, window=3)
    memory.extend(one_env(0, 0, 1, 1))
    assert times(memory) == [0, 1, 2, 1, 2, 3]


def test_a_users_predicate():
    memory = SuccessMemory(100, window=2, predicate=lambda td: td["observation"][..., 0] == 3)
    memory.extend(one_env(1, 1, 1, 0, 1))
    assert times(memory) == [2, 3]


def test_cut_clears_the_windows():
    memory, batch = SuccessMemory(100), one_env(0, 0, 0, 1)
    memory.extend(batch[:, :2])
    memory.cut()
    memory.extend(batch[:, 2:])
    assert times(memory) == [2, 3]


def test_an_empty_flush_is_accepted():
    memory = SuccessMemory(10)
    assert memory.extend(NStep(3, 0.9).flush()).tolist() == []


@pytest.mark.parametrize(
    "predicate", [lambda td: True, lambda td: td["action"], lambda td: td["action"].sum() > 0]
)
def test_refuses_a_predicate_without_a_bool_per_step(predicate):
    with pytest.raises(InputError, match=r"bool tensor of shape \[1, 2\]"):
        SuccessMemory(10, predicate=predicate).extend(one_env(0, 1))


def test_refuses_unmarked_n_step_rows():
    with pytest.raises(InputError, match="mark"):
        SuccessMemory(10).extend(NStep(2, 0.9)(one_env(0, 1, 0)))
