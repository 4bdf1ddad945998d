"""Cuts each env's steps into sequences, for a recurrent network to learn from."""

import torch
from tensordict import TensorDictBase

from modularl_td3.columns import STEPS
from modularl_td3.replay.steps import Holding, as_batch, columns_of, end_episodes, extent

NEXT_INIT = ("next", "is_init")


class Sequences(Holding):
    """Turns [env, time] steps into [env, sequence] rows of `length` steps, which overlap by half.

    A sequence may cross an episode's end. A network starts from the stored state at its first step,
    and again at each "is_init".
    """

    out_keys = (NEXT_INIT,)

    def __init__(self, length: int, n_steps: int) -> None:
        super().__init__()
        self.length, self.n_steps = length, n_steps

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        steps = columns_of(batch)
        # A window that its episode cuts short repeats the next observation of the one before it.
        is_short = steps[STEPS] < self.n_steps if STEPS in steps else False
        steps = self.after_held(steps | {NEXT_INIT: steps["is_init"] | is_short})
        stride, total = self.length // 2, extent(steps)[1]
        count = max(0, (total - self.length) // stride + 1)
        self.held = {key: value[:, count * stride :] for key, value in steps.items()}
        time = torch.arange(max(total, self.length), device=steps["is_init"].device)
        time = time.unfold(0, self.length, stride)[:count]  # [sequence, length]
        return as_batch({key: value[:, time] for key, value in steps.items()})

    def cut(self) -> None:
        if self.held and extent(self.held)[1]:
            end_episodes(self.held)
