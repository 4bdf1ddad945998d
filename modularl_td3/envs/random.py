"""Random numbers for resets, as a hash of (seed, environment, episode, draw).

No generator runs: a row's episodes do not depend on the other rows, on torch's global RNG, or on
how many resets were computed and then masked away.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

WORD = 2**32 - 1


def scramble(word: Tensor) -> Tensor:
    """Permute 32-bit words held in int64. Multipliers below 2**31 keep products from overflow."""
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & WORD
    return word ^ (word >> 15)


class Draws:
    """The random numbers of one episode in each of N environments. Each call gives new ones."""

    def __init__(self, key: Tensor) -> None:
        self._key = key  # [N, 1]
        self._used = 0

    def uniform(self, low: float | Tensor, high: float | Tensor, size: int = 1) -> Tensor:
        """Draw [N, size] float32 numbers between `low` and `high`."""
        return low + (high - low) * self._unit(size)

    def normal(self, size: int = 1) -> Tensor:
        """Draw [N, size] standard normal float32 numbers (Box-Muller)."""
        radius = torch.sqrt(-2 * torch.log(self._unit(size)))
        return radius * torch.cos(2 * math.pi * self._unit(size))

    def _unit(self, size: int) -> Tensor:
        slots = torch.arange(self._used, self._used + size, device=self._key.device)
        self._used += size
        word = scramble(self._key ^ scramble(slots))
        # The midpoints of 2**23 cells are exact in float32, and are never 0 or 1.
        return ((word >> 9).float() + 0.5) / 2**23


class EpisodeRandom(nn.Module):
    """Hands out each episode's random numbers. All its state is in buffers, changed in place."""

    keys: Tensor
    episode: Tensor

    def __init__(self, num_envs: int, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(num_envs, 2, dtype=torch.int64, device=device))
        self.register_buffer("episode", torch.zeros(num_envs, 1, dtype=torch.int64, device=device))
        self.seed(None)

    def seed(self, seed: int | None) -> None:
        """Start again from episode 0. None takes entropy from the system."""
        keys = np.random.default_rng(seed).integers(WORD + 1, size=self.keys.shape)
        self.keys.copy_(torch.from_numpy(keys))
        self.episode.zero_()

    def at_step(self, elapsed: Tensor) -> Draws:
        """Return the numbers of one step of the present episodes. `elapsed` is [N, 1]."""
        return Draws(scramble(self._key() ^ scramble((elapsed + 1) & WORD)))

    def next_episode(self, mask: Tensor) -> Draws:
        """Move the rows in `mask` ([N, 1], bool) on by an episode. Discard the others' draws."""
        self.episode.add_(mask)
        return Draws(self._key())

    def _key(self) -> Tensor:
        first, second = self.keys.split(1, dim=-1)
        return scramble(scramble(first ^ (self.episode & WORD)) ^ second)
