import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from modularl_td3 import InputError
from tests.replay.streams import make_replay


def stream(*envs):
    """In an env's text, . goes on, x terminates and t times out. Each reward is 1."""
    step = torch.arange(len(envs) * len(envs[0])).float().reshape(len(envs), -1, 1)
    x, t = (torch.tensor([[c == end for c in env] for env in envs])[..., None] for end in "xt")
    after = {"step": (step + 1).masked_fill(t, torch.nan), "reward": torch.ones_like(step)}
    flags = {"terminated": x, "truncated": t, "done": x | t}
    return TensorDict(step=step, next=after | flags, batch_size=step.shape[:2])


def stored(steps, n_steps=1, length=1):
    """Every batch goes to a new replay, which takes over the state."""
    options = {"drop_time_outs": True}
    state = None
    for batch in steps.split(length, dim=1):
        replay = make_replay(steps[0, 0], n_steps=n_steps, **options)
        if state:
            replay.load_state_dict(state)
        replay.store(batch)
        state = replay.state_dict()
    replay.cut(len(steps))
    return replay.main[:].apply(torch.flatten)


def test_windows_end_before_the_time_out_and_bootstrap():
    rows = stored(stream("...t.x"), n_steps=3)
    assert rows["step"].tolist() == [0, 1, 2, 2, 4, 5]
    assert rows["next", "step"].tolist() == [3, 3, 3, 3, 6, 6]
    assert rows["next", "reward"].tolist() == [1.75, 1.5, 1, 1, 1.5, 1]
    assert rows["next", "terminated"].tolist() == [0, 0, 0, 0, 1, 1]


@given(
    st.lists(st.text("..xt", min_size=6, max_size=6), max_size=2),
    st.integers(1, 3),
    st.integers(1, 4),
)
def test_the_rows_are_all_the_true_steps_and_no_others(envs, n_steps, length):
    steps = stream("..t..t", *envs)
    rows = stored(steps, n_steps, length)
    assert set(rows["step"].tolist()) == set(steps["step"][~steps["next", "truncated"]].tolist())
    assert rows["next", "step"].equal(rows["step"] + rows.get("steps_to_next_obs", 1))


def test_nothing_but_time_outs_is_named():
    with pytest.raises(InputError, match="nothing to learn"):
        stored(stream("tt"))


def test_only_the_first_batch_reads_the_host():
    steps = stream("..t.")
    options = {"drop_time_outs": True}
    first = make_replay(steps[0, 0], **options)
    first.store(steps[:, :1])
    replay = make_replay(steps[0, 0], device="meta", **options)
    replay.load_state_dict(first.state_dict())
    replay.store(steps[:, 1:].to("meta"))  # which has no values to read
    assert len(replay.main) == 3
