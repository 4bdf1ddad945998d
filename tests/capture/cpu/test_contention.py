import pytest

from modularl_td3.capture.cpu import contention


@pytest.fixture
def run(monkeypatch):
    """Make calls on a clock of our own, on which one thread takes 1 ms. Return their time."""
    choice, clock = contention.ThreadChoice(), [0.0]
    monkeypatch.setattr(contention, "perf_counter", lambda: clock[0])

    def run(team_times):
        start = clock[0]
        for team in team_times:
            threads = choice.start(2)
            clock[0] += 1e-3 if threads == 1 else team
            choice.stop(threads)
        return clock[0] - start

    return run


def test_a_team_that_wins_on_average_is_kept_through_short_stalls(run):
    times = ([0.6e-3] * 99 + [20e-3]) * 100
    assert run(times) == pytest.approx(sum(times), rel=0.01)


def test_one_thread_takes_over_while_the_cores_are_busy(run):
    assert run([8e-3] * 10_000) < 10.5
    assert run([0.6e-3] * 10_000) < 6.5
    assert run([8e-3] * 10_000) < 10.5
