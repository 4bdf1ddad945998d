"""The defaults of an update, which learners and recipes share. Importing this needs no PyTorch."""

from dataclasses import dataclass


class Usual:
    """Marks a value as only a default, which gives way to one that is declared or given."""


class UsualInt(Usual, int): ...


class UsualFloat(Usual, float): ...


class UsualTuple(Usual, tuple): ...


class UsualName(Usual, str): ...


LR = 3e-4
BETAS = (0.9, 0.999)
EPSILON = 1e-8
TAU = 0.005
POLICY_DELAY: int = UsualInt(2)
OFF = UsualFloat(0)
BATCH_SIZE = 256


@dataclass(frozen=True)
class LinearDecay:
    """A learning rate that loses the share `drop` over so many updates. It has no side effects."""

    first: float
    drop: float
    updates: int

    def __call__(self, count: int) -> float:
        return self.first * (1 - self.drop * min(count / self.updates, 1))
