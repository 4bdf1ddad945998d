from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modularl_td3.errors import InputError
from modularl_td3.replay.schedule import UpdateSchedule


def test_bursts():
    due = {step: UpdateSchedule(10, every=20).due(step - 1, step) for step in range(1, 60)}
    assert {step: count for step, count in due.items() if count} == {20: 10, 40: 10}


@pytest.mark.parametrize(
    ("updates", "every", "total"),
    [(1, 1, 300), (0.29, 1, 87), (1 / 3, 1, 100), (10, 20, 150), (2.5, 7, 105), (0, 1, 0)],
)
@given(cuts=st.lists(st.integers(0, 300)))
def test_totals_do_not_depend_on_cuts(updates, every, total, cuts):
    schedule = UpdateSchedule(updates, every)
    assert sum(schedule.due(*span) for span in pairwise([0, *sorted(cuts), 300])) == total


@pytest.mark.parametrize(("updates", "every"), [(-1, 1), (float("nan"), 1), (1, 0), (1, 0.5)])
def test_refuses_bad_settings(updates, every):
    with pytest.raises(InputError):
        UpdateSchedule(updates, every)
