"""A replay that numbers its frames gives the rows of one that keeps whole images."""

import pytest
import torch
from tensordict import TensorDict

from modularl_td3 import Architecture, HistoryWindow, InputError
from modularl_td3.columns import flat
from modularl_td3.modules.entries import Entry
from modularl_td3.modules.shifts import RandomShift
from modularl_td3.replay import pipeline as module
from modularl_td3.replay.frames import Camera, Cameras, Frames
from modularl_td3.replay.hindsight import Hindsight
from tests.device_check import StaysOnDevice
from tests.replay.streams import make_replay

IMAGE = ("eye", "rgb")


def stream(num_envs, length, depth, ending, seed=0, side=16):
    """Noise for images, some of them black, in episodes that end at random."""
    torch.manual_seed(seed)
    first, after = torch.randint(256, (2, num_envs, length, side, side), dtype=torch.uint8)
    after *= torch.rand(num_envs, length, 1, 1) < 0.9
    done = torch.rand(num_envs, length, 1) < ending
    is_init = done.roll(1, dims=1).index_fill(1, torch.tensor(0), True)
    goals = dict.fromkeys(("achieved_goal", "desired_goal"), torch.rand(num_envs, length, 1))
    outcome = {
        "reward": goals["achieved_goal"] - 0.8,
        "done": done,
        "truncated": done & (after[..., 0, :1] < 128),
    }
    outcome["terminated"] = done & ~outcome["truncated"]
    image = first.where(is_init[..., None], after.roll(1, dims=1))
    steps = TensorDict(
        {IMAGE: image, "is_init": is_init, **goals, "next": {IMAGE: after, **goals, **outcome}},
        [num_envs, length],
    )
    if depth == 1:
        return steps
    entry = Entry(IMAGE, (side, side), "uint8")
    window = HistoryWindow(Architecture(observations=(entry,), frame_stack=depth))
    return window.add_next(torch.stack([window(step) for step in steps.unbind(1)], dim=1))


def build(steps, *, by_number, capacity=40, goals=0, **options):
    camera = Camera(IMAGE, "eye_rgb_frames" if "eye_rgb_frames" in steps else None)
    cameras = Cameras([camera], len(steps)) if by_number else None
    if goals:
        n_steps = options.get("n_steps", 1)
        options["relabel"] = Hindsight(
            lambda a, d, _: a - 0.8, goals=goals, n_steps=n_steps, longest=6
        )
    return make_replay(steps[0, 0], cameras=cameras, capacity=capacity, **options)


def assert_same_rows(numbered, whole):
    for name, (buffer, *_) in whole.buffers.items():
        if len(buffer):
            assert (numbered.buffers[name].buffer[:] == buffer[:]).all(), name


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize(("ending", "size"), [(0.05, 1), (0.3, 7), (0.9, 50)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_steps": 3, "recent_updates_per_step": 1, "recent_share": 0.5}
        | {"success_updates_per_step": 1, "success_size": 300, "success_window": 3},
        {"n_steps": 2, "goals": 2},
        {"drop_time_outs": True},
    ],
    ids=["plain", "further", "hindsight", "time-outs"],
)
def test_rows_are_the_same_across_wraps_cuts_and_resumes(depth, ending, size, options, monkeypatch):
    monkeypatch.setattr(module, "STEPS_AT_ONCE", 8)  # so that the frames wrap several times
    steps = stream(3, 100, depth, ending)
    whole, numbered = (build(steps, by_number=flag, **options) for flag in (False, True))
    for count, part in enumerate(steps.split(size, dim=1)):
        for replay, piece in (whole, 2), (numbered, size):  # they draw the same goals
            torch.manual_seed(count)
            for some in part.split(piece, dim=1):
                replay.store(some)
            if count == 5:
                replay.cut(3)
        if count % 9 == 0:
            state, numbered = numbered.state_dict(), build(steps, by_number=True, **options)
            numbered.load_state_dict(state)
        if count % 3 < 2:
            assert_same_rows(numbered, whole)


def test_transitions_in_any_order_and_another_number_of_envs_keep_their_frames(monkeypatch):
    monkeypatch.setattr(module, "STEPS_AT_ONCE", 8)
    steps, log = stream(3, 30, 3, 0.1), stream(1, 10, 3, 0.1, seed=1)
    shuffled = stream(2, 10, 3, 0.1, seed=2).flatten()[torch.randperm(20)]
    both = [build(steps, by_number=flag) for flag in (True, False)]
    for replay in both:
        replay.store(shuffled[None].set(("next", "done"), torch.ones(1, 20, 1).bool()))
        replay.store(log)
        replay.cut(1)
    for part in steps.split(2, dim=1):
        assert_same_rows(*both)
        for replay in both:
            replay.store(part)


def test_each_frame_is_kept_about_once():
    steps = stream(2, 500, 3, ending=0.02, side=32)
    replay = build(steps, by_number=True, capacity=1000, n_steps=3)
    for part in steps.split(25, dim=1):
        replay.store(part)
    saved = torch.utils._pytree.tree_leaves(replay.state_dict())
    kept = sum(value.untyped_storage().nbytes() for value in saved if torch.is_tensor(value))
    assert 1 < kept / (1000 * 32 * 32) < 1.15


def test_a_buffer_that_cannot_fit_is_refused_before_its_priorities_are_allocated(monkeypatch):
    monkeypatch.setattr("modularl_td3.memory.free_memory", lambda _: 2**26)
    monkeypatch.delattr("modularl_td3.replay.prioritized.SumTree")
    options = {"capacity": 10**6, "replay": "lap", "priority_alpha": 0.4}
    with pytest.raises(InputError, match="A replay buffer of 1,000,000 rows"):
        build(stream(1, 2, 1, 0), by_number=False, **options)


def test_frames_that_cannot_fit_are_refused_before_any_is_stored(monkeypatch):
    monkeypatch.setattr("modularl_td3.memory.free_memory", lambda _: 2**29)
    steps = stream(1, 2, 3, 0, side=84)
    build(steps, by_number=True, capacity=50_000)  # whole stacks would take 2.8 GB
    with pytest.raises(InputError, match=r"frames of 103,076 steps, needs .*0\.7 GiB.*buffer_size"):
        build(steps, by_number=True, capacity=100_000)


def test_sampling_frames_and_shifting_them_never_needs_the_host():
    example = flat(stream(1, 2, 3, 0)[0, 0])
    cameras = [Camera(IMAGE, "eye_rgb_frames")]
    frames = Frames(cameras, example, 10, torch.device("meta"))
    shift = RandomShift(
        Architecture(observations=(Entry(IMAGE, (16, 16), "uint8"),), frame_stack=3)
    )
    rows = TensorDict(Cameras(cameras, 1).numbered(example)).expand(4).to("meta")
    with StaysOnDevice():
        assert shift(frames.restore(rows))["next", "eye_rgb_frames"].shape == (4, 3, 16, 16)
