"""Teaches an actor the actions of the controller that filled the replay buffer."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import ReplayBuffer

from modularl_td3.console import console
from modularl_td3.defaults import LinearDecay
from modularl_td3.errors import RunError
from modularl_td3.learners.learner import Learner
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.heads import ActionInput
from modularl_td3.objectives.phase import Phase

UPDATES, BATCH_STEPS, RATE = 4000, 128, 2e-3
REACH = 0.995  # of the half-range; aiming at a bound would drive tanh to where it has no gradient
MOST_ERROR, MOST_UNEXPLAINED = 0.1, 0.5  # in half-ranges, and as a share of the actions' variance


class NotImitated(RunError):
    """The actor cannot do what the controller did."""


class ImitationLoss(nn.Module):
    def __init__(self, actor: Any, spaces: Architecture) -> None:
        super().__init__()
        self.actor, self.to_unit = actor, ActionInput(spaces)

    def forward(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        wanted = self.to_unit(batch["action"]).clamp(-REACH, REACH).flatten(0, -2)
        own = self.actor(batch.select(*self.actor.in_keys, strict=False))["action"]
        error = (self.to_unit(own).flatten(0, -2) - wanted).square().mean()
        return error, {"variance": wanted.var(0).mean()}


def imitate(
    actor: nn.Module,
    spaces: Architecture,
    buffer: ReplayBuffer,
    *,
    first_row: int,
    after: Callable[[], object] | None,
    compile: bool,
) -> None:
    """Learn from the buffer's rows from `first_row` on, or raise `NotImitated`.

    `after` follows each of the actor's usual updates, such as a projection of its weights.
    """
    loss = ImitationLoss(actor, spaces)
    phase = Phase(
        "imitation", loss, actor.parameters, lr=LinearDecay(RATE, 0.99, UPDATES), after=after
    )
    learner, rows = Learner(loss, phases=[phase], compile=compile), len(buffer)
    size = max(2, BATCH_STEPS // buffer[:1].numel())  # a row may be a sequence
    # Not `learn`, which would change the buffer's priorities.
    metrics = [
        learner.update(buffer[torch.randint(first_row, rows, (size,))]) for _ in range(UPDATES)
    ]
    last: Any = torch.stack(metrics[-UPDATES // 20 :]).mean()
    error, variance = float(last["loss_imitation"]), float(last["variance"])
    if not (error <= MOST_ERROR**2 or error <= MOST_UNEXPLAINED * variance):
        raise NotImitated(
            f"The policy cannot imitate the controller, so it has not taken over: it is off by "
            f"{error**0.5:.0%} of half the action range. Put what the controller remembers, such "
            "as an integral, into the observation, or give the networks a history."
        )
    console.print(
        f"The policy imitates the controller, with an error of {error**0.5:.1%} "
        "of half the action range."
    )
