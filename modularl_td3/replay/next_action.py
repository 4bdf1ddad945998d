"""The action that followed each step, as ReBRAC and SARSA need it."""

import torch
from tensordict import TensorDictBase

from modularl_td3.replay.steps import DONE, Holding, as_batch, columns_of

NEXT_ACTION, HAS_ACTION = ("next", "action"), ("next", "has_action")


class NextAction(Holding):
    """Adds ("next", "action") and ("next", "has_action") to consecutive [env, time] batches.

    The next action is the following step's, so each env's newest step waits for the next batch. An
    episode's last step has none: its flag is false, and its own action stands in. A batch that
    brings its next actions keeps them, with NaN for none.

    >>> from tensordict import TensorDict
    >>> action, done = torch.tensor([[1.0, 2.0, 3.0]]), torch.tensor([[False, True, False]])
    >>> steps = NextAction()(TensorDict(action=action, next={"done": done}, batch_size=[1, 3]))
    >>> steps["next", "action"].tolist(), steps["next", "has_action"].tolist()
    ([[2.0, 2.0]], [[[True], [False]]])
    """

    out_keys = (NEXT_ACTION, HAS_ACTION)

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        """Take the next [env, time] batch, and return the steps whose next action is settled."""
        if NEXT_ACTION in batch:
            given = batch[NEXT_ACTION].reshape(*batch.shape, -1)
            return _with_next(batch.copy(), batch[NEXT_ACTION], given.isfinite().all(-1))
        steps = self.after_held(columns_of(batch))
        self.held = {key: value[:, -1:] for key, value in steps.items()}
        settled = as_batch({key: value[:, :-1] for key, value in steps.items()})
        return _with_next(settled, steps["action"][:, 1:], ~settled[DONE])

    def flush(self) -> TensorDictBase | None:
        """Return the waiting steps, which have no next action, and forget them."""
        if (steps := self.release()) is None:
            return None
        return _with_next(steps, steps["action"], torch.zeros_like(steps[DONE]))


def _with_next(steps: TensorDictBase, action: torch.Tensor, known: torch.Tensor) -> TensorDictBase:
    flags = known.reshape(*steps.shape, *[1] * (action.ndim - steps.ndim))
    steps[NEXT_ACTION] = action.where(flags, steps["action"])
    return steps.set(HAS_ACTION, known.reshape(*steps.shape, 1))
