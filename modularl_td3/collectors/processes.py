"""Collection in child processes, on TorchRL's `MultiSyncCollector`."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import connection

import psutil
import torch
from torchrl.collectors import MultiSyncCollector

from modularl_td3.children import fate, signals_held_back, with_variables
from modularl_td3.collectors.pool import WorkerPool
from modularl_td3.collectors.serving import Worker
from modularl_td3.envs.make import make_env
from modularl_td3.errors import InputError, RunError
from modularl_td3.internals.multiprocessing import is_importing_main

SECONDS_TO_CLOSE = 4


class WorkerCollector(WorkerPool):
    """Collects in processes on this machine. `WorkerPool` describes the arguments."""

    def _start(self) -> None:
        exit_if_imported_by_worker()
        one_thread = with_variables(OMP_NUM_THREADS="1")
        try:
            with one_thread, _thread_count_kept(), signals_held_back(signal.SIGINT):
                self._torchrl = MultiSyncCollector(
                    [make_env] * self.workers,  # unused: a Worker builds what its setup says
                    collector_class=Worker,
                    frames_per_batch=self.frames_per_batch,
                    init_fn=_follow_the_learner,
                )
        except RuntimeError as error:
            if not isinstance(error.__cause__, EOFError):
                raise
            raise InputError(
                "a worker ended as it started. Each worker imports your script, so the script "
                'must be a file that starts training under `if __name__ == "__main__":`.'
            ) from None

    def _exchange(self, requests: list[bytes]) -> list[bytes]:
        try:
            return self._torchrl.map_fn("serve", [(request,) for request in requests])
        except (EOFError, OSError, RuntimeError, ValueError):  # by where TorchRL meets the death
            if (death := self._death()) is None:
                raise
            raise RunError(death) from None

    def _death(self) -> str | None:
        # TorchRL may have gone on to end the others with SIGTERM, and to close their handles.
        processes = {i: p for i, p in enumerate(self._torchrl.procs) if _is_open(p)}
        ended = connection.wait([p.sentinel for p in processes.values()], SECONDS_TO_CLOSE)
        dead = [index for index, process in processes.items() if process.sentinel in ended]
        if not dead:
            return None
        for index in dead:
            processes[index].join()
        first = min(dead, key=lambda index: processes[index].exitcode == -signal.SIGTERM)
        process = processes[first]
        return f"worker {first} (process {process.pid}) {fate(process.exitcode)}."

    def _stop(self) -> None:
        with _thread_count_kept():
            self._torchrl.shutdown(timeout=SECONDS_TO_CLOSE)


def exit_if_imported_by_worker() -> None:
    """Quietly end a starting worker whose import of an unguarded script would train again."""
    if is_importing_main():
        raise SystemExit(1)


def _is_open(process: multiprocessing.Process) -> bool:
    try:
        return process.pid is not None
    except ValueError:  # it has been closed
        return False


def _follow_the_learner() -> None:
    """Leave it to the learner when to stop, but never outlive it."""
    if hasattr(os, "setpgid"):  # Windows has no such groups
        os.setpgid(0, 0)  # signals to the learner's group no longer reach this worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    if hasattr(os, "killpg"):
        os.killpg(os.getpid(), signal.SIGKILL)  # the group holds what the environments started
    for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def _thread_count_kept() -> Iterator[None]:
    """TorchRL takes a thread from the learner per worker, but here they never run at once."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
