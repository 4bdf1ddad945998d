"""What is measured. This imports no torch, so that the flags are listed without it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

STEPPING, COLLECTION, TRAINING = STAGES = ("stepping", "collection", "training")


class Contender(NamedTuple):
    title: str
    stages: tuple[str, ...]
    multiplies: bool = True  # it builds single envs, each a Python object
    forks: bool = False  # and gives each a process


CONTENDERS = {
    "batched": Contender("modularl_td3, batched", STAGES, multiplies=False),
    "loop": Contender("modularl_td3, single envs", STAGES),
    "workers": Contender("modularl_td3, workers", (COLLECTION, TRAINING)),
    "collector": Contender("TorchRL Collector", (COLLECTION,), multiplies=False),
    "serial": Contender("TorchRL SerialEnv", (STEPPING, COLLECTION)),
    "parallel": Contender("TorchRL ParallelEnv", (STEPPING, COLLECTION), forks=True),
    "sync": Contender("Gymnasium sync", (STEPPING, COLLECTION)),
    "async": Contender("Gymnasium async", (STEPPING, COLLECTION), forks=True),
    "native": Contender("Gymnasium native", (STEPPING, COLLECTION), multiplies=False),
}
OURS = ("batched", "loop", "workers")


@dataclass(frozen=True)
class Task:
    """An environment, with the settings of `train` that it needs."""

    env: str
    device: str = "cpu"
    env_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    action_limit: float | None = None
    drop_time_outs: bool = False


class Case(NamedTuple):
    task: Task
    stage: str
    contender: str
    num_envs: int
    backend: str = "auto"
    workers: int = 0


class Result(NamedTuple):
    steps_per_second: list[float]  # one for each round
    peak_bytes: int


Results = dict[Case, Result | str]  # text says why a case was skipped
