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
MODES = 4  # of each action's distribution: one normal would fill the gap between on and off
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
    """Critics of a fixed policy, and a density of how the logged actions differ from its own.

    A row has "state", "next_state", "reward", "goes_on", a "weights" entry for each critic, and
    "offset": the logged action minus the policy's. A value is the return over the steps that are
    left, so that it can be compared with the log's own episodes of `length` steps.
    """

    def __init__(self, states: int, actions: int, *, gamma: float, length: int) -> None:
        super().__init__()
        self.gamma, self.length = gamma, length
        self.critics = Networks(CRITICS, states + actions + 1, 1)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.offsets = Networks(1, states, 3 * MODES * actions)

    def phases(self) -> list[Phase]:
        follow = SoftUpdate(self.critics, self.targets, tau=TAU).step
        return [
            Phase("critic", self.value_loss, self.critics.parameters, after=follow),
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
        return -_log_density(batch["offset"], *self._mixture(batch["state"])).mean()

    def values(
        self, state: Tensor, offset: Tensor, left: Tensor, critics: Networks | None = None
    ) -> Tensor:
        """Return [critics, batch], which is 0 where no step is left."""
        steps = self._discounted(left)
        inputs = torch.cat([state, offset, steps[:, None] / self._discounted(self.length)], -1)
        return (critics or self.critics)(inputs).squeeze(-1) * (
            steps * self._discounted(self.length)
        ).sqrt()

    def rarity(self, state: Tensor) -> Tensor:
        """Return how rare each of the policy's actions is in the log, as [batch, actions].

        Where the logged actions are normal, this is the distance in standard deviations.
        """
        shares, means, spreads = mixture = self._mixture(state)
        centre = (shares.exp() * means).sum(-1, keepdim=True)
        variance = (shares.exp() * (spreads.square() + (means - centre).square())).sum(-1)
        return (-2 * _log_density(0 * variance, *mixture) - variance.log()).clamp(min=0).sqrt()

    def _mixture(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the modes' log shares, means and spreads, [batch, actions, modes] each."""
        shares, means, spreads = self.offsets(state)[0].unflatten(-1, (3, -1, MODES)).unbind(1)
        apart = torch.arange(MODES) * (2 / (MODES - 1)) - 1
        return shares.log_softmax(-1), means + apart, F.softplus(spreads) + LEAST_SPREAD

    def _discounted(self, steps: Tensor | int) -> Tensor:
        return steps if self.gamma == 1 else (1 - self.gamma**steps) / (1 - self.gamma)  # type: ignore[return-value]


def _log_density(offset: Tensor, shares: Tensor, means: Tensor, spreads: Tensor) -> Tensor:
    """Without the normal distribution's constant."""
    distances = (offset[..., None] - means) / spreads
    return (shares - distances.square() / 2 - spreads.log()).logsumexp(-1)
