"""Postprocs keep apart the workers of a collector, in whatever order their batches come."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from modularl_td3 import Hindsight, NStep
from modularl_td3.replay import streams

LENGTH = 5


def steps(worker, start, count):
    """Two envs. A place is 100 times the trajectory's id, and the step in it."""
    time = torch.arange(start, start + count) + torch.tensor([[0], [2]])
    ids = (time // LENGTH) * 20 + 2 * worker + torch.tensor([[0], [1]])
    place, ends = (100.0 * ids + time % LENGTH)[..., None], (time % LENGTH == LENGTH - 1)[..., None]
    after = {"achieved_goal": place + 1, "desired_goal": 0 * place, "reward": 0 * place + 1}
    after |= {"done": ends, "truncated": ends, "terminated": ends & False}
    entries = {"place": place, "desired_goal": 0 * place, "collector": {"traj_ids": ids}}
    return TensorDict(entries | {"next": after}, batch_size=[2, count])


def through(make, batches, reload=False):
    postproc, rows = make(), []
    for batch in batches:
        rows.append(postproc(batch).reshape(-1))
        if reload:
            state, postproc = postproc.state_dict(), make()
            postproc.load_state_dict(state)
    rows.append(postproc(steps(9, 0, 1)).reshape(-1))
    return torch.cat([part for part in (*rows, postproc.flush().reshape(-1)) if len(part)])


def in_any_order(order, count):
    return [steps(one, count * order[:n].count(one), count) for n, one in enumerate(order)]


def assert_true_transitions(rows, batches):
    given = torch.cat([batch["place"].flatten() for batch in (*batches, steps(9, 0, 1))])
    assert sorted(rows["place"].flatten().tolist()) == sorted(given.tolist())
    assert torch.equal(rows["next", "achieved_goal"], rows["place"] + rows["steps_to_next_obs"])
    assert torch.equal(rows["next", "reward"], rows["steps_to_next_obs"].float())


ORDERS = st.lists(st.integers(0, 2), min_size=1, max_size=9)


@given(order=ORDERS, count=st.integers(1, 6), reload=st.booleans())
def test_n_step_rows_are_those_of_each_worker_alone(order, count, reload):
    batches = in_any_order(order, count)
    rows = through(lambda: NStep(3, 1.0), batches, reload)
    assert_true_transitions(rows, batches)
    seen = set(rows["place"].flatten().tolist())
    full = [sum(place + n in seen for n in range(3)) for place in rows["place"].flatten().tolist()]
    assert rows["steps_to_next_obs"].flatten().tolist() == full


@given(order=ORDERS, count=st.integers(1, 6), reload=st.booleans())
def test_a_hindsight_goal_is_from_later_in_the_same_episode(order, count, reload):
    batches = in_any_order(order, count)
    rows = through(lambda: Hindsight(lambda a, d, _: 0 * a + 1, goals=2), batches, reload)
    ahead = rows["desired_goal"] - rows["place"]
    assert ((ahead >= 1) & (ahead <= LENGTH)).all()
    assert len(rows) == 2 * (2 * count * len(order) + 2)


@pytest.mark.parametrize("end_to_end", [False, True])
def test_steps_that_never_go_on_come_out_truncated(end_to_end, monkeypatch):
    monkeypatch.setattr(streams, "MOST_WAITING", 2)
    batches = [steps(worker, 0, 2) for worker in range(6)]
    batches = [torch.cat(batches, dim=1)] if end_to_end else batches
    rows = through(lambda: NStep(3, 1.0), batches)
    assert_true_transitions(rows, batches)
    assert rows["next", "truncated"].all()
