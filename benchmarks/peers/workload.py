"""The work that every contender does, and the list of contenders."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

CHUNK = 50  # environment steps, followed by as many critic updates
WARMUP_STEPS = 1000
ENDLESS = 10**9  # steps
BUFFER_SIZE = 1_000_000
LR = 3e-4
GAMMA = 0.99
TAU = 0.005
POLICY_DELAY = 2
EXPLORATION_NOISE = 0.1

SizeName = Literal["small", "usual"]
ContenderName = Literal["ours-eager", "ours", "torchrl-eager", "torchrl-compiled", "sb3", "sbx"]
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


CONTENDERS = {
    "ours-eager": Contender("modularl_td3, eager", "ours", False),
    "ours": Contender("modularl_td3", "ours", True),
    "torchrl-eager": Contender("TorchRL, eager", "torchrl_td3", False),
    "torchrl-compiled": Contender(
        "TorchRL, compiled", "torchrl_td3", True, threads_from="torchrl-eager"
    ),
    "sb3": Contender("Stable-Baselines3", "sb3_td3", False, ("stable-baselines3",)),
    "sbx": Contender("SBX", "sbx_td3", True, ("sbx-rl", "jax")),
}


@dataclass(frozen=True)
class Job:
    """One contender at one size. It travels to its process as JSON, so it holds names."""

    contender_name: str
    size_name: str
    device: str
    threads: int

    @property
    def contender(self) -> Contender:
        return CONTENDERS[self.contender_name]

    @property
    def size(self) -> Size:
        return SIZES[self.size_name]
