"""Times an update with each kind of network, against the plain one. It takes a minute."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tyro
from tensordict import TensorDict
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import modularl_td3 as td3
from benchmarks import RESULTS
from modularl_td3.bench.harness import Report, interleave, ratio, seconds_per_call, spread
from modularl_td3.capture import Captured
from modularl_td3.modules.entries import Entry

BATCH, UPDATES, ROWS, ATOMS = 128, 20, 2000, 51
OBSERVATIONS, ACTIONS = 17, 6  # as Walker2d's
KINDS: dict[str, dict[str, bool]] = {
    "plain": {},
    "LayerNorm": {"layer_norm": True},
    f"batch normalisation and {ATOMS} atoms": {"batch_norm": True},
}
CAMERA_BATCH = 64


def updates(**kind: bool) -> Callable[[], object]:
    """The actor is 2×128, and the two critics are 3×128."""
    shape = td3.Architecture(
        observations=(Entry("observation", (OBSERVATIONS,)),),
        action_shape=(ACTIONS,),
        action_low=(-1,) * ACTIONS,
        action_high=(1,) * ACTIONS,
        hidden_sizes=(128, 128),
        **kind,
    )
    outputs = ATOMS if shape.batch_norm else 1
    critics = [td3.make_critic(replace(shape, hidden_sizes=(128,) * 3), outputs) for _ in range(2)]
    make: Any = partial(td3.ModernTD3Loss, reward_size=0)  # whose actor sees both critics too
    if shape.batch_norm:
        make = partial(td3.CategoricalTD3Loss, v_min=-5, v_max=5, atoms=ATOMS)
    learner = td3.TD3Learner(make(td3.make_actor(shape), critics, bounds=(-1, 1)), batch_size=BATCH)
    ended = torch.rand(ROWS, 1) < 0.01
    after = {"observation": torch.randn(ROWS, OBSERVATIONS), "reward": torch.rand(ROWS, 1)}
    rows = {"observation": torch.randn(ROWS, OBSERVATIONS), "action": torch.rand(ROWS, ACTIONS)}
    rows |= {"next": after | {"done": ended, "terminated": ended}}
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(ROWS))
    buffer.extend(TensorDict(rows, [ROWS]))
    return partial(learner.learn, buffer, UPDATES)


def encoder_step(*, compiled: bool) -> Callable[[], object]:
    """The gradient of DrQ-v2's encoder, on three stacked colour frames of 84×84."""
    layers = [nn.Conv2d(9, 32, 3, stride=2), *(nn.Conv2d(32, 32, 3) for _ in range(3))]
    encoder = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))
    pixels = torch.randint(256, (CAMERA_BATCH, 9, 84, 84), dtype=torch.uint8)

    def step(pixels: torch.Tensor) -> dict[int, torch.Tensor]:
        loss = encoder(pixels / 255 - 0.5).square().mean()
        return dict(enumerate(torch.autograd.grad(loss, list(encoder.parameters()))))

    return partial(Captured(step, name="encoder", enabled=compiled), pixels)


def timed(call: Callable[[], object], threads: int, seconds: float) -> float:
    torch.set_num_threads(threads)
    return seconds_per_call(call, seconds=seconds, device="cpu")


def main(rounds: int = 9, seconds: float = 0.3, out: Path = RESULTS) -> None:
    """Time updates with normalised networks, and a convolutional encoder.

    Args:
        rounds: how many times each is timed.
        seconds: the length of one timing.
        out: the folder for the tables and the JSON.
    """
    report = Report("networks", out, device="cpu", packages=[])
    torch.manual_seed(0)
    calls = {name: updates(**kind) for name, kind in KINDS.items()}
    calls |= {"eager": encoder_step(compiled=False), "compiled": encoder_step(compiled=True)}
    for call in [*calls.values()] * 3:  # compiles, and passes the first audits
        call()
    tasks = {(name, n): partial(timed, calls[name], n, seconds) for name in calls for n in (1, 2)}
    times = interleave(tasks, rounds=rounds)

    def row(name: str, scale: float) -> list[str]:
        return [name, *(spread(times[name, threads], scale=scale) for threads in (1, 2))]

    threads = ["ms on one thread", "ms on two"]
    report.table(["An update", *threads], [row(name, 1e3 / UPDATES) for name in KINDS])
    report.table(["DrQ-v2's encoder", *threads], [row(name, 1e3) for name in ("eager", "compiled")])
    for name in list(KINDS)[1:]:
        report.result(f"{name}: time against plain", ratio(times[name, 1], times["plain", 1]))
        report.result(f"{name}: two threads against one", ratio(times[name, 2], times[name, 1]))
    for count in 1, 2:
        speed = ratio(times["eager", count], times["compiled", count])
        report.result(f"DrQ-v2's encoder on {count} threads: speed against eager PyTorch", speed)
    report.finish(seconds={f"{name}, {count}": one for (name, count), one in times.items()})


if __name__ == "__main__":
    tyro.cli(main)
