import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from modularl_td3.capture import Captured, trace

pytestmark = pytest.mark.usefixtures("no_compiler")


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_threads_capture_as_one_after_the_other_beside_other_steps():
    call, layer = nn.Module.__call__, nn.Identity()
    counts = [torch.zeros(()) for _ in range(4)]

    def make(count, enabled=True):
        def step():
            for _ in range(20):
                layer(count).add_(1)
            return torch.rand((), dtype=torch.float64)

        return Captured(step, name="step", enabled=enabled)

    steps = [make(counts[0]), make(counts[1]), make(counts[2]), make(counts[3], enabled=False)]
    drawn = [steps[2]().item()]
    start = threading.Barrier(4)

    def work(step):
        start.wait()
        return [step().item() for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        drawn += [number for numbers in pool.map(work, steps) for number in numbers]
    assert [count.item() for count in counts] == [1000, 1000, 1020, 1000]
    assert [step.enabled for step in steps] == [True, True, True, False]
    torch.manual_seed(0)
    assert sorted(drawn) == sorted(torch.rand((), dtype=torch.float64).item() for _ in drawn)
    assert nn.Module.__call__ is call
    assert torch.compiler.is_compiling() is False


def test_code_in_another_thread_is_not_compiling_and_draws_no_number_twice():
    flags, drawn = [], []

    def step():
        noise = torch.rand(())
        flags.append(in_another_thread(lambda: bool(torch.compiler.is_compiling())))
        drawn.append(in_another_thread(lambda: torch.rand(()).item()))
        return noise

    drawn += [Captured(step, name="step")().item(), torch.rand(()).item()]
    assert flags == [False]
    assert len(set(drawn)) == 3


@pytest.mark.parametrize("fails", ["inside", "afterwards"])
def test_a_failed_trace_undoes_its_step(fails, monkeypatch):
    count = torch.zeros(())

    def step():
        count.add_(1)
        noise = torch.rand(())
        if fails == "inside" and torch.compiler.is_compiling():
            raise RuntimeError("cannot be traced")
        return noise

    monkeypatch.setattr(trace, "_tidy", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="cannot be traced|division by zero"):
        noise = Captured(step, name="step")()
    assert count == 1
    assert noise == torch.rand((), generator=torch.Generator().manual_seed(0))
