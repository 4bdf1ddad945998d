"""What each contender does in each stage. A case lives in a process of its own, for its memory."""

import itertools
import multiprocessing
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium as gym
import psutil
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, SerialEnv

from modularl_td3.bench.cases import COLLECTION, OURS, STEPPING, TRAINING, Case, Task
from modularl_td3.bench.harness import peak_memory, resident_memory, seconds_per_call
from modularl_td3.bench.survey import build_env, build_single
from modularl_td3.collectors.device import DeviceCollector
from modularl_td3.collectors.processes import WorkerCollector
from modularl_td3.console import console
from modularl_td3.envs.base import BatchedEnv
from modularl_td3.envs.make import bind_env
from modularl_td3.envs.spaces import action_spec
from modularl_td3.launch.assembly import assembled
from modularl_td3.launch.resolve import resolve
from modularl_td3.leaves import leaves
from modularl_td3.modules.architecture import Architecture

BATCH_STEPS = 32  # of every env, in a collector's batch
SLOW_BATCH_FRAMES = 2048  # at most, unless the env's step is compiled
TORCHRL_BATCH_FRAMES = 512  # of a TorchRL env, which may take a millisecond for each
BUFFER_SIZE = 10**6

_until_closed = ExitStack()


class Workload(NamedTuple):
    call: Callable[[], object]
    steps: int  # of every env, in a call


class LinearPolicy(nn.Linear):
    """`spec` is that of one environment's action."""

    def __init__(self, inputs: int, spec: TensorSpec) -> None:
        torch.manual_seed(0)
        super().__init__(inputs, spec.shape.numel(), device=spec.device)
        self.shape, self.discrete = spec.shape, not spec.dtype.is_floating_point
        if not self.discrete:
            self.register_buffer("low", spec.low.clone())
            self.register_buffer("high", spec.high.clone())

    def forward(self, *observations: Tensor) -> Tensor:
        parts = [part.reshape(len(part), -1).float() for part in observations]
        output = super().forward(parts[0] if len(parts) == 1 else torch.cat(parts, dim=1))
        output = output.reshape(-1, *self.shape)
        return (output > 0).long() if self.discrete else output.clamp(self.low, self.high)  # type: ignore[arg-type]


def steps_per_second(case: Case, recipe: str, seconds: float) -> float:
    (call, steps), _ = _prepared(case, recipe)
    return steps * case.num_envs / seconds_per_call(call, seconds=seconds, device=case.task.device)


def finish(case: Case, recipe: str) -> int:
    """Close the case and return its peak memory: on a CPU beyond the imports, with children's."""
    with _until_closed:
        if case.task.device.startswith("cuda"):
            return peak_memory(case.task.device)
        started = (psutil.Process(child.pid) for child in multiprocessing.active_children())
        children = sum(child.memory_full_info().uss for child in started)
        return peak_memory() - _prepared(case, recipe)[1] + children


@cache
def _prepared(case: Case, recipe: str) -> tuple[Workload, int]:
    """Build and compile on the first call. Also return the memory that was held before."""
    console.quiet = True
    before = resident_memory()
    if case.stage == TRAINING:
        workload = _training(case, recipe)
    elif case.contender in ("sync", "async", "native"):
        workload = _gymnasium(case)
    elif case.stage == COLLECTION:
        workload = _collection(case)
    else:
        workload = _stepping(_env(case))
    workload.call()
    return workload, before


def _env(case: Case) -> EnvBase:
    single = partial(_torchrl_single, case.task)
    if case.contender == "serial":
        env = SerialEnv(case.num_envs, single)
    elif case.contender == "parallel":
        # Started in any other way, each process would import torch for itself: 400 MB apiece.
        env = ParallelEnv(case.num_envs, single, mp_start_method="fork")
    else:
        env = build_env(case.task, 1 if case.workers else case.num_envs, case.backend)
    _until_closed.callback(env.close, raise_if_closed=False)
    return env


def _torchrl_single(task: Task) -> EnvBase:
    env = build_single(task)
    return env if isinstance(env, EnvBase) else GymWrapper(env, categorical_action_encoding=True)


