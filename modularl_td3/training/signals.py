"""Lets a run reach the end of its batch before Ctrl-C or SIGTERM ends it."""

import signal
import threading
from typing import Any, Self


class DeferredSignals:
    """Holds back the first signal until the block ends. A second one takes effect at once.

    SIGINT then raises KeyboardInterrupt, and SIGTERM raises SystemExit, so that clean-ups run.
    """

    def __enter__(self) -> Self:
        self.received: int | None = None
        self._before: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received is not None and kind is None:
            raise _exception(self.received)

    def _handle(self, number: int, frame: object) -> None:
        if self.received is not None:
            raise _exception(number)
        self.received = number


def _exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
