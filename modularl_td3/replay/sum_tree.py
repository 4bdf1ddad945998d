"""A wide sum tree: a few batched tensor operations a level, and four levels for a million rows."""

import torch
from torch import Tensor

FAN_OUT = 32


class SumTree:
    """Draws slots in proportion to their mass. Nothing here synchronises a GPU."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        # Leaves first. Row r of a level holds the children of slot r of the level above.
        self.levels: list[Tensor] = []
        slots = capacity
        while not self.levels or slots > 1:
            slots = -(-slots // FAN_OUT)
            self.levels.append(torch.zeros(slots, FAN_OUT, device=device))

    def masses(self, index: Tensor) -> Tensor:
        return self.levels[0][index // FAN_OUT, index % FAN_OUT]

    def set(self, index: Tensor, mass: Tensor) -> None:
        """Write masses. A slot that is named twice must get the same mass both times."""
        for level in self.levels:
            row = index // FAN_OUT
            level.index_put_((row, index % FAN_OUT), mass)
            # Summing the children anew, where one could add the change, lets no error build up.
            index, mass = row, level.index_select(0, row).sum(-1)

    def draw(self, uniform: Tensor) -> Tensor:
        """Turn [level, batch] numbers in [0, 1) into [batch] slots."""
        position = torch.arange(FAN_OUT, device=uniform.device)
        index = torch.zeros_like(uniform[0], dtype=torch.long)
        for level, share in zip(reversed(self.levels), uniform, strict=True):
            children = level.index_select(0, index)  # [batch, FAN_OUT]
            ends = children.cumsum(-1)
            # The last child with mass that starts at or before the mark. The first one with mass
            # starts at exactly 0, so no rounding can lead to an empty slot.
            reached = (ends - children <= share[:, None] * ends[:, -1:]) & (children > 0)
            index = index * FAN_OUT + (position * reached).amax(-1)
        return index
