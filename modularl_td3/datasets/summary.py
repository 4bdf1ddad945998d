"""What a run keeps of its data set beside the rows, and the errors on those held out."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type

from modularl_td3.generators import generators_kept
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.heads import ActionInput
from modularl_td3.objectives.support.functional import evaluating, layers_of
from modularl_td3.objectives.td3 import TD3Loss

MARGIN = 0.1  # of the range of possible values; critics overshoot it a little while they learn


@dataclass(frozen=True)
class LogSummary:
    """With the replay buffer, this is all that a resume needs of a data set."""

    checksum: int
    value_range: tuple[float, float]  # of the discounted sums that its rewards allow
    held_out: dict[str, Any]  # nested tensors, shaped as a batch from the replay buffer

    def review(self, row: dict[str, float]) -> str | None:
        low, high = self.value_range
        margin = max(MARGIN * (high - low), 1)  # a new critic's values are up to about 1
        if low - margin <= row.get("q_value", 0) <= high + margin:
            return None
        return (
            f"At step {row['step']:,}, the critics' values have run away: their mean is "
            f"{row['q_value']:.4g}, but the data set's rewards allow only {low:.4g} to {high:.4g}. "
            "Keep the actor nearer to the logged actions (td3-bc does, and more so with a lower "
            "bc_alpha), or turn on layer_norm."
        )

    def errors(
        self, network: nn.Module, loss: nn.Module, architecture: Architecture
    ) -> dict[str, float]:
        """Return the losses on the held-out rows, and how far the policy is from their actions."""
        if not self.held_out:
            return {}
        device = next(network.parameters()).device
        batch = TensorDict(self.held_out, [len(self.held_out["action"])], device=device)
        networks = [network, loss, *(loss.networks() if isinstance(loss, TD3Loss) else ())]
        layers = [layer for one in networks for layer in one.modules()]
        with torch.no_grad(), generators_kept(), _buffers_kept(loss), evaluating(layers):
            with set_exploration_type(ExplorationType.DETERMINISTIC):
                action = network(batch.exclude("action"))["action"]
            errors = {"action_error": _distance(action, batch["action"], architecture)}
            with suppress(NotImplementedError):  # a loss may have nothing but phases
                errors |= {
                    name: value for name, value in loss(batch).items() if name.startswith("loss")
                }
        return {f"held_out_{name}": value.mean().item() for name, value in errors.items()}


def value_range(rewards: torch.Tensor, gamma: float) -> tuple[float, float]:
    if gamma == 1:
        return -math.inf, math.inf
    return min(rewards.min().item(), 0) / (1 - gamma), max(rewards.max().item(), 0) / (1 - gamma)


def _distance(action: torch.Tensor, logged: torch.Tensor, spaces: Architecture) -> torch.Tensor:
    """Squared and in half-ranges, or for discrete actions whether they differ."""
    if spaces.num_actions:
        return (action != logged).float()
    to_unit = ActionInput(spaces).to(action.device)
    return (to_unit(action) - to_unit(logged)).square()


@contextmanager
def _buffers_kept(loss: nn.Module) -> Iterator[None]:
    """A call of a loss may update statistics."""
    before = {b: b.clone() for layer in layers_of(loss) for b in layer.buffers(recurse=False)}
    try:
        yield
    finally:
        for buffer, values in before.items():
            if not torch.equal(buffer, values):
                buffer.copy_(values)
