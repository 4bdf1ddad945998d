"""The learner's side of collection in several workers, whatever starts them."""

import atexit
import pickle
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

from modularl_td3 import checks
from modularl_td3.collectors.serving import WorkerSetup, pack, shared_tensors
from modularl_td3.devices import resolve_device
from modularl_td3.envs.gym import registry
from modularl_td3.envs.info import InfoMeans
from modularl_td3.envs.make import EnvSource, bind_env
from modularl_td3.errors import InputError, RunError
from modularl_td3.modules.exploration import Exploration


class WorkerPool(ABC):
    """Collects [env, time] batches from workers that act in step with the learner.

    Each worker returns its state with every batch, so `state_dict` never has to ask one. It is
    exact even after a worker died.

    Args:
        env_source: What `make_env` takes. Each worker builds its own environments, on the CPU.
        policy: A TensorDict module. Each worker runs a copy, in eval mode with exploration on.
            Before every batch the copies get its parameters and buffers. Its `env_steps` counters
            follow the total of all workers.
        workers: How many. Worker 0's environments are a batch's first rows.
        envs_per_worker: `make_env`'s `num_envs`.
        frames_per_batch: Steps per batch, summed over all environments.
        backend: As in `make_env`.
        seed: Every worker's env seeds and random numbers derive from it. None takes entropy.
        device: Where batches arrive.
        info_keys: As in `DeviceCollector`.
        compile: False runs plain eager PyTorch in the workers.
    """

    def __init__(
        self,
        env_source: EnvSource,
        policy: nn.Module,
        *,
        workers: int,
        envs_per_worker: int = 1,
        frames_per_batch: int,
        backend: str = "auto",
        seed: int | None = None,
        device: torch.device | str = "cpu",
        info_keys: Sequence[str] = (),
        compile: bool = True,
    ) -> None:
        checks.count("workers", workers, least=1)
        checks.count("envs_per_worker", envs_per_worker, least=1)
        if seed is not None:
            checks.count("seed", seed, least=0)
        if not isinstance(policy, nn.Module):
            raise InputError(f"policy is {policy!r}, but must be a TensorDict module.")
        self.policy = policy
        self.workers = workers
        self.num_envs = workers * envs_per_worker
        self._check_frames(frames_per_batch, "frames_per_batch")
        self.frames_per_batch = frames_per_batch
        self.device = resolve_device(device)
        self._seed = seed
        self._frames = 0
        self._info_was_taken = False  # from the workers' states, which they hear of with a request
        self._warned: set[str] = set()
        env_source = bind_env(env_source, None)
        spec = registry.find(env_source) if isinstance(env_source, str) else None
        setup = WorkerSetup(
            env_source, spec, envs_per_worker, backend, policy, tuple(info_keys), compile
        )
        try:
            requests = [pack(("build", (setup, seed))) for seed in self._worker_seeds()]
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"the env function or the policy cannot be sent to workers ({error}). "
                "Create that object inside the env function."
            ) from error
        self._start()
        self._running = True
        atexit.register(self.shutdown)  # or Python would wait for the workers for ever
        self._states = self._ask(requests)
        # A function that returns a whole batch of environments decides their number.
        self.num_envs = sum(len(state["traj_ids"]) for state in self._states)

    def collect(self, frames: int | None = None) -> TensorDict:
        """Send the current weights, and return the next batch: by default `frames_per_batch`."""
        frames = self.frames_per_batch if frames is None else frames
        self._check_frames(frames, "frames")
        shared = shared_tensors(self.policy)
        request = pack(("collect", (frames // self.workers, shared, self._info_was_taken)))
        parts, self._states = zip(*self._ask([request] * self.workers), strict=True)
        self._frames += frames
        self._info_was_taken = False
        for module in self.policy.modules():
            if isinstance(module, Exploration):
                module.env_steps.add_(frames)
        for index, part in enumerate(parts):
            part["collector", "traj_ids"].mul_(self.workers).add_(index)  # unique over workers
        return TensorDict(
            {key: torch.cat([part[key] for part in parts]) for key in parts[0]},
            batch_size=(self.num_envs, frames // self.num_envs),
            device=self.device,
            names=[None, "time"],
        )

    def lend(self, function: Callable[[Any], Any], seed: int) -> Any:
        """Call a function with the first worker's env. All workers then start new episodes."""
        seeds = (np.random.SeedSequence(seed).generate_state(self.workers) >> 1).tolist()
        requests = [pack(("lend", (None if i else function, one))) for i, one in enumerate(seeds)]
        results, states = zip(*self._ask(requests), strict=True)
        pairs = zip(states, self._states, strict=True)  # a worker hears later that info was taken
        self._states = [state | {"info": before["info"]} for state, before in pairs]
        return results[0]

    def take_info(self) -> dict[str, float]:
        """Return the mean of each number in the steps' info since the last call, as info/<key>."""
        means = InfoMeans()
        for state in self._states:
            means.merge(state["info"])
        self._states = [
            state | {"info": {name: [0.0, 0] for name in state["info"]}} for state in self._states
        ]
        self._info_was_taken = True
        return means.take()

    @property
    def restorable(self) -> bool:
        """False if the envs' state cannot be saved, so that `load_state_dict` has to reset them."""
        return all(state["env"] is not None for state in self._states)

    def state_dict(self) -> dict[str, Any]:
        """The state after the last whole batch, as nested dicts of tensors and primitives."""
        shared = shared_tensors(self.policy)
        return {
            "frames": self._frames,
            "policy": {name: tensor.detach().clone() for name, tensor in shared.items()},
            "workers": {str(index): state for index, state in enumerate(self._states)},
        }

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict.get("workers", {})
        if len(saved) != self.workers:
            raise InputError(
                f"the collector's state is of {len(saved)} workers, but this one has "
                f"{self.workers}. Use the saved number of workers."
            )
        self._frames, self._info_was_taken = state_dict["frames"], False
        for name, tensor in shared_tensors(self.policy).items():
            tensor.copy_(state_dict["policy"][name])
        seeds = enumerate(self._worker_seeds())
        self._states = self._ask([pack(("resume", (saved[str(i)], seed))) for i, seed in seeds])

    def check_health(self) -> None:  # noqa: B027
        """Nothing is left to check: `collect` has raised if a simulation broke."""

    def shutdown(self) -> None:
        """Close the environments and end the workers. `state_dict` still works afterwards."""
        if self._running:
            self._running = False
            atexit.unregister(self.shutdown)
            self._stop()

    @abstractmethod
    def _start(self) -> None:
        """Start the workers, or raise and leave nothing running."""

    @abstractmethod
    def _exchange(self, requests: list[bytes]) -> list[bytes]:
        """Have each worker serve its request, or raise `RunError` as soon as one is dead."""

    @abstractmethod
    def _stop(self) -> None:
        """End every worker within seconds, even one that hangs."""

    def _ask(self, requests: list[bytes]) -> Sequence[Any]:
        if not self._running:
            raise RunError("the workers have ended. Load this collector's state into a new one.")
        try:
            replies = [pickle.loads(reply) for reply in self._exchange(requests)]
            for reply in replies:
                if reply.error is not None:
                    raise reply.error
        except BaseException:
            self.shutdown()  # the workers are out of step with each other now
            raise
        for message in (message for reply in replies for message in reply.warnings):
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, stacklevel=3)
        return [reply.result for reply in replies]

    def _worker_seeds(self) -> list[int]:
        """They depend on the step count, so a resume never replays the run's first episodes."""
        sequence = np.random.SeedSequence(self._seed, spawn_key=(self._frames,))
        # 31 bits, so that seed + row still fits simulators that take 32.
        return (sequence.generate_state(self.workers) >> 1).tolist()

    def _check_frames(self, frames: int, name: str) -> None:
        if checks.count(name, frames, least=1) % self.num_envs:
            raise InputError(
                f"{name} is {frames!r}, but must be a positive multiple of the {self.num_envs} "
                f"environments that the {self.workers} workers have in all."
            )
