import signal

import psutil
import pytest
import torch

from modularl_td3.capture import Captured
from modularl_td3.training.signals import DeferredSignals

SIGNALS = [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]


@pytest.fixture
def slow_compiler(tmp_path, monkeypatch):
    """It notes that it was started, signals this process as the user would, and never ends."""

    def install(number):
        script, started = tmp_path / "compiler", tmp_path / "started"
        script.write_text(
            '#!/bin/sh\n[ "$1" = --version ] && exit\n'
            f"sleep 60 & echo $$ $! >> {started}\n"
            f"mkdir {tmp_path / 'first'} && sleep 0.3 && kill -{int(number)} $PPID\nwait\n"
        )
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        return started

    return install


def test_the_first_signal_is_answered_at_once_and_takes_effect_at_the_end(capfd):
    said = None
    with pytest.raises(KeyboardInterrupt), DeferredSignals():
        signal.raise_signal(signal.SIGINT)
        said = capfd.readouterr().err
    assert said.strip().startswith("Stopping at the end of this batch")


@pytest.mark.parametrize(("number", "stop"), SIGNALS)
def test_a_signal_ends_a_compilation_and_its_processes(number, stop, slow_compiler, capfd):
    started, state = slow_compiler(number), torch.zeros(1)
    with pytest.raises(stop), DeferredSignals():
        Captured(lambda: state.add_(1), name="step")()
    assert capfd.readouterr().err.count("Stopped without compiling") == 1
    assert state == 0
    assert not list((started.parent / "modularl_td3").iterdir())
    processes = [p for p in psutil.process_iter() if str(p.pid) in started.read_text().split()]
    _, left = psutil.wait_procs(processes, timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


@pytest.mark.parametrize(("number", "stop"), SIGNALS)
def test_no_compilation_starts_after_a_signal(number, stop, slow_compiler):
    started = slow_compiler(number)
    with pytest.raises(stop), DeferredSignals():
        signal.raise_signal(number)
        Captured(torch.neg, name="step")(torch.ones(1))
    assert not started.exists()