def _stepping(env: EnvBase) -> Workload:
    current: TensorDictBase = env.reset()
    actions = itertools.cycle(env.action_spec.rand((BATCH_STEPS,)))

    def step_tensors() -> None:
        outcome = env.advance(next(actions))
        env.restart(outcome.terminated | outcome.truncated)

    def step_torchrl() -> None:
        nonlocal current
        _, current = env.step_and_maybe_reset(current.set("action", next(actions)))

    return Workload(step_tensors if isinstance(env, BatchedEnv) else step_torchrl, 1)


def _collection(case: Case) -> Workload:
    env, task = _env(case), case.task
    seen = Architecture.from_env(env)
    network = LinearPolicy(seen.observation_size, env.full_action_spec["action"][0])
    policy = TensorDictModule(network, seen.observation_keys, ["action"])
    steps = BATCH_STEPS
    if not (isinstance(env, BatchedEnv) and env.traceable):
        most = SLOW_BATCH_FRAMES if isinstance(env, BatchedEnv) else TORCHRL_BATCH_FRAMES
        steps = max(1, min(steps, most // case.num_envs))
    frames = steps * case.num_envs
    if case.workers:
        pool = WorkerCollector(
            bind_env(task.env, task.env_kwargs),
            policy,
            workers=case.workers,
            envs_per_worker=case.num_envs // case.workers,
            frames_per_batch=frames,
            backend=case.backend,
            seed=0,
            device=task.device,
        )
        _until_closed.callback(pool.shutdown)
        return Workload(pool.collect, steps)
    theirs = partial(Collector, auto_register_policy_transforms=False)  # the policy needs none
    kind = DeviceCollector if case.contender in OURS else theirs
    return Workload(iter(kind(env, policy, frames_per_batch=frames)).__next__, steps)


def _training(case: Case, recipe: str) -> Workload:
    """What the loop does for each batch, after the warm-up."""
    given = vars(case.task) | {"recipe": recipe, "warmup_steps": 0, "buffer_size": BUFFER_SIZE}
    given |= {"num_envs": case.num_envs, "backend": case.backend, "workers": case.workers}
    assembly = _until_closed.enter_context(assembled(resolve(given | {"eval_every": 0})))
    frames = assembly.recipe.frames_per_batch
    assert frames is not None
    steps, experience = itertools.count(0, frames), assembly.experience
    assert experience is not None

    def advance() -> None:
        experience.collect(frames)
        assembly.algorithm.learn(experience.take(), start := next(steps), start + frames)

    return Workload(advance, frames // case.num_envs)


def _gymnasium(case: Case) -> Workload:
    """Gymnasium's loop stores nothing, and keeps its policy on the CPU."""
    env = _vector_env(case)
    _until_closed.callback(env.close)
    observation, _ = env.reset(seed=0)
    if case.stage == STEPPING:
        actions = itertools.cycle([env.action_space.sample() for _ in range(BATCH_STEPS)])
        return Workload(lambda: env.step(next(actions)), 1)

    parts, space = list(leaves(env.single_observation_space)), env.single_action_space
    inputs = sum(part.pick(observation)[0].size for part in parts)
    policy = LinearPolicy(inputs, action_spec(space, 1, torch.device("cpu"))[0])
    policy.requires_grad_(False)
    first = getattr(space, "start", None)  # of a Discrete

    def step() -> None:
        nonlocal observation
        action = policy(*(torch.from_numpy(part.pick(observation)) for part in parts)).numpy()
        observation, *_ = env.step(action + first if first else action)

    return Workload(step, 1)


def _vector_env(case: Case) -> Any:
    task, singles = case.task, [partial(build_single, case.task)] * case.num_envs
    if case.contender == "sync":
        return gym.vector.SyncVectorEnv(singles)
    if case.contender == "async":
        return gym.vector.AsyncVectorEnv(singles, context="fork")
    return gym.make_vec(task.env, case.num_envs, "vector_entry_point", **task.env_kwargs)
