from hypothesis import given
from hypothesis import strategies as st

from modularl_td3.capture.cpu.schedule import ALWAYS_DIVIDED, Size, schedule

LANES = st.none() | st.floats(0, 1, exclude_max=True)
SIZES = st.builds(Size, st.integers(1, 200), st.sampled_from([1, 64]), st.integers(1, 2**24), LANES)


@given(st.lists(SIZES, min_size=1, max_size=30), st.integers(2, 5), st.randoms())
def test_each_task_runs_once_after_all_that_it_needs(sizes, threads, choose):
    waits = [choose.sample(range(n), choose.randint(0, min(n, 3))) for n in range(len(sizes))]
    *parts, last = schedule(sizes, waits, threads)
    for step, size in enumerate(sizes):
        own = [part for part in parts if part.step == step]
        assert [task for part in own for task in range(part.begin, part.end)] == [
            *range(size.tasks)
        ]
        assert not any(part.begin % size.grain for part in own)
    for place, part in enumerate(parts):
        needed = {n for n, other in enumerate(parts) if other.step in waits[part.step]}
        assert set(part.waits) == needed and max(needed, default=-1) < place
    assert {n for part in (*parts, last) for n in part.waits} == set(range(len(parts)))


def test_two_chains_get_a_thread_each_and_a_lone_step_gets_both():
    sizes = [Size(2, 1, ALWAYS_DIVIDED // 4)] * 5
    *parts, _ = schedule(sizes, [[], [0], [], [2], [1, 3]], 2)
    assert sorted((part.step, part.thread) for part in parts) == [
        *[(0, 0), (1, 0), (2, 1), (3, 1)],
        *[(4, 0), (4, 1)],
    ]
