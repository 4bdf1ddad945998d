"""Collection in Ray actors, on TorchRL's `RayCollector`."""

import time
from contextlib import ExitStack
from typing import Any

from torch import nn

from modularl_td3.collectors.pool import WorkerPool
from modularl_td3.collectors.ray_session import ray_session
from modularl_td3.collectors.serving import Worker
from modularl_td3.envs.make import EnvSource, make_env
from modularl_td3.errors import InputError, RunError

SECONDS_TO_CLOSE = 3
SECONDS_FOR_CPUS = 5  # those of a run that just ended take a moment to come free


class RayWorkerCollector(WorkerPool):
    """Collects in Ray actors of one CPU each. `WorkerPool` describes the other arguments.

    Args:
        address: A cluster's HOST:PORT, or "local" for a private Ray that ends with the collector.
    """

    def __init__(
        self, env_source: EnvSource, policy: nn.Module, *, address: str = "local", **options: Any
    ) -> None:
        self.address = address
        super().__init__(env_source, policy, **options)

    def _start(self) -> None:
        with ExitStack() as cleanup:
            self._ray = cleanup.enter_context(ray_session(self.address, cpus=self.workers))
            self._wait_for_cpus()
            from torchrl.collectors.distributed import RayCollector  # it imports Ray

            self._torchrl = RayCollector(
                [make_env] * self.workers,  # unused: a Worker builds what its setup says
                nn.Identity(),
                collector_class=Worker,
                frames_per_batch=self.frames_per_batch,
                sync=True,
                remote_configs={"num_cpus": 1},
                weight_sync_schemes={},
            )
            cleanup.callback(self._torchrl.shutdown)
            self._cleanup = cleanup.pop_all()

    def _exchange(self, requests: list[bytes]) -> list[bytes]:
        actors = zip(self._torchrl.remote_collectors, requests, strict=True)
        calls = pending = [actor.serve.remote(request) for actor, request in actors]
        replies = {}
        while pending:  # in the order of arrival, so that a slow worker cannot hide a dead one
            [call], pending = self._ray.wait(pending)
            try:
                replies[call] = self._ray.get(call)
            except self._ray.exceptions.RayError as error:
                raise RunError(f"worker {calls.index(call)} was lost. Ray says: {error}") from None
        return [replies[call] for call in calls]

    def _stop(self) -> None:
        with self._cleanup:  # TorchRL kills its actors, so they close their environments first
            calls = [actor.shutdown.remote() for actor in self._torchrl.remote_collectors]
            self._ray.wait(calls, num_returns=len(calls), timeout=SECONDS_TO_CLOSE)

    def _wait_for_cpus(self) -> None:
        """Ray would leave actors that do not fit waiting for ever."""
        deadline = time.monotonic() + SECONDS_FOR_CPUS
        while (free := self._ray.available_resources().get("CPU", 0)) < self.workers:
            if time.monotonic() > deadline:
                raise InputError(
                    f"workers is {self.workers}, but Ray at {self.address} has {free:g} free CPUs. "
                    "Use fewer workers, or add nodes."
                )
            time.sleep(0.1)
