"""`make_env`: from an id or a function to a batched TorchRL environment."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from torchrl.envs import EnvBase

from modularl_td3 import checks
from modularl_td3.devices import resolve_device
from modularl_td3.envs import mujoco
from modularl_td3.envs.arguments import (
    EnvKwargs,
    EnvSource,
    RegisteredTask,
    naming_unknown,
    own_copy,
    required,
    unwrap,
)
from modularl_td3.envs.classic.cart_pole import CartPole, CartPoleNoVel
from modularl_td3.envs.classic.mountain_car import MountainCarContinuous
from modularl_td3.envs.classic.pendulum import Pendulum, PendulumNoVel
from modularl_td3.envs.gym import registry
from modularl_td3.envs.gym.adapter import GymnasiumAdapter
from modularl_td3.envs.gym.single import GymnasiumEnvs
from modularl_td3.envs.gym.vector import adapt_vector_env
from modularl_td3.envs.mujoco.env import MuJoCoEnv
from modularl_td3.envs.originals import LIMIT, ORIGINALS, differences
from modularl_td3.envs.simulators.adapter import InUse, SimulatorEnv, adapt_simulator
from modularl_td3.envs.tensor_env import TensorEnv
from modularl_td3.envs.torchrl_envs import adapt_torchrl_env
from modularl_td3.errors import InputError
from modularl_td3.settings.import_names import named_function
from modularl_td3.suggestions import suggest

BACKENDS = ("auto", "gymnasium", "batched")
CLASSIC_TASKS: dict[str, type[TensorEnv]] = {
    "CartPole-v1": CartPole,
    "CartPoleNoVel-v1": CartPoleNoVel,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
    "PendulumNoVel-v1": PendulumNoVel,
}
MOST_SINGLE_ENVS = 2**14  # each has its own memory, and is stepped in a Python loop


def make_env(
    env: EnvSource,
    *,
    num_envs: int = 1,
    device: torch.device | str = "cpu",
    backend: str = "auto",
    seed: int | None = None,
    env_kwargs: EnvKwargs = None,
    action_limit: float | None = None,
    drop_time_outs: bool = False,
) -> EnvBase:
    """Build a TorchRL environment of batch size [num_envs] that reports true final observations.

    Args:
        env: A Gymnasium id ("module:Id" too), a subclass of `TensorEnv` or `MuJoCoEnv`, or a
            function that returns a Gymnasium env, a Gymnasium vector env, a TorchRL env, or a
            simulator in the style of Isaac Lab, mjlab or ManiSkill. "module:name()" names a class
            or a function.
        num_envs: For a function that returns a whole batch, 1 stands for that batch's size. A
            function that requires `num_envs` or `device` is given them.
        device: Where the tensors live. Gymnasium itself always runs on the CPU.
        backend: "batched" is this package's tensor version of a task. "auto" takes it for the
            classic tasks, and for the MuJoCo tasks on CUDA, and otherwise takes "gymnasium". For a
            `MuJoCoEnv`, the two are MuJoCo Warp and plain MuJoCo.
        seed: Fixes every episode's start. None takes entropy from the system.
        env_kwargs: Arguments for `gym.make`, the function or the class. Of an id's, a batched task
            takes only max_episode_steps: with any other, "auto" builds Gymnasium's.
        action_limit: Bounds each of a simulator's actions to ± this.
        drop_time_outs: Accepts a simulator that reports no final observations. Rows that are
            truncated and not terminated then have NaN as their next observation: leave them out.

    >>> env = make_env("Pendulum-v1", num_envs=4, seed=0)
    >>> env.rollout(10)["next", "reward"].shape
    torch.Size([4, 10, 1])
    """
    _check_arguments(num_envs, backend, seed)
    device = resolve_device(device)
    env = bind_env(env, env_kwargs)
    if action_limit is not None and not checks.amount("action_limit", action_limit):
        raise InputError("action_limit is 0, but must be above 0.")
    options = {"action_limit": action_limit, "drop_time_outs": drop_time_outs}
    built = _build(env, int(num_envs), backend, options, device=device, gymnasium_device=device)
    if not isinstance(built, SimulatorEnv) and (unused := [k for k, v in options.items() if v]):
        built.close(raise_if_closed=False)
        raise InputError(
            f"{unused[0]} is for a simulator that takes and returns tensors, such as Isaac Lab's, "
            "which this env is not. Leave it out."
        )
    if num_envs not in (1, built.batch_size[0]):
        built.close(raise_if_closed=False)
        raise InputError(
            f"num_envs is {num_envs}, but the env function returns a batch of "
            f"{built.batch_size[0]}. Make them agree, or pass something that can be multiplied: "
            "a TensorEnv subclass itself, or a function that requires num_envs or returns a "
            "single env."
        )
    return _seeded(built, seed)


def make_evaluation_env(
    env: EnvSource,
    *,
    num_envs: int,
    device: torch.device | str,
    seed: int | None,
    render: bool = False,
    env_kwargs: EnvKwargs = None,
) -> EnvBase:
    """Build the environment that a policy is scored on: Gymnasium's own, on the CPU, if it exists.

    Any other is built on `device`. A function that returns a whole batch keeps its size, so read
    the result's `batch_size` and `device`. With `render`, its `frame()` draws environment 0.
    """
    env = bind_env(env, env_kwargs)
    backend = "auto" if callable(env) else "gymnasium"
    _check_arguments(num_envs, backend, seed)
    device, cpu = resolve_device(device), torch.device("cpu")
    device = cpu if _is_mujoco_env(env) else device
    options = {"drop_time_outs": True}  # a score needs no final observation
    built = _build(env, num_envs, backend, options, device=device, gymnasium_device=cpu)
    if render:
        if not isinstance(built, GymnasiumAdapter | MuJoCoEnv):
            raise InputError(
                f"a video needs a Gymnasium or MuJoCo env, but this is a {type(built).__name__}. "
                "Evaluate without a video."
            )
        built.enable_frames()
    return _seeded(built, seed)


def bind_env(env: EnvSource, env_kwargs: EnvKwargs) -> EnvSource:
    """Return a source that carries its arguments, to a worker too. They override earlier ones.

    >>> make_env(bind_env("Pendulum-v1", {"max_episode_steps": 3})).rollout(10).shape
    torch.Size([1, 3])
    """
    env = named_function("env", env)
    _check_source(env)
    given = {} if env_kwargs is None else env_kwargs
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise InputError(f"env_kwargs is {given!r}, but must be a dict, such as {{'g': 9.81}}.")
    if not given:
        return env
    if callable(env):
        if is_tensor_env(env) and (taken := sorted(given.keys() & {"num_envs", "device"})):
            raise InputError(f"env_kwargs has {taken[0]!r}. Give it as an argument of its own.")
        return partial(env, **given)
    if given.get(LIMIT) not in (None, -1):  # Gymnasium's own limit, and no limit
        checks.count(LIMIT, given[LIMIT], least=1)
    task = _registered(env)
    return RegisteredTask(task.spec, {**task.arguments, **given})


def _check_source(env: object) -> None:
    if isinstance(env, EnvBase) or not (isinstance(env, str | RegisteredTask) or callable(env)):
        raise InputError(
            f"env must be an id or a function that builds an environment, not a "
            f"{type(env).__name__}. Pass something like `lambda: MyEnv()`."
        )


def _check_arguments(num_envs: object, backend: str, seed: object) -> None:
    checks.count("num_envs", num_envs, least=1)
    if seed is not None:
        checks.count("seed", seed, least=0)
    if backend not in BACKENDS:
        raise InputError(
            f"backend is {backend!r}, but must be one of {', '.join(BACKENDS)}. "
            f"{suggest(str(backend), BACKENDS)}"
        )


def _seeded(env: EnvBase, seed: int | None) -> EnvBase:
    if seed is not None:
        env.set_seed(int(seed))
    return env


def _build(
    source: EnvSource,
    num_envs: int,
    backend: str,
    simulator_options: Mapping[str, Any],
    *,
    device: torch.device,
    gymnasium_device: torch.device,
) -> EnvBase:
    if not callable(source):
        task = _registered(source)
        if _takes_batched(task, backend, device):
            return _batched_task(task, num_envs, device)
        source, backend = partial(registry.build, task.spec, task.arguments), "auto"
    elif _is_mujoco_env(source):  # on a CPU, plain MuJoCo is the quicker, and builds no kernels
        if backend == "gymnasium" or (backend == "auto" and device.type == "cpu"):
            source = partial(source, **{"physics": "mujoco"} | unwrap(source)[1])
        backend = "auto"

    opened: list[Any] = []

    def build() -> Any:
        opened.append(call_env_function(source, num_envs, device))
        return opened[-1]

    try:
        return _adapted(build, num_envs, backend, simulator_options, device, gymnasium_device)
    except InUse:
        raise
    except BaseException:
        for env in opened:
            with suppress(Exception):  # the first fault is the one to show
                close_any(env)
        raise


def _adapted(
    build: Callable[[], Any],
    num_envs: int,
    backend: str,
    simulator_options: Mapping[str, Any],
    device: torch.device,
    gymnasium_device: torch.device,
) -> EnvBase:
    first = build()
    if not isinstance(first, EnvBase):
        simulator = adapt_simulator(first, device, **simulator_options)
        first = first if simulator is None else simulator
    if not isinstance(first, gym.Env | gym.vector.VectorEnv | EnvBase):
        raise InputError(
            f"the env function returned a {type(first).__name__}. It must return a Gymnasium env, "
            "a Gymnasium vector env, a TorchRL env, or a simulator with num_envs, device and "
            "single_action_space whose reset returns tensors."
        )
    if backend == ("gymnasium" if isinstance(first, EnvBase) else "batched"):
        raise InputError(
            f"backend is {backend!r}, but the env function returns a {type(first).__name__}, "
            "which is used as it is. Leave backend at 'auto'."
        )
    if isinstance(first, gym.vector.VectorEnv):  # EnvPool's is a gym.Env too
        return adapt_vector_env(first, gymnasium_device)
    is_single = isinstance(first, gym.Env) or (isinstance(first, EnvBase) and not first.batch_size)
    if is_single and num_envs > MOST_SINGLE_ENVS:
        raise InputError(
            f"num_envs is {num_envs:,}, but a process takes at most {MOST_SINGLE_ENVS:,} separate "
            "environments. Use fewer, or a task that steps a whole batch at once."
        )
    if isinstance(first, gym.Env):
        return GymnasiumEnvs([first, *(build() for _ in range(num_envs - 1))], gymnasium_device)
    return adapt_torchrl_env(first, build, num_envs, device)


def close_any(env: Any) -> None:
    """Close whatever an env function returned."""
    env.close(**({"raise_if_closed": False} if isinstance(env, EnvBase) else {}))


def _registered(source: str | RegisteredTask) -> RegisteredTask:
    return RegisteredTask(registry.find(source), {}) if isinstance(source, str) else source


def is_tensor_env(source: Any) -> bool:
    target, _ = unwrap(source)
    return isinstance(target, type) and issubclass(target, TensorEnv | MuJoCoEnv)


def _is_mujoco_env(source: Any) -> bool:
    target, _ = unwrap(source)
    return isinstance(target, type) and issubclass(target, MuJoCoEnv)


def call_env_function(source: Callable[..., Any], num_envs: int, device: torch.device) -> Any:
    """A TensorEnv subclass is told its size and device, and so is a function that needs them."""
    target, given = unwrap(source)
    told: dict[str, Any] = {"num_envs": num_envs, "device": device}
    if not is_tensor_env(source):  # simulators take a device by name
        told = {k: v for k, v in (told | {"device": str(device)}).items() if k in required(source)}
    with naming_unknown(given, target, getattr(target, "__name__", "the env function")):
        return source(**told | own_copy(given))


def _takes_batched(task: RegisteredTask, backend: str, device: torch.device) -> bool:
    name = task.spec.id
    if backend == "batched" and name not in ORIGINALS:
        raise InputError(
            f"backend is 'batched', but {name} has no batched version. Use backend 'gymnasium', "
            f"or one of {', '.join(ORIGINALS)}."
        )
    is_faster = name in CLASSIC_TASKS or (name in mujoco.TASKS and device.type == "cuda")
    if backend == "gymnasium" or (backend == "auto" and not is_faster):
        return False
    if not (beyond := differences(task)):
        return True
    fault = f"batched {name} cannot take {beyond}"
    if backend == "batched":
        raise InputError(f"backend is 'batched', but the {fault}. Use backend 'gymnasium'.")
    if device.type != "cpu":
        warnings.warn(f"The {fault}, so Gymnasium's runs, on the CPU.", stacklevel=1)
    return False


def _batched_task(task: RegisteredTask, num_envs: int, device: torch.device) -> EnvBase:
    name = task.spec.id
    build = CLASSIC_TASKS.get(name) or partial(mujoco.make_task, name)
    env: Any = build(num_envs=num_envs, device=device)
    env.max_episode_steps = task.arguments.get(LIMIT) or task.spec.max_episode_steps
    return env
