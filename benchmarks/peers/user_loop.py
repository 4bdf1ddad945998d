"""A researcher's own update loop, written once and run on TorchRL's loss and on ours."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl import objectives
from torchrl.data import Bounded

import modularl_td3
from benchmarks.peers import workload
from benchmarks.peers.torchrl_td3 import make_networks
from benchmarks.peers.workload import POLICY_DELAY, SIZES
from modularl_td3.bench.harness import Report, interleave, ratio, seconds_per_call, spread

SIZE = SIZES["small"]
BATCHES = 16
PEER = "torchrl-eager"
# By contender: its label, its loss and its target updater.
LOSSES: dict[str, tuple[str, Any, Any]] = {
    PEER: ("TorchRL's `TD3Loss`", objectives.TD3Loss, objectives.SoftUpdate),
    "ours-eager": ("Our `TD3Loss`", modularl_td3.TD3Loss, modularl_td3.SoftUpdate),
    "ours": (
        "Our `TD3Loss(compile=True)`",
        partial(modularl_td3.TD3Loss, compile=True),
        modularl_td3.SoftUpdate,
    ),
}
STYLES = {"separate": "`value_loss` and `actor_loss`", "whole": "the loss as a whole"}

Seconds = dict[str, dict[str, list[float]]]  # per update: by style, contender and round


def make_loss(name: str, device: str, **options: Any) -> Any:
    spec = Bounded(-2, 2, (SIZE.actions,), device=device)
    networks = make_networks(SIZE, spec, device)
    loss = LOSSES[name][1](*networks, action_spec=spec, loss_function="l2", **options)
    loss.make_value_estimator(gamma=workload.GAMMA)
    return loss


def make_cycle(name: str, loss: Any, style: str, device: str) -> Callable[[], None]:
    """Return a function that does the updates of one policy delay."""
    actor_adam, critic_adam = (
        torch.optim.Adam(list(params.flatten_keys().values()), lr=workload.LR, fused=True)
        for params in (loss.actor_network_params, loss.qvalue_network_params)
    )
    targets = LOSSES[name][2](loss, tau=workload.TAU)
    batches = itertools.cycle(_transitions(device).unbind(0))

    def step(adam: torch.optim.Adam) -> None:
        adam.step()
        adam.zero_grad()

    def separate(batch: TensorDictBase, actor_is_due: bool) -> None:
        loss.value_loss(batch)[0].backward()
        step(critic_adam)
        if actor_is_due:
            loss.actor_loss(batch)[0].backward()

    def whole(batch: TensorDictBase, actor_is_due: bool) -> None:
        losses = loss(batch)
        critics = losses["loss_qvalue"]
        (critics + losses["loss_actor"] if actor_is_due else critics).backward()
        step(critic_adam)

    def cycle() -> None:
        for count in range(1, POLICY_DELAY + 1):
            # A copy, as a replay buffer would give: the losses write into their batch.
            (whole if style == "whole" else separate)(next(batches).copy(), count == POLICY_DELAY)
        step(actor_adam)
        targets.step()

    return cycle


def measure(names: Sequence[str], device: str, *, rounds: int, seconds: float) -> Seconds:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    tasks = {}
    for style, name in itertools.product(STYLES, (name for name in LOSSES if name in names)):
        torch.manual_seed(0)
        cycle = make_cycle(name, make_loss(name, device), style, device)
        cycle()  # whatever compiles does so here
        tasks[style, name] = partial(seconds_per_call, cycle, seconds=seconds, device=device)
    results: Seconds = {}
    for (style, name), cycles in interleave(tasks, rounds=rounds).items():
        results.setdefault(style, {})[name] = [cycle / POLICY_DELAY for cycle in cycles]
    return results


def add_results(report: Report, results: Seconds) -> None:
    rows = [
        [LOSSES[name][0], *(spread(results[style][name], scale=1e3) for style in STYLES)]
        for name in results["separate"]
    ]
    columns = [f"ms per update, calling {calls}" for calls in STYLES.values()]
    report.table([f"A user's loop: {SIZE}", *columns], rows)
    report.text(
        f"The loop has one thread, a policy delay of {POLICY_DELAY}, PyTorch's fused Adam and each "
        "library's `SoftUpdate`. Its batches of random transitions are drawn beforehand."
    )
    for style, by_name in results.items():
        for name in (name for name in by_name if name != PEER and PEER in by_name):
            label = f"{LOSSES[name][0]} in a user's loop, calling {STYLES[style]}"
            report.result(f"{label}: speed against TorchRL's", ratio(by_name[PEER], by_name[name]))


def _transitions(device: str) -> TensorDict:
    generator = torch.Generator().manual_seed(0)

    def uniform(size: int) -> torch.Tensor:
        return 2 * torch.rand(BATCHES, SIZE.batch_size, size, generator=generator) - 1

    ended = uniform(1) > 0.98
    after = {"observation": uniform(SIZE.observations), "reward": uniform(1)}
    entries = {"observation": uniform(SIZE.observations), "action": 2 * uniform(SIZE.actions)}
    entries |= {"next": after | {"done": ended, "terminated": ended}}
    return TensorDict(entries, batch_size=[BATCHES, SIZE.batch_size], device=device)
