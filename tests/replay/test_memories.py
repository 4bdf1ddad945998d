import logging

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from modularl_td3.errors import InputError
from modularl_td3.replay.memories import Memories, Recent, Success
from modularl_td3.replay.prioritized import PrioritizedSampler
from modularl_td3.replay.schedule import UpdateSchedule
from tests.device_check import StaysOnDevice
from tests.replay.streams import Stream, ring, slots, streams, through_disk

EVERY_STEP = UpdateSchedule(1)


def steps(*rewards, envs=1):
    return Stream([list(rewards)] * envs, [[""] * len(rewards)] * envs).whole()


def build(example=None, **settings):
    defaults = {"capacity": 100, "batch_size": 4, "schedule": EVERY_STEP, "gamma": 0.5}
    return Memories(steps(0)[0, 0] if example is None else example, **defaults | settings)


def all_three(**settings):
    return build(recent=Recent(EVERY_STEP, 0.25), success=Success(EVERY_STEP, 15, 3), **settings)


def sized(observations, actions):
    example = steps(0)[0, 0].exclude(("next", "truncated"))
    example["observation"] = example["next", "observation"] = torch.zeros(observations)
    return example.set("action", torch.zeros(actions))


@given(streams(), st.integers(1, 4), st.sampled_from([16, 28, 100]), st.booleans())
def test_every_memory_matches_a_python_loop(stream, n_steps, capacity, reload):
    memories = all_three(n_steps=n_steps, capacity=capacity)
    for batch in stream.batches():
        memories.store(batch)
        batch.zero_()
        if reload:
            state = through_disk(memories.state_dict())
            memories = all_three(n_steps=n_steps, capacity=capacity)
            memories.load_state_dict(state)
    memories.cut(stream.whole().shape[0])

    rows = {step: stream.row(*step, n_steps, 0.5) for step in stream.steps()}
    ended = [stream.row(*step, n_steps, 0.5, cut=n_steps == 1) for step in stream.steps()]
    assert slots(memories.main) == ring(ended, capacity)
    assert slots(memories.recent) == ring(ended, capacity // 4)
    assert slots(memories.success) == ring([rows[step] for step in stream.success_steps(3)], 15)


def test_nothing_crosses_a_cut():
    memories, batch = all_three(n_steps=3), steps(0, 0, 8, 0, 0)
    memories.store(batch[:, :2])
    memories.cut(1)
    memories.store(batch[:, 2:])
    assert memories.main[:]["next", "reward"].flatten().tolist() == [0, 0, 8]
    assert memories.success[:]["observation"].flatten().tolist() == [2]


def test_the_predicate_sees_keys_that_are_not_stored():
    success = Success(EVERY_STEP, window=2, predicate=lambda td: td["next", "at_goal"])
    memories = build(success=success, recent=Recent(EVERY_STEP, 0.5), n_steps=2)
    memories.store(steps(0, 0, 0, 0).set(("next", "at_goal"), torch.tensor([[0, 0, 1, 0]]).bool()))
    assert memories.success[:]["observation"].flatten().tolist() == [1, 2]
    keys = {*steps(0).keys(True, True), "steps_to_next_obs"}
    for buffer in (memories.main, memories.recent, memories.success):
        assert set(buffer[:].keys(True, True)) == keys


def test_memories_are_due_once_they_hold_enough():
    memories = build(
        recent=Recent(UpdateSchedule(0.5), 0.1), success=Success(UpdateSchedule(10, every=20))
    )
    main, recent, success = memories.main, memories.recent, memories.success
    assert memories.due(0, 20) == []
    memories.store(steps(0, 0, 1))
    assert memories.due(0, 20) == [(main, 20)]
    memories.store(steps(0))
    assert memories.due(0, 20) == [(main, 20), (recent, 10)]
    memories.store(steps(1))
    assert memories.due(0, 40) == [(main, 40), (recent, 20), (success, 20)]
    assert memories.due(40, 41) == [(main, 1)]


def test_small_memories():
    assert build(capacity=1000, recent=Recent(EVERY_STEP, 0.01)).recent.storage.max_size == 10
    with pytest.warns(UserWarning, match="gets 4 rows"):
        assert build(recent=Recent(EVERY_STEP, 0.01)).recent.storage.max_size == 4
    with pytest.raises(InputError, match="never hold a batch of 4"):
        build(success=Success(EVERY_STEP, capacity=3))


def test_a_prioritised_run_resumes_exactly_and_in_place():
    first, second = (
        all_three(n_steps=2, sampler=PrioritizedSampler(100, alpha=1, beta=0, anneal_batches=5))
        for _ in range(2)
    )
    first.store(steps(*range(45), envs=3))
    first.main.update_priority(first.main.sample(30)["index"], 9 * torch.rand(30))
    second.store(steps(1, 2, 3))
    address = second.main[:]["action"].data_ptr()
    second.load_state_dict(through_disk(first.state_dict()))
    assert second.main[:]["action"].data_ptr() == address

    def carry_on(memories):
        torch.manual_seed(1)
        memories.store(steps(1, 0, 1, envs=3))
        return [buffer.sample(50) for buffer, _ in memories.due(0, 1)]

    assert [(a == b).all() for a, b in zip(*map(carry_on, (first, second)), strict=True)] == [1] * 3


@pytest.mark.parametrize(
    ("other", "message"), [(all_three, "'recent'"), (lambda: build(n_steps=2), "steps_to_next_obs")]
)
def test_refuses_the_state_of_other_settings(other, message):
    with pytest.raises(InputError, match=message):
        build().load_state_dict(other().state_dict())


@pytest.mark.parametrize("prioritised", [False, True])
def test_stays_on_the_device(prioritised):
    sampler = PrioritizedSampler(100, alpha=0.6, beta=0.4) if prioritised else None
    memories = build(device="meta", n_steps=3, sampler=sampler, recent=Recent(EVERY_STEP, 0.1))
    batch = steps(*[0] * 30, envs=2).to("meta")
    with StaysOnDevice():
        for _ in range(2):
            memories.store(batch)
            sample = memories.main.sample(8)
            memories.main.update_tensordict_priority(sample.set("td_error", sample["action"]))
        memories.cut(2)
    assert sample["steps_to_next_obs"].shape == (8, 1)


def test_logs_nothing(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torchrl"), "propagate", True)
    with caplog.at_level(logging.INFO, "torchrl"):
        all_three().store(steps(0, 1))
    assert not caplog.records


def test_a_million_halfcheetah_rows_are_small_and_not_resident():
    before = psutil.Process().memory_info().rss
    memories = build(sized(17, 6), capacity=1_000_000, n_steps=3)
    memories.store(sized(17, 6).expand(1, 100))
    assert psutil.Process().memory_info().rss - before < 40e6
    assert memories.main.storage._storage.bytes() <= 1.15 * 1_000_000 * 4 * (17 + 6 + 17 + 1)


def test_refuses_a_buffer_larger_than_the_machine():
    # Two observations of 4,000,000 bytes, an action, a reward and two flags.
    with pytest.raises(InputError, match=r"needs 8,000,010,000,000 bytes.* free.*buffer_size"):
        build(sized(1_000_000, 1), capacity=1_000_000)


def test_prefilled_transitions_are_one_step_rows_of_the_main_memory():
    stream = Stream([[1, 2, 3]], [["", "terminated", ""]])
    transitions = stream.whole()[0].set("extra", torch.zeros(3, 7))
    transitions["next", "done"] = transitions["next", "done"].flatten()
    memories = all_three(n_steps=3, sampler=PrioritizedSampler.lap(100))
    memories.prefill(transitions, bounds=(-2, 0))
    assert slots(memories.main) == [stream.row(0, time) for time in range(3)]
    assert set(memories.main.sample(100)["index"].tolist()) == {0, 1, 2}
    assert len(memories.recent) == len(memories.success) == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda td: td.exclude(("next", "observation")), "no .'next', 'observation'."),
        (lambda td: td.set("action", torch.zeros(3, 2)), r"'action' has shape \[2\].* is \[1\]"),
        (lambda td: td.set("action", td["action"].double()), "'action' has dtype torch.float64"),
        (lambda td: td.set(("next", "reward"), 1 / (td["action"] + 1)), "is inf in transition 1"),
        (lambda td: td.set("action", 3 * td["action"]), r"-3 in transition 1, .*\[-2, 0\]"),
        (lambda td: td.set("steps_to_next_obs", torch.full((3, 1), 2)), "one-step"),
        (lambda td: td.expand(50, 3), "150 transitions, but the buffer holds 100"),
        (lambda td: td.to_dict(), "are a dict"),
        (lambda td: TensorDict(td.to_dict()), r"batch_size \[\]"),
    ],
)
def test_prefill_names_the_mismatch(spoil, message):
    memories = build()
    with pytest.raises(InputError, match=message):
        memories.prefill(spoil(steps(0, 0, 0)[0]), bounds=(-2, 0))
    assert len(memories.main) == 0


@pytest.mark.cuda
def test_on_cuda():
    stream = Stream([[0, 1, 0, 2, 0]] * 2, [["", "", "terminated", "", ""]] * 2)
    first, second = (
        all_three(device="cuda", n_steps=2, sampler=PrioritizedSampler(100, alpha=1, beta=1))
        for _ in range(2)
    )
    first.store(stream.whole().to("cuda"))
    second.load_state_dict(through_disk(first.state_dict()))
    second.cut(2)
    assert slots(second.main) == [stream.row(*step, 2, 0.5) for step in stream.steps()]
    assert second.main.sample(4)["priority_weight"].is_cuda
