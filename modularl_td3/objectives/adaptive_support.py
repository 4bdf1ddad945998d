"""The range of returns that distributional critics must cover."""

import torch
from torch import Tensor, nn

from modularl_td3 import checks

REMEMBERED_BATCHES = 1000
MARGIN = 1.25  # beyond the largest reward or value, since a distribution spreads around its mean
EPISODES = 4  # a better policy may last this many times as long as those in the buffer


class AdaptiveSupport(nn.Module):
    """Evenly spaced returns, symmetric around 0, whose range follows what a loss learns from.

    The range is `reach` times the return of a typical reward: the rewards' root mean square, summed
    over the discount's horizon or, where episodes are short, over a few episodes. It grows further
    to hold the largest reward, and the values that the critics learn. So it has the rewards' unit.

    Args:
        atoms: how many returns it holds.
        low, high: an end that stays where it is.

    >>> support = AdaptiveSupport(5, reach=2)
    >>> support.observe(torch.full((8,), 3.0), torch.zeros(8).bool(), gamma=0.5)
    >>> support()
    tensor([-12.,  -6.,   0.,   6.,  12.])
    """

    batches: Tensor
    reward_square: Tensor
    ending: Tensor  # the share of steps that terminate
    largest_reward: Tensor
    largest_value: Tensor
    edge: Tensor

    def __init__(
        self, atoms: int, *, reach: float = 2.5, low: float | None = None, high: float | None = None
    ) -> None:
        super().__init__()
        self.atoms = checks.count("atoms", atoms, least=2)
        self.reach = checks.amount("reach", reach)
        self.low, self.high = low, high
        for name in "batches", "reward_square", "ending", "largest_reward", "largest_value", "edge":
            self.register_buffer(name, torch.zeros(()))

    def forward(self) -> Tensor:
        """Return the [atoms] returns. They span ±1 until a reward is other than 0."""
        edge = self.edge.where(self.edge > 0, 1)
        low, high = -edge, edge
        if self.low is not None:
            low, high = torch.full_like(edge, self.low), edge + max(self.low, 0)
        if self.high is not None:
            high = torch.full_like(edge, self.high)
            low = min(self.high, 0) - edge if self.low is None else low
        return low.lerp(
            high, torch.arange(self.atoms, device=edge.device).to(edge) / (self.atoms - 1)
        )

    @torch.no_grad()
    def observe(
        self,
        rewards: Tensor,
        terminated: Tensor,
        gamma: float | Tensor,
        steps: Tensor | None = None,
    ) -> None:
        """Take in a batch. With `steps`, each reward is the sum over that many."""
        rewards = rewards.to(self.edge.dtype)
        steps = torch.ones_like(rewards) if steps is None else steps.to(rewards.dtype)
        share = 1 / self.batches.add_(1).clamp_(max=REMEMBERED_BATCHES)
        self.reward_square.lerp_(rewards.square().mean() / steps.square().mean(), share)
        self.ending.lerp_(terminated.to(rewards.dtype).mean() / steps.mean(), share)
        self.largest_reward.copy_(self.largest_reward.maximum(rewards.abs().amax()))
        horizon = 1 / (self.ending / EPISODES).clamp(min=1 - gamma).clamp(min=1e-3)
        typical = self.reach * self.reward_square.sqrt() * horizon
        self.edge.copy_(typical.maximum(MARGIN * self.largest_reward.maximum(self.largest_value)))

    @torch.no_grad()
    def observe_values(self, values: Tensor) -> None:
        """Take in the means of a batch's target distributions."""
        # Follow slowly: a wider support inflates the predicted values, which would widen it again.
        largest = values.abs().amax().to(self.edge.dtype) * (self.edge > 0)
        self.largest_value.lerp_(largest, 1 / REMEMBERED_BATCHES)
