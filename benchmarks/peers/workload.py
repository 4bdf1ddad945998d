"""The work that every contender does, and the list of contenders."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

CHUNK = 50  # environment steps, followed by as many critic updates
WARMUP_STEPS = 1000
ENDLESS = 10**9  # steps
BUFFER_SIZE = 1_000_000
LR = 3e-4
GAMMA = 0.99
TAU = 0.005
POLICY_DELAY = 2
EXPLORATION_NOISE = 0.1
# What `modularl-td3 train Pendulum-v1` does, under the names of its settings.
DEFAULT_RUN: dict[str, Any] = {
    "env": "Pendulum-v1",
    "steps": 20_000,
    "num_envs": 1,
    "hidden_sizes": [64, 64],
    "batch_size": 128,
    "lr": 1e-3,
    "gamma": 0.98,
    "tau": TAU,
    "policy_delay": POLICY_DELAY,
    "exploration_noise": EXPLORATION_NOISE,
    "buffer_size": BUFFER_SIZE,
    "warmup_steps": WARMUP_STEPS,
    "frames_per_batch": CHUNK,
    "updates_per_step": 1,
    "eval_every": 5000,
    "eval_episodes": 10,
}

SizeName = Literal["small", "usual"]
ContenderName = Literal[
    "ours-eager",
    "ours-no-compiler",
    "ours",
    "ours-one-thread",
    "torchrl-eager",
    "torchrl-compiled",
    "sb3",
    "sbx",
    "rltools",
]
OnChunk = Callable[[Callable[[], object]], None]


@dataclass(frozen=True)
class Size:
    env: str
    observations: int
    actions: int
    hidden_sizes: tuple[int, ...]
    batch_size: int

    def __str__(self) -> str:
        return f"{self.env}, {'×'.join(map(str, self.hidden_sizes))}, batch {self.batch_size}"


SIZES = {
    "small": Size("Pendulum-v1", 3, 1, (64, 64), 128),
    "usual": Size("HalfCheetah-v5", 17, 6, (256, 256), 256),
}


@dataclass(frozen=True)
class Contender:
    label: str
    module: str
    compiles: bool
    packages: tuple[str, ...] = ()
    # Each thread count needs its own compilation, so the eager twin's best count is taken instead.
    threads_from: str | None = None
    finds_compiler: bool = True
    # If not, it keeps its cache from run to run, and has no figures for start-up and memory.
    times_start: bool = True
    times_updates: bool = True
    # On one thread, a second of wall time is a CPU second.
    one_thread: bool = False


CONTENDERS = {
    "ours-eager": Contender("modularl_td3, compile=False", "ours", False),
    "ours-no-compiler": Contender(
        "modularl_td3, no C++ compiler",
        "ours",
        True,
        threads_from="ours-eager",
        finds_compiler=False,
        times_start=False,
    ),
    "ours": Contender("modularl_td3", "ours", True),
    "ours-one-thread": Contender(
        "modularl_td3, one thread", "ours", True, times_start=False, one_thread=True
    ),
    "torchrl-eager": Contender("TorchRL, eager", "torchrl_td3", False),
    "torchrl-compiled": Contender(
        "TorchRL, compiled", "torchrl_td3", True, threads_from="torchrl-eager", times_start=False
    ),
    "sb3": Contender("Stable-Baselines3", "sb3_td3", False, ("stable-baselines3",)),
    "sbx": Contender("SBX", "sbx_td3", True, ("sbx-rl", "jax")),
    "rltools": Contender(
        "RLtools with MKL",
        "rltools_td3",
        True,
        ("rltools", "mkl"),
        times_start=False,
        times_updates=False,
        one_thread=True,
    ),
}


@dataclass(frozen=True)
class Job:
    """One contender at one size. It travels to its process as JSON, so it holds names."""

    contender_name: str
    size_name: str
    device: str
    threads: int

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    @property
    def contender(self) -> Contender:
        return CONTENDERS[self.contender_name]

    @property
    def size(self) -> Size:
        return SIZES[self.size_name]
