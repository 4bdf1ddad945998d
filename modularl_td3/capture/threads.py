"""Keeps a capture, which sets PyTorch's flags and takes a step back, apart from other threads."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident

_capture = threading.Lock()
_capturer: int | None = None
_running: list[int] = []  # a thread for each step under way
_waiting: set[int] = set()  # the threads that wait for `_capture`


def capturing() -> bool:
    """Whether this very thread is inside `alone`."""
    return _capturer == get_ident()


class _Stepping:
    """Marks a step. Steps run side by side, but wait for a capture. A class, as it is quicker."""

    def __enter__(self) -> None:
        _running.append(get_ident())  # first, so that a capture that starts now waits for us
        if _capture.locked() and not capturing():
            try:
                with _turn():
                    pass
            except BaseException:  # Ctrl-C
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        _running.remove(get_ident())


stepping = _Stepping()


@contextmanager
def alone() -> Iterator[None]:
    """Run the block while no other thread captures or takes a step."""
    global _capturer
    with _turn():
        while set(_running) - _waiting - {get_ident()}:
            time.sleep(0.001)
        _capturer = get_ident()
        try:
            yield
        finally:
            _capturer = None


@contextmanager
def _turn() -> Iterator[None]:
    _waiting.add(get_ident())
    try:
        with _capture:
            _waiting.remove(get_ident())
            yield
    finally:
        _waiting.discard(get_ident())
