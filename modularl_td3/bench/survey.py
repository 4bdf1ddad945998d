"""What kind of environment a task is, and so which contenders can run it."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import torch
from torchrl.envs import EnvBase, SerialEnv

from modularl_td3.bench.cases import CONTENDERS, Case, Task
from modularl_td3.bench.harness import cores, resident_memory
from modularl_td3.envs import mujoco
from modularl_td3.envs.arguments import RegisteredTask
from modularl_td3.envs.gym import registry
from modularl_td3.envs.make import CLASSIC_TASKS, bind_env, call_env_function, close_any, make_env
from modularl_td3.envs.simulators.adapter import SimulatorEnv
from modularl_td3.launch.task import require_bounded_actions
from modularl_td3.memory import free_memory
from modularl_td3.modules.architecture import Architecture

MOST_PROCESSES = 64
TRIALS = 16  # single envs that are built to estimate the cost of many
SECONDS_TO_BUILD = {True: 5, False: 30}  # and to step ten times; by whether the run is quick
SECONDS_TO_WRAP = 0.02  # what a SerialEnv adds to that, for each env
MEMORY_SHARE = 0.1  # of what is free, since several contenders wait side by side


@dataclass(frozen=True)
class Survey:
    """Of one environment. `single` is "gymnasium", "torchrl", or None if it comes as a batch."""

    single: str | None
    batched: str | None  # "torch" or "warp" for our version of an id, "own" for a function's batch
    has_native: bool
    discrete: bool
    size: int  # of the batch when one env is asked for
    seconds: float = 0  # to build a single env and step it ten times
    bytes: int = 0


def build_env(task: Task, num_envs: int, backend: str = "auto") -> EnvBase:
    return make_env(**vars(task), num_envs=num_envs, backend=backend, seed=0)


def build_single(task: Task) -> Any:
    source = bind_env(task.env, task.env_kwargs)
    if callable(source):
        return call_env_function(source, 1, torch.device("cpu"))
    return registry.build(_spec(source), task.env_kwargs)


def survey(task: Task) -> Survey:
    """Raise what `train` would say of the environment."""
    source = bind_env(task.env, task.env_kwargs)
    spec = None if callable(source) else _spec(source)
    env = build_env(task, 1, "auto" if spec is None else "gymnasium")
    if isinstance(env, SimulatorEnv):
        require_bounded_actions(env)
    discrete = bool(Architecture.from_env(env).num_actions)
    has_native = spec is not None and spec.vector_entry_point is not None
    size, single = env.batch_size[0], _kind_of_single(env, task)
    env.close(raise_if_closed=False)
    if single is None:
        return Survey(None, "own", has_native, discrete, size)
    name = spec and spec.id
    batched = "torch" if name in CLASSIC_TASKS else "warp" if name in mujoco.TASKS else None
    return Survey(single, batched, has_native, discrete, size, *_cost_of_one(task))


def plan(task: Task, found: Survey, stage: str, contender: str, num_envs: int, quick: bool) -> Case:
    """Fill in the settings. A quick run builds no Warp kernels for a CPU, which takes minutes."""
    is_slow = quick and found.batched == "warp" and task.device == "cpu"
    is_batched = contender in ("batched", "collector") and found.batched and not is_slow
    backend = "auto"
    if found.batched in ("torch", "warp"):
        backend = "batched" if is_batched else "gymnasium"
    workers = 0
    if contender == "workers":
        workers = max(n for n in range(1, min(cores(), num_envs) + 1) if num_envs % n == 0)
    return Case(task, stage, contender, num_envs, backend, workers)


def obstacle(case: Case, found: Survey, quick: bool) -> str | None:
    """Return why a case cannot run, as far as that is known beforehand."""
    name, contender = case.contender, CONTENDERS[case.contender]
    if name == "batched" and not found.batched:
        return "the env has no batched version"
    if name == "batched" and case.backend == "gymnasium":
        return "--quick builds no Warp kernels for a CPU"
    if name == "native" and not found.has_native:
        return "the env has no vector entry point"
    if contender.multiplies and not found.single:
        return "the env comes as a whole batch"
    if name in ("sync", "async") and found.single != "gymnasium":
        return "it is not a Gymnasium env"
    if found.size not in (1, case.num_envs):
        return f"the env always comes as a batch of {found.size:,}"
    if case.workers == 1:
        return "the envs do not divide among two cores or more"
    if contender.forks and case.num_envs > MOST_PROCESSES:
        return f"it takes a process for each env, and the limit is {MOST_PROCESSES}"
    is_looped = found.single and name != "native" and case.backend != "batched"
    return _excess(case, found, quick) if is_looped else None


def _excess(case: Case, found: Survey, quick: bool) -> str | None:
    limit, wrapping = SECONDS_TO_BUILD[quick], SECONDS_TO_WRAP * (case.contender == "serial")
    if (found.seconds + wrapping) * case.num_envs > limit and case.num_envs > 1:
        return f"so many single envs would take over {limit} s to build and to step ten times"
    if found.bytes * case.num_envs > MEMORY_SHARE * free_memory():
        return f"so many single envs would take over {MEMORY_SHARE:.0%} of the free memory"
    return None


def _spec(source: Any) -> gym.envs.registration.EnvSpec:
    return source.spec if isinstance(source, RegisteredTask) else registry.find(source)


def _kind_of_single(env: EnvBase, task: Task) -> str | None:
    if isinstance(getattr(env, "base_env", env), SerialEnv) or "envs" in vars(env):
        made = build_single(task)  # a function may return a SerialEnv or SyncVectorEnv itself
        close_any(made)
        if isinstance(made, gym.Env):
            return "gymnasium"
        return "torchrl" if isinstance(made, EnvBase) and not made.batch_size else None
    return None


def _cost_of_one(task: Task) -> tuple[float, int]:
    """The envs stay open, or each would reuse the memory of the one before."""
    seconds: list[float] = []
    before = resident_memory()
    with ExitStack() as stack:
        while len(seconds) < TRIALS and sum(seconds) < 1:
            start = time.perf_counter()
            try:
                env = stack.enter_context(closing(build_single(task)))
            except Exception:  # it allows no second instance, which the cases will report
                break
            _step_ten_times(env)
            seconds.append(time.perf_counter() - start)
        return min(seconds, default=0), max(resident_memory() - before, 0) // max(len(seconds), 1)


def _step_ten_times(env: Any) -> None:
    if isinstance(env, EnvBase):
        env.rollout(10, break_when_any_done=False)
        return
    env.reset()
    for _ in range(10):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
