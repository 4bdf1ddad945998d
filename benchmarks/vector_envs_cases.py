"""What `benchmarks.vector_envs` times. Each case lives in a process of its own, for its memory."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import gymnasium as gym
import psutil
import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase

from benchmarks.harness import peak_memory, resident_memory, seconds_per_call
from modularl_td3 import DeviceCollector, make_env
from modularl_td3.launch.assembly import assembled
from modularl_td3.launch.resolve import resolve

OURS, TORCHRL = "modularl_td3", "TorchRL Collector"
SYNC, ASYNC, NATIVE = "Gymnasium sync", "Gymnasium async", "Gymnasium native"
VECTOR_MODES = {SYNC: "sync", ASYNC: "async", NATIVE: "vector_entry_point"}
BATCH_STEPS = 32  # of every env, in a collector's batch
UNTIL_EXIT = ExitStack()


class Case(NamedTuple):
    task: str
    stage: str  # "stepping", "collection" or "training"
    library: str
    num_envs: int
    device: str


class Workload(NamedTuple):
    call: Callable[[], object]
    steps: int  # of every env, in a call


class LinearPolicy(nn.Linear):
    def __init__(self, env: EnvBase) -> None:
        self.discrete = env.action_spec.dtype == torch.int64
        size = 1 if self.discrete else env.action_spec.shape[-1]
        super().__init__(env.observation_spec["observation"].shape[-1], size, device=env.device)

    def forward(self, observation: Tensor) -> Tensor:
        output = super().forward(observation)
        return (output[:, 0] > 0).long() if self.discrete else output.clamp(-1, 1)


def batched(case: Case) -> Workload:
    env = make_env(case.task, num_envs=case.num_envs, device=case.device, backend="batched", seed=0)
    if case.stage == "collection":
        torch.manual_seed(0)
        policy = TensorDictModule(LinearPolicy(env), ["observation"], ["action"])
        kind = DeviceCollector if case.library == OURS else Collector
        batches = iter(kind(env, policy, frames_per_batch=BATCH_STEPS * case.num_envs))
        return Workload(batches.__next__, BATCH_STEPS)

    env.reset()
    actions = itertools.cycle(env.action_spec.rand((BATCH_STEPS,)))

    def step() -> None:
        outcome = env.advance(next(actions))
        env.restart(outcome.terminated | outcome.truncated)

    return Workload(step, 1)


def training(case: Case) -> Workload:
    """What the loop does for each batch, after the warm-up."""
    given = {"env": case.task, "num_envs": case.num_envs, "device": case.device}
    given |= {"recipe": "fast-td3", "backend": "batched", "warmup_steps": 0, "buffer_size": 10**6}
    assembly = UNTIL_EXIT.enter_context(assembled(resolve(given)))
    frames = assembly.collector.frames_per_batch
    steps = itertools.count(frames, frames)

    def advance() -> None:
        assembly.algorithm.learn(assembly.collector.collect(frames), next(steps))

    return Workload(advance, frames // case.num_envs)


def gymnasium(case: Case) -> Workload:
    """Gymnasium's loop stores nothing, and keeps its policy on the CPU."""
    single = make_env(case.task, backend="gymnasium")
    if case.task == "HalfCheetah-v5":
        import mujoco

        mujoco.set_mju_user_warning(lambda notice: None)  # one for each model that is loaded
    # Started in any other way, each worker would import torch for itself: 400 MB apiece.
    options = {"context": "fork"} if case.library == ASYNC else None
    env = gym.make_vec(case.task, case.num_envs, VECTOR_MODES[case.library], options)
    observation, _ = env.reset(seed=0)
    if case.stage == "stepping":
        actions = itertools.cycle([env.action_space.sample() for _ in range(BATCH_STEPS)])
        return Workload(lambda: env.step(next(actions)), 1)

    torch.manual_seed(0)
    policy = LinearPolicy(single).requires_grad_(False)

    def step() -> None:
        nonlocal observation
        observation, *_ = env.step(policy(torch.from_numpy(observation).float()).numpy())

    return Workload(step, 1)


@cache
def prepared(case: Case) -> tuple[Workload, int]:
    """Build and compile on the first call. Also return the memory that was held before."""
    before = resident_memory()
    ours = training if case.stage == "training" else batched
    workload = (gymnasium if case.library in VECTOR_MODES else ours)(case)
    workload.call()
    return workload, before


def steps_per_second(case: Case, seconds: float) -> float:
    (call, steps), _ = prepared(case)
    return steps * case.num_envs / seconds_per_call(call, seconds=seconds, device=case.device)


def added_memory(case: Case) -> int:
    return peak_since(prepared(case)[1], case.device)


def peak_since(before: int, device: str) -> int:
    """On the CPU, leave out what the imports took, and add what child processes own."""
    if torch.device(device).type == "cuda":
        return peak_memory(device)
    children = psutil.Process().children()
    return peak_memory() - before + sum(child.memory_full_info().uss for child in children)
