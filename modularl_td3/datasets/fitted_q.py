"""Fitted Q evaluation (Le, Voloshin and Yue, 2019, arXiv 1903.08738), as a loss for `Learner`."""

import copy
from itertools import pairwise

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn import functional as F

from modularl_td3.objectives.phase import Phase
from modularl_td3.objectives.soft_update import SoftUpdate

CRITICS, WIDTH, TAU = 4, 64, 0.1
LEAST_SPREAD = 0.01  # of the actions' scale: a difference below this does not matter


class Networks(nn.Module):
    """Several MLPs of one shape, from [batch, inputs] to [count, batch, outputs]."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in pairwise((inputs, WIDTH, WIDTH, outputs)):
            self.weights.append(torch.randn(count, fan_in, fan_out) / fan_in**0.5)
            self.biases.append(0.3 * torch.randn(count, 1, fan_out))
        self.weights[-1].data.zero_(), self.biases[-1].data.zero_()

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs.expand(len(self.weights[0]), *inputs.shape)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            hidden = torch.baddbmm(bias, F.relu(hidden) if depth else hidden, weight)
        return hidden


class FittedQ(nn.Module):
    """Critics of a fixed policy, and a normal model of how the logged actions differ from its own.

    A row has "state", "next_state", "reward", "goes_on", a "weights" entry for each critic, and
    "offset": the logged action minus the policy's. A value is the return over the steps that are
    left, so that it can be compared with the log's own episodes of `length` steps.
    """

    def __init__(self, states: int, actions: int, *, gamma: float, length: int) -> None:
        super().__init__()
        self.gamma, self.length = gamma, length
        self.critics = Networks(CRITICS, states + actions + 1, 1)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.offsets = Networks(1, states, 2 * actions)

    def phases(self) -> list[Phase]:
        follow = SoftUpdate(self.critics, self.targets, tau=TAU).step
        return [
            Phase("critics", self.value_loss, self.critics.parameters, after=follow),
            Phase("offsets", self.offset_loss, self.offsets.parameters, every=4),
        ]

    def value_loss(self, batch: TensorDictBase) -> Tensor:
        left = (torch.rand_like(batch["reward"]) * self.length).floor() + 1
        with torch.no_grad():
            after = self.values(batch["next_state"], 0 * batch["offset"], left - 1, self.targets)
            target = batch["reward"] + self.gamma * batch["goes_on"] * after
        errors = self.values(batch["state"], batch["offset"], left) - target
        return (batch["weights"].T * errors.square()).mean()

    def offset_loss(self, batch: TensorDictBase) -> Tensor:
        mean, spread = self.offset_model(batch["state"])
        return (((batch["offset"] - mean) / spread).square() / 2 + spread.log()).mean()

    def values(
        self, state: Tensor, offset: Tensor, left: Tensor, critics: Networks | None = None
    ) -> Tensor:
        """Return [critics, batch], which is 0 where no step is left."""
        steps = self._discounted(left)
        inputs = torch.cat([state, offset, steps[:, None] / self._discounted(self.length)], -1)
        return (critics or self.critics)(inputs).squeeze(-1) * (
            steps * self._discounted(self.length)
        ).sqrt()

    def offset_model(self, state: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = self.offsets(state)[0].chunk(2, dim=-1)
        return mean, F.softplus(spread) + LEAST_SPREAD

    def _discounted(self, steps: Tensor | int) -> Tensor:
        return steps if self.gamma == 1 else (1 - self.gamma**steps) / (1 - self.gamma)  # type: ignore[return-value]
