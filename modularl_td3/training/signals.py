"""Lets a run reach the end of its batch before Ctrl-C or SIGTERM ends it."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any, NoReturn, Self

from modularl_td3 import console

STDERR = 2


class DeferredSignals:
    """Holds back the first signal until the block ends. A second one takes effect at once.

    So does the first, if the batch needs a compilation: to finish it uncompiled would give other
    bits than a run that was never stopped.

    SIGINT then raises KeyboardInterrupt, and SIGTERM raises SystemExit, so that clean-ups run.
    """

    def __enter__(self) -> Self:
        self.received: int | None = None
        self.is_urgent = False  # a second signal has come
        self._before: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                self._before[number] = signal.signal(number, self._handle)
            console.before_tasks.append(self._refuse_task)
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._before:
            console.before_tasks.remove(self._refuse_task)
        if self.received is not None and kind is None:
            raise _exception(self.received)

    def _handle(self, number: int, frame: object) -> None:
        if self.received is not None:
            self.is_urgent = True
            raise _exception(number)
        self.received = number
        if console.is_working():
            _stop_compiling(number)
        _say("Stopping at the end of this batch. Press Ctrl-C again to stop now, without saving.")

    def _refuse_task(self) -> None:
        if self.received is not None and threading.current_thread() is threading.main_thread():
            _stop_compiling(self.received)


def _stop_compiling(number: int) -> NoReturn:
    _say("Stopped without compiling. The run can be resumed from its last checkpoint.")
    raise _exception(number)


def _say(line: str) -> None:
    """Unbuffered, since the signal may have come in the middle of a print."""
    if console.console.quiet:
        return
    with suppress(OSError):
        os.write(STDERR, f"\n{line}\n".encode())


def _exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
