"""Starting child processes, and saying how one ended."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker

SIGKILL = 9  # Windows has no such name


@contextmanager
def signals_held_back(*signals: int) -> Iterator[None]:
    """Children inherit the mask, which shields them while they import. Windows has no masks."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # its start would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def fate(exit_code: int) -> str:
    if exit_code == -SIGKILL:
        return "was killed, perhaps because the machine ran out of memory"
    if exit_code < 0:
        return f"died of signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with code {exit_code}"
