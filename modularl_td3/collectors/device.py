"""A collector whose steps are compiled and stay on the environment's device."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, unravel_key
from torch import nn
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase

from modularl_td3 import checks
from modularl_td3.collectors.acting import Policy, hidden_keys
from modularl_td3.collectors.rollouts.arrays import ArrayRollout
from modularl_td3.collectors.rollouts.base import number_new_episodes
from modularl_td3.collectors.rollouts.choice import make_rollout
from modularl_td3.columns import flat
from modularl_td3.envs.base import BatchedEnv
from modularl_td3.envs.info import InfoMeans, missing_info
from modularl_td3.envs.simulators.adapter import SimulatorEnv
from modularl_td3.envs.tensor_env import TensorEnv
from modularl_td3.envs.torchrl_envs import with_is_init
from modularl_td3.errors import InputError
from modularl_td3.generators import OwnGenerators, generators_kept


class DeviceCollector(BaseCollector):
    """Collects [env, time] batches like TorchRL's `Collector`, without its cost per step.

    On a tensor environment the policy, the step and the reset are one compiled call with no
    GPU synchronisation. On any other environment the policy alone is compiled.

    Args:
        env: A TorchRL environment, best one from `make_env`. It is reset here.
        policy: A TensorDict module on the env's device. It is used in place, not copied, and runs
            without gradients, in eval mode and with exploration on.
        frames_per_batch: Steps per batch, summed over environments.
        total_frames: Where iteration stops, rounded up to a step of every env. -1: never.
        info_keys: Numbers of the env's info to put into the batches, as ("next", "info", key).
        compile: False runs plain eager PyTorch.

    >>> from tensordict.nn import TensorDictModule
    >>> from modularl_td3 import make_env
    >>> policy = TensorDictModule(nn.Linear(3, 1), in_keys=["observation"], out_keys=["action"])
    >>> env = make_env("Pendulum-v1", num_envs=4, seed=0)
    >>> collector = DeviceCollector(env, policy, frames_per_batch=40, compile=False)
    >>> collector.next()["next", "reward"].shape
    torch.Size([4, 10, 1])
    """

    init_random_frames = 0  # TorchRL's Trainer reads it
    unfinished: TensorDictBase | None = None  # the steps before the fault, if `collect` raised

    def __init__(
        self,
        env: EnvBase,
        policy: Policy,
        *,
        frames_per_batch: int,
        total_frames: int = -1,
        info_keys: Sequence[str] = (),
        compile: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(env, EnvBase):
            raise InputError(f"env is a {type(env).__name__}, not a TorchRL env. Use make_env.")
        if not callable(policy):
            raise InputError(f"policy is {policy!r}, but must be a TensorDict module.")
        if isinstance(policy, nn.Module) and not hasattr(policy, "in_keys"):
            raise InputError(
                f"policy is a {type(policy).__name__}, which has no in_keys. "
                "Wrap it in tensordict.nn.TensorDictModule(policy, ['observation'], ['action'])."
            )
        if total_frames != -1:
            checks.count("total_frames", total_frames, least=1)
        remembers = "is_init" in getattr(policy, "in_keys", ()) or hidden_keys(policy)
        self.env = with_is_init(env) if remembers else env
        self.policy = policy
        self.num_envs = env.batch_size.numel()
        steps = self._steps_for(frames_per_batch, "frames_per_batch")
        self.frames_per_batch = self.requested_frames_per_batch = frames_per_batch
        self.total_frames = total_frames
        self._frames = 0
        self._traj_ids = torch.arange(self.num_envs, device=env.device)
        self._rollout = make_rollout(
            self.env, policy, self._traj_ids, usual_steps=steps, compile=compile
        )
        self.reset()
        means = getattr(self.env, "info_means", None)  # a TransformedEnv hands this on to its base
        self._info = means if isinstance(means, InfoMeans) else InfoMeans()
        self._info_keys, self._has_info = tuple(info_keys), self._info is means

    @torch.no_grad()
    def collect(self, frames: int) -> TensorDictBase:
        """Return one batch of any multiple of `num_envs` frames. A new size compiles nothing."""
        steps = self._steps_for(frames, "frames")
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        rows = self.num_envs if self._info_keys else 0
        with (
            self._info.recording(rows) as recorded,
            self._rollout.env_generators.numpy_and_python(),
        ):
            batch = self._rollout.run(steps)
        failure, self._rollout.failure, self.unfinished = self._rollout.failure, None, None
        if failure is not None and 0 in batch.shape:
            raise failure
        for name in self._info_keys:
            # Any other TorchRL env has its info among its entries.
            found = (
                recorded.column(name, batch.shape[-1])
                if self._has_info
                else _entry(batch["next"], name)
            )
            batch["next", "info", name] = found.to(self._traj_ids.device).reshape(*batch.shape, 1)
        if isinstance(self.env, TensorEnv) and self._traj_ids.is_cpu:
            self.env.check_health()  # its compiled step can only take note of a fault
        self._frames += batch.numel()
        if failure is not None:
            self.unfinished = batch
            raise failure
        if self.post_collect_hook is not None:
            self.post_collect_hook(batch)
        return batch

    def iterator(self) -> Iterator[TensorDictBase]:
        while self.total_frames == -1 or self._frames < self.total_frames:
            frames = self.frames_per_batch
            if self.total_frames != -1:
                left = self.total_frames - self._frames
                frames = min(frames, left + -left % self.num_envs)
            yield self.collect(frames)

    @torch.no_grad()
    def reset(self, index: Any = None) -> None:
        """Start new episodes in every environment, or in those that `index` selects."""
        mask = torch.zeros(self.env.batch_size, dtype=torch.bool, device=self.env.device)
        mask[... if index is None else index] = True
        with self._rollout.env_generators, self._rollout.env_generators.numpy_and_python():
            self._rollout.reset(mask)
        if self._frames:
            number_new_episodes(self._traj_ids, mask)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env and start new episodes from that seed. Policy noise follows torch's RNG."""
        with self._rollout.env_generators:
            next_seed = self.env.set_seed(seed, static_seed=static_seed)
        self.reset()
        return next_seed

    def lend(self, function: Callable[[EnvBase], Any], seed: int) -> Any:
        """Call a function that steps the env, and then start new episodes from `seed`."""
        info = self._info.state_dict()
        try:
            with generators_kept():
                return function(self.env)
        finally:
            self._info.load_state_dict(info)
            if isinstance(self.env, SimulatorEnv):  # which would take the reset for a step's own
                self.env.reset()
            self.set_seed(seed)

    def check_readings(self) -> None:
        """End a batch before a NaN from an env whose steps a resume cannot take again."""
        if isinstance(self._rollout, ArrayRollout):
            self._rollout.checks_readings = not self.restorable

    @property
    def controller(self) -> Callable[[Any], Any] | None:
        """A function of a Gymnasium env's observation that acts in the policy's place."""
        return getattr(self._rollout, "controller", None)

    @controller.setter
    def controller(self, controller: Callable[[Any], Any] | None) -> None:
        self._rollout.controller = controller

    def rehearse(self) -> None:
        """Prepare to collect from a Gymnasium env beside another thread that learns."""
        before = copy.deepcopy(self._module.state_dict())
        self._rollout.rehearse()
        self._module.load_state_dict(before)
        # Swapping the global generators would change them under the other thread.
        self._rollout.env_generators = OwnGenerators(self._traj_ids.device, enabled=False)

    def take_info(self) -> dict[str, float]:
        """Return the mean of each number in the steps' info since the last call, as info/<key>."""
        return self._info.take()

    @property
    def restorable(self) -> bool:
        """False if the env's state cannot be saved, so that `load_state_dict` has to reset it."""
        return self._snapshot() is not None

    def state_dict(self) -> dict[str, Any]:
        """Return the collector's and the env's state as nested dicts, without the global RNG."""
        snapshot = self._snapshot()
        is_module = isinstance(self.policy, nn.Module)
        return {
            "frames": self._frames,
            "traj_ids": self._traj_ids.clone(),
            "policy": copy.deepcopy(dict(self._module.state_dict())) if is_module else {},
            "env": snapshot,
            "inputs": None if snapshot is None else self._rollout.save(),
            "info": self._info.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned. An env that is not `restorable` is reset."""
        if len(state_dict["traj_ids"]) != self.num_envs:
            raise InputError(
                f"the collector's state is of {len(state_dict['traj_ids'])} environments, but "
                f"this one has {self.num_envs}. Build the env with the saved num_envs."
            )
        self._frames = state_dict["frames"]
        self._traj_ids.copy_(state_dict["traj_ids"])
        self._info.load_state_dict(state_dict.get("info", {}))
        if state_dict.get("policy"):
            self._module.load_state_dict(state_dict["policy"])
        if state_dict.get("env") is not None and self.restorable:
            self.env.restore(state_dict["env"])
            self._rollout.load(state_dict["inputs"])
        else:
            self.reset()

    def check_health(self) -> None:
        """Raise `RunError` if the env reports a broken simulation. It may wait for the GPU."""
        if hasattr(self.env, "check_health"):  # a TransformedEnv hands this on to its base
            self.env.check_health()

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        """Close the environment, unless `close_env` is False."""
        if close_env:
            self.env.close(raise_if_closed=False)

    def _maybe_fallback_update(self, source: Any = None, *, model_id: str | None = None) -> None:
        """The base class's `update_policy_weights_` ends here. Without a source, all is current."""
        if model_id not in (None, "policy"):
            raise InputError(f"model_id is {model_id!r}, but this collector has only 'policy'.")
        if isinstance(source, nn.Module) and not isinstance(source, TensorDictBase):
            source = TensorDict.from_module(source)
        if isinstance(source, TensorDictBase):
            TensorDict.from_module(self.policy).data.update_(source.data)
        elif source is not None:
            own = self._module.state_dict()
            tensors = (self._module.named_parameters, self._module.named_buffers)
            weights = {name for named in tensors for name, _ in named(remove_duplicate=False)}
            counts = {k: v for k, v in own.items() if k not in weights and "extra_state" not in k}
            self._module.load_state_dict({**source, **counts})

    @property
    def _module(self) -> nn.Module:
        if not isinstance(self.policy, nn.Module):
            raise InputError("the policy is a plain function, so it cannot take weights.")
        return self.policy

    def _snapshot(self) -> dict[str, Any] | None:
        return self.env.snapshot() if isinstance(self.env, BatchedEnv) else None

    def _steps_for(self, frames: int, name: str) -> int:
        if checks.count(name, frames, least=1) % self.num_envs:
            raise InputError(
                f"{name} is {frames!r}, but must be a positive multiple of the "
                f"{self.num_envs} environments, which all step together."
            )
        return frames // self.num_envs


def _entry(after: TensorDictBase, name: str) -> torch.Tensor:
    path = tuple(name.split("/"))
    value = after.get(("info", *path), after.get(path, None))
    if not isinstance(value, torch.Tensor) or value.numel() != after.numel():
        raise missing_info(name, ["/".join(unravel_key(("next", key))[1:]) for key in flat(after)])
    return value.float()
