import logging
from itertools import pairwise

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modularl_td3 import NextAction
from modularl_td3.errors import InputError
from modularl_td3.replay.steps import Holding, as_batch, columns_of
from tests.device_check import StaysOnDevice
from tests.replay.streams import Stream, as_rows, make_replay, ring, slots, streams, through_disk

PRIORITISED = {"replay": "prioritized", "priority_alpha": 1}


def steps(*rewards, envs=1):
    return Stream([list(rewards)] * envs, [[""] * len(rewards)] * envs).whole()


def build(example=None, **settings):
    return make_replay(steps(0)[0, 0] if example is None else example, **settings)


def all_three(**settings):
    recent = {"recent_updates_per_step": 1, "recent_share": 0.25}
    success = {"success_updates_per_step": 1, "success_size": 15, "success_window": 3}
    return build(**recent | success | settings)


def recent_of(replay):
    return replay.buffers["recent"].buffer


def sized(observations, actions):
    example = steps(0)[0, 0].exclude(("next", "truncated"))
    example["observation"] = example["next", "observation"] = torch.zeros(observations)
    return example.set("action", torch.zeros(actions))


@given(streams(), st.integers(1, 4), st.sampled_from([16, 28, 100]), st.booleans())
def test_every_memory_matches_a_python_loop(stream, n_steps, capacity, reload):
    replay = all_three(n_steps=n_steps, capacity=capacity)
    for batch in stream.batches():
        replay.store(batch)
        batch.zero_()
        if reload:
            state = through_disk(replay.state_dict())
            replay = all_three(n_steps=n_steps, capacity=capacity)
            replay.load_state_dict(state)
    replay.cut(stream.whole().shape[0])

    rows = {step: stream.row(*step, n_steps, 0.5) for step in stream.steps()}
    ended = [stream.row(*step, n_steps, 0.5, cut=n_steps == 1) for step in stream.steps()]
    assert slots(replay.main) == ring(ended, capacity)
    assert slots(recent_of(replay)) == ring(ended, capacity // 4)
    assert slots(replay.success) == ring([rows[step] for step in stream.success_steps(3)], 15)


def test_nothing_crosses_a_cut():
    replay, batch = all_three(n_steps=3), steps(0, 0, 8, 0, 0)
    replay.store(batch[:, :2])
    replay.cut(1)
    replay.store(batch[:, 2:])
    assert replay.main[:]["next", "reward"].flatten().tolist() == [0, 0, 8]
    assert replay.success[:]["observation"].flatten().tolist() == [2]


def test_the_predicate_sees_keys_that_are_not_stored():
    replay = all_three(
        success_window=2, success_predicate=lambda td: td["next", "at_goal"], n_steps=2
    )
    replay.store(steps(0, 0, 0, 0).set(("next", "at_goal"), torch.tensor([[0, 0, 1, 0]]).bool()))
    assert replay.success[:]["observation"].flatten().tolist() == [1, 2]
    keys = {*steps(0).keys(True, True), "steps_to_next_obs"}
    for buffer in (replay.main, recent_of(replay), replay.success):
        assert set(buffer[:].keys(True, True)) == keys


def test_memories_are_due_once_they_hold_enough():
    replay = all_three(recent_updates_per_step=0.5, success_updates_per_step=0.1, success_window=10)
    main, recent, success = replay.main, recent_of(replay), replay.success
    assert replay.due(0, 20) == []
    replay.store(steps(0, 0, 1))
    assert replay.due(0, 20) == [(main, 20)]
    replay.store(steps(0))
    assert replay.due(0, 20) == [(main, 20), (recent, 10)]
    replay.store(steps(1))
    assert replay.due(0, 40) == [(main, 40), (recent, 20), (success, 4)]
    assert replay.due(40, 41) == [(main, 1)]


def test_small_memories(capsys):
    assert recent_of(all_three(capacity=1000, recent_share=0.01)).storage.max_size == 10
    assert recent_of(all_three(recent_share=0.01)).storage.max_size == 4
    assert capsys.readouterr().err.count("gets 4 rows") == 1
    with pytest.raises(InputError, match="never hold a batch of 4"):
        all_three(success_size=3)


def test_a_prioritised_run_resumes_exactly_and_in_place():
    first, second = (
        all_three(n_steps=2, priority_anneal_updates=5, **PRIORITISED) for _ in range(2)
    )
    first.store(steps(*range(45), envs=3))
    first.main.update_priority(first.main.sample(30)["index"], 9 * torch.rand(30))
    second.store(steps(1, 2, 3))
    address = second.main[:]["action"].data_ptr()
    second.load_state_dict(through_disk(first.state_dict()))
    assert second.main[:]["action"].data_ptr() == address

    def carry_on(replay):
        torch.manual_seed(1)
        replay.store(steps(1, 0, 1, envs=3))
        return [buffer.sample(50) for buffer, _ in replay.due(0, 1)]

    assert [(a == b).all() for a, b in zip(*map(carry_on, (first, second)), strict=True)] == [1] * 3


@pytest.mark.parametrize(
    ("other", "message"), [(all_three, "'recent'"), (lambda: build(n_steps=2), "NStep")]
)
def test_refuses_the_state_of_other_settings(other, message):
    with pytest.raises(InputError, match=message):
        build().load_state_dict(other().state_dict())


@pytest.mark.parametrize("prioritised", [False, True])
def test_stays_on_the_device(prioritised):
    sampler = PRIORITISED if prioritised else {}
    replay = build(device="meta", n_steps=3, recent_updates_per_step=1, **sampler)
    batch = steps(*[0] * 30, envs=2).to("meta")
    with StaysOnDevice():
        for _ in range(2):
            replay.store(batch)
            sample = replay.main.sample(8)
            replay.main.update_tensordict_priority(sample.set("td_error", sample["action"]))
        replay.cut(2)
    assert sample["steps_to_next_obs"].shape == (8, 1)


def test_logs_nothing(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torchrl"), "propagate", True)
    with caplog.at_level(logging.INFO, "torchrl"):
        all_three().store(steps(0, 1))
    assert not caplog.records


def test_a_million_halfcheetah_rows_are_small_and_not_resident():
    before = psutil.Process().memory_info().rss
    replay = build(sized(17, 6), capacity=1_000_000, n_steps=3)
    replay.store(sized(17, 6).expand(1, 100))
    assert psutil.Process().memory_info().rss - before < 40e6
    assert replay.main.storage._storage.bytes() <= 1.15 * 1_000_000 * 4 * (17 + 6 + 17 + 1)


def test_refuses_a_buffer_larger_than_the_machine():
    # Two observations of 4,000,000 bytes, an action, a reward and two flags.
    with pytest.raises(InputError, match=r"needs 8,000,010,000,000 bytes.* free.*buffer_size"):
        build(sized(1_000_000, 1), capacity=1_000_000)


class Delayed(Holding):
    """A user's transform with a state, which holds steps back and adds an entry."""

    out_keys = ("bonus",)

    def __call__(self, batch):
        steps = self.after_held(columns_of(batch.set("bonus", 2 * batch["observation"])))
        self.held = {key: value[:, -1:] for key, value in steps.items()}
        return as_batch({key: value[:, :-1] for key, value in steps.items()})

    flush = Holding.release


def doubled(batch):
    return batch.set(("next", "reward"), 2 * batch["next", "reward"])


def test_a_users_transforms_are_saved_flushed_and_stored():
    def arrange(usual):
        return [Delayed(), doubled, Delayed(), *usual]

    first, second = (build(n_steps=2, arrange=arrange) for _ in range(2))
    first.store(batch := steps(1, 2, 4, 8))
    second.load_state_dict(through_disk(first.state_dict()))
    assert len(second.main) == 1
    second.cut(1)
    assert second.main[:]["next", "reward"].flatten().tolist() == [4, 8, 16, 16]
    assert second.main[:]["bonus"].flatten().tolist() == [0, 2, 4, 6]
    assert (batch == steps(1, 2, 4, 8)).all()


@given(streams(), st.integers(2, 5), st.integers(1, 3))
def test_sequences_overlap_by_half_and_restart_where_the_next_state_jumps(stream, length, n_steps):
    whole = stream.whole()
    whole["is_init"] = whole["next", "done"].roll(1, dims=1).index_fill(1, torch.tensor(0), True)
    options = {"sequences": True, "sequence_length": length, "n_steps": n_steps, "capacity": 999}
    replay = build(whole[0, 0], **options)
    for start, end in pairwise([0, *stream.cuts, stream.length]):
        replay.store(whole[:, start:end])
        state, replay = through_disk(replay.state_dict()), build(whole[0, 0], **options)
        replay.load_state_dict(state)
    firsts = range(0, stream.length - (n_steps - 1) - length + 1, length // 2)
    expected = [(env, first) for first in firsts for env in range(len(whole))]
    assert len(replay.main) == len(expected)
    for index, (env, first) in enumerate(expected):
        stored, times = replay.main[index], range(first, first + length)
        rows = [stream.row(env, time, n_steps, 0.5) for time in times]
        assert as_rows(stored) == rows
        starts = [time == 0 or bool(stream.ends[env][time - 1]) for time in times]
        restarts = [start or row[-1] < n_steps for start, row in zip(starts, rows, strict=True)]
        assert stored["next", "is_init"].flatten().tolist() == restarts


@given(streams(), st.integers(1, 3))
def test_the_next_action_is_that_after_the_windows_last_step(stream, n_steps):
    replay = build(n_steps=n_steps, arrange=lambda usual: [NextAction(), *usual])
    for batch in stream.batches():
        replay.store(batch)
    replay.cut(len(stream.rewards))
    for stored, (env, time) in zip(replay.main[:], stream.steps(), strict=True):
        last = time + stream.row(env, time, n_steps)[-1] - 1
        is_known = last + 1 < stream.length and not stream.ends[env][last]
        assert stored["next", "has_action"].item() == is_known
        assert stored["next", "action"].item() == -(1000 * env + last + is_known)


@pytest.mark.cuda
def test_on_cuda():
    stream = Stream([[0, 1, 0, 2, 0]] * 2, [["", "", "terminated", "", ""]] * 2)
    first, second = (all_three(device="cuda", n_steps=2, **PRIORITISED) for _ in range(2))
    first.store(stream.whole().to("cuda"))
    second.load_state_dict(through_disk(first.state_dict()))
    second.cut(2)
    assert slots(second.main) == [stream.row(*step, 2, 0.5) for step in stream.steps()]
    assert second.main.sample(4)["priority_weight"].is_cuda
