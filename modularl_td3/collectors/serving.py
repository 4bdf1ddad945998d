"""What runs inside one worker, be it a child process or a Ray actor."""

import io
import pickle
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.collectors import BaseCollector

from modularl_td3.collectors.device import DeviceCollector
from modularl_td3.columns import Columns, flat
from modularl_td3.envs.gym import registry
from modularl_td3.envs.make import EnvSource, make_env
from modularl_td3.errors import InputError, RunError
from modularl_td3.generators import seed_everything
from modularl_td3.modules.exploration import Exploration


class WorkerSetup(NamedTuple):
    """All that a worker needs to build its collector."""

    env_source: EnvSource
    spec: EnvSpec | None  # of an id, as it is registered in the learner's process
    num_envs: int
    backend: str
    policy: nn.Module
    info_keys: tuple[str, ...]
    compile: bool


class Reply(NamedTuple):
    result: Any
    error: Exception | None
    warnings: list[str]


class Worker(BaseCollector):
    """The `collector_class` that TorchRL builds in each worker: a `DeviceCollector` on the CPU.

    TorchRL's own collector cannot save a simulator, and its weight updates replace every buffer.
    """

    _use_buffers = False  # TorchRL's worker loop reads it

    def __init__(self, *_: Any, worker_idx: int, **__: Any) -> None:
        super().__init__()
        torch.set_num_threads(1)
        self._index = worker_idx

    def serve(self, request: bytes) -> bytes:
        """Run one method. Errors and warnings go into the reply, to be shown by the learner."""
        result, error = None, None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default", UserWarning)
            try:
                method, arguments = pickle.loads(request)
                result = getattr(self, method)(*arguments)
            except (InputError, RunError) as explained:
                error = type(explained)(f"worker {self._index}: {explained}")
            except Exception:
                error = RunError(f"worker {self._index} failed.\n{traceback.format_exc()}")
        return pack(Reply(result, error, [str(warning.message) for warning in caught]))

    def build(self, setup: WorkerSetup, seed: int) -> dict[str, Any]:
        if setup.spec is not None:
            # This imports the env's module, which must not come later.
            with suppress(InputError):
                registry.find(str(setup.env_source))
            gym.registry[setup.spec.id] = setup.spec
        seed_everything(seed)
        env = make_env(setup.env_source, num_envs=setup.num_envs, backend=setup.backend, seed=seed)
        seed_everything(seed)  # an env may have seeded them as it was built
        self._collector = DeviceCollector(
            env,
            setup.policy,
            frames_per_batch=env.batch_size.numel(),
            info_keys=setup.info_keys,
            compile=setup.compile,
        )
        self._policy = setup.policy
        return self.state_dict()

    @torch.no_grad()
    def collect(
        self, frames: int, shared: dict[str, Tensor], info_was_taken: bool
    ) -> tuple[Columns, dict[str, Any]]:
        if info_was_taken:
            self._collector.take_info()
        own = shared_tensors(self._policy)
        for name, value in shared.items():
            own[name].copy_(value)
        batch = self._collector.collect(frames)
        self._collector.check_health()
        return flat(batch), self.state_dict()

    def lend(self, function: Any, seed: int) -> tuple[Any, dict[str, Any]]:
        return self._collector.lend(function or (lambda env: None), seed), self.state_dict()

    def resume(self, state: dict[str, Any], seed: int) -> dict[str, Any]:
        seed_everything(seed)
        if state["env"] is None:
            self.set_seed(seed)
        self.load_state_dict(state)
        return self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        state, shared = self._collector.state_dict(), shared_tensors(self._policy)
        policy = {name: value for name, value in state["policy"].items() if name not in shared}
        return state | {"policy": policy, "rng": torch.get_rng_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        policy = self._policy.state_dict() | state_dict["policy"]
        self._collector.load_state_dict(state_dict | {"policy": policy})
        torch.set_rng_state(state_dict["rng"])

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        return self._collector.set_seed(seed, static_seed)

    def iterator(self) -> Iterator[TensorDictBase]:
        yield from self._collector

    def shutdown(self, *_: Any, **__: Any) -> None:
        if hasattr(self, "_collector"):
            self._collector.shutdown()


def shared_tensors(policy: nn.Module) -> dict[str, Tensor]:
    """The policy's tensors that the learner dictates: its weights, and the counts of steps."""
    layers = policy.named_modules(remove_duplicate=False)
    counts = {
        f"{name}.env_steps": one.env_steps for name, one in layers if isinstance(one, Exploration)
    }
    weights = policy.named_parameters(remove_duplicate=False)
    return dict([*weights, *policy.named_buffers(remove_duplicate=False)]) | counts


def pack(message: Any) -> bytes:
    """Pickle anything, lambdas too. Columns arrive as CPU copies."""
    file = io.BytesIO()
    _Pickler(file).dump(message)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # Torch's own way is slower, keeps the device, and sends the whole storage of a view.
        if type(obj) is Tensor and obj.dtype != torch.bfloat16:  # which NumPy lacks
            return torch.tensor, (obj.numpy(force=True),)
        return super().reducer_override(obj)
