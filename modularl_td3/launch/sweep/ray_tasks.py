"""Runs jobs as Ray tasks. Their progress comes through an actor on the sweep's own node."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from modularl_td3.collectors.ray_session import ray_session
from modularl_td3.errors import InputError, RunError
from modularl_td3.launch.sweep.job import Ended, Event, Job, work

Resources = dict[str, int]


class RayTasks:
    """`needs` has the CPUs and GPUs of each run. A private Ray gets `cpus` in all."""

    attempts = 4

    def __init__(self, address: str, needs: dict[str, Resources], cpus: int) -> None:
        self._needs = needs
        self._running: dict[Any, str] = {}
        with ExitStack() as cleanup:
            ray = self._ray = cleanup.enter_context(ray_session(address, cpus=cpus))
            self._check_resources(address)
            here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=False
            )
            self._mailbox = ray.remote(num_cpus=0, scheduling_strategy=here)(_Mailbox).remote()
            cleanup.callback(ray.kill, self._mailbox)
            # One call a worker, so that no run leaves a trace in another. The sweep retries.
            self._task = ray.remote(max_calls=1, max_retries=0)(_serve)
            self._cleanup = cleanup.pop_all()

    def start(self, job: Job) -> None:
        needs = self._needs[job.name]
        task = self._task.options(name=job.name, num_cpus=needs["CPU"], num_gpus=needs["GPU"])
        self._running[task.remote(job, self._mailbox)] = job.name

    def events(self, seconds: float) -> Iterator[tuple[str, Event]]:
        ray = self._ray
        done, _ = ray.wait(list(self._running), timeout=seconds)
        yield from self._ask(self._mailbox.take)
        for call in done:
            name = self._running.pop(call)
            try:
                ended = ray.get(call)
            except ray.exceptions.TaskCancelledError:
                ended = Ended("stopped")
            except ray.exceptions.RayTaskError as error:  # it could not even begin
                ended = Ended("failed", str(error))
            except ray.exceptions.RayError as error:
                ended = Ended("lost", f"Its Ray worker was lost ({type(error).__name__}).")
            yield name, ended

    def stop(self) -> None:
        """Tasks under way save. The others would each start a worker only to learn of the stop."""
        started = self._ask(self._mailbox.stop)
        for call, name in self._running.items():
            if name not in started:
                self._ray.cancel(call)

    def close(self) -> None:
        with self._cleanup:
            for call in self._running:
                self._ray.cancel(call, force=True)

    def _ask(self, method: Any) -> Any:
        try:
            return self._ray.get(method.remote())
        except self._ray.exceptions.RayError as error:
            raise RunError(
                f"The sweep has lost Ray. Run it again to finish it. Ray says: {error}"
            ) from None

    def _check_resources(self, address: str) -> None:
        """Ray lets a task that fits no node wait for ever, without a word."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        for needs in self._needs.values():
            if not any(all(node.get(kind, 0) >= n for kind, n in needs.items()) for node in nodes):
                fault = f"No node of Ray at {address} has a run's {needs['CPU']} CPUs"
                fault += " and a GPU" if needs["GPU"] else ""
                if address == "local":
                    raise InputError(f"{fault}. Leave out ray_address.")
                warnings.warn(f"{fault}. The sweep waits for one to join.", stacklevel=1)
                return


class _Mailbox:
    def __init__(self) -> None:
        self._events: list[tuple[str, Event]] = []
        self._started: set[str] = set()
        self._is_stopping = False

    def post(self, name: str, event: Event) -> None:
        self._events.append((name, event))

    def should_stop(self, name: str) -> bool:
        self._started.add(name)
        return self._is_stopping

    def take(self) -> list[tuple[str, Event]]:
        events, self._events = self._events, []
        return events

    def stop(self) -> set[str]:
        self._is_stopping = True
        return self._started


class _Mail:
    def __init__(self, name: str, mailbox: Any) -> None:
        self._name, self._mailbox = name, mailbox

    def send(self, event: Event) -> None:
        self._mailbox.post.remote(self._name, event)

    def should_stop(self) -> bool:
        import ray

        try:
            # In `ray.get`, a task lends its CPUs out, and Ray would start another run on them.
            return self._mailbox.should_stop.remote(self._name).future().result()
        except ray.exceptions.RayError:  # the sweep is gone
            return True


def _serve(job: Job, mailbox: Any) -> Ended:
    line = _Mail(job.name, mailbox)
    if line.should_stop():
        return Ended("stopped")
    ended = work(job, line)
    line.should_stop()  # calls are served in order, so all that was sent has then arrived
    return ended
