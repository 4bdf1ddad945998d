"""Taking in a TorchRL environment that is not one of this package's."""

import secrets
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torchrl.envs import (
    EnvBase,
    GymLikeEnv,
    InitTracker,
    ParallelEnv,
    SerialEnv,
    Transform,
    TransformedEnv,
)

from modularl_td3.columns import Key
from modularl_td3.envs.base import BatchedEnv
from modularl_td3.envs.casts import TensorCasts
from modularl_td3.errors import InputError
from modularl_td3.generators import generators_kept, seed_everything

COUNTED_BY_TORCHRL = ("is_init", "step_count", "traj_count")
PROBE_STEPS = 2


def adapt_torchrl_env(
    env: EnvBase, build: Callable[[], EnvBase], num_envs: int, device: torch.device
) -> EnvBase:
    """An env without a batch dimension is replaced by `num_envs` new ones from `build`."""
    if env.batch_size:
        if len(env.batch_size) == 1 and _resets_all_rows(env):
            env = TransformedEnv(env, RefuseMaskedResets(), auto_unwrap=True)
        env = _checked(env)
    else:
        env.close(raise_if_closed=False)
        env = SerialEnv(num_envs, lambda: _checked(build()))
    if len(env.batch_size) > 1:
        raise InputError(
            f"the env function returns a TorchRL env of batch size {list(env.batch_size)}. "
            "Give it one batch dimension, or none."
        )
    if env.device is not None and env.device.type != "cpu" and env.device != device:
        raise InputError(
            f"device is '{device}', but the env function returns an env on '{env.device}'. "
            f"Set device to '{env.device}'."
        )
    return with_is_init(env if env.device == device else env.to(device))


def with_is_init(env: EnvBase) -> EnvBase:
    """Make any TorchRL env mark the first step of each episode."""
    if "is_init" in env.full_observation_spec:
        return env
    return TransformedEnv(env, InitTracker(), auto_unwrap=True)


class AsDeclared(Transform):
    """Casts the entries that are declared as whole numbers. `SerialEnv` would do so unchecked."""

    def __init__(self, dtypes: dict[Key, torch.dtype]) -> None:
        super().__init__()
        self._dtypes, self._casts = dtypes, TensorCasts("the environment")

    def _call(self, entries: TensorDictBase) -> TensorDictBase:
        for key, dtype in self._dtypes.items():
            if (value := entries.get(key, None)) is not None and value.dtype != dtype:
                entries.set(key, self._casts.to(dtype, repr(key), value))
                self._casts.check()
        return entries

    def _reset(self, _: TensorDictBase, entries: TensorDictBase) -> TensorDictBase:
        return self._call(entries)


def _checked(env: EnvBase) -> EnvBase:
    dtypes = {
        key: spec.dtype
        for specs in (env.full_observation_spec, env.full_reward_spec)
        for key, spec in specs.items(include_nested=True, leaves_only=True)
        if spec.dtype and not spec.dtype.is_floating_point and key not in COUNTED_BY_TORCHRL
    }
    is_checked = isinstance(env, BatchedEnv) or not dtypes
    return env if is_checked else TransformedEnv(env, AsDeclared(dtypes), auto_unwrap=True)


class RefuseMaskedResets(Transform):
    """For an env that resets every row, whichever it is asked for."""

    def _call(self, entries: TensorDictBase) -> TensorDictBase:
        return entries

    def _reset(self, asked: TensorDictBase | None, entries: TensorDictBase) -> TensorDictBase:
        if asked is not None and not asked.get("_reset", torch.ones(())).all():
            raise InputError(
                "the environment resets every row when asked to reset only some, so an episode "
                "would jump to a new start unmarked. Let its _reset obey tensordict['_reset']."
            )
        return entries


def _resets_all_rows(env: EnvBase) -> bool:
    """Whether resetting the first row does to the others just what resetting all of them does."""
    base = env.base_env if isinstance(env, TransformedEnv) else env
    if env.batch_size[0] < 2 or isinstance(base, BatchedEnv | SerialEnv | ParallelEnv | GymLikeEnv):
        return False

    def others_after(rows: slice) -> TensorDictBase:
        seed_everything(0)
        env.set_seed(0)
        action, current = env.full_action_spec.rand(), env.reset()
        for _ in range(PROBE_STEPS):
            current = env.step_mdp(env.step(current.update(action)))
        mask = torch.zeros(env.full_done_spec["done"].shape, dtype=torch.bool, device=env.device)
        mask[rows] = True
        if mask.any():
            current.update(env.reset(current.clone().set("_reset", mask)))
        after = env.step(current.update(action))["next"]
        return after.select(*base.observation_keys, strict=False)[1:].clone()

    with generators_kept(), torch.no_grad():
        none, first, every = map(others_after, (slice(0), slice(1), slice(None)))
        env.set_seed(secrets.randbits(31))
    return bool((first == every).all() and (first != none).any())
