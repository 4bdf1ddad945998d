"""What a policy would have done at each step of a log."""

import copy
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from modularl_td3.collectors.acting import hidden_keys, under_next
from modularl_td3.errors import InputError
from modularl_td3.modules.entries import dotted
from modularl_td3.replay.steps import DONE, REWARD, TERMINATED, TRUNCATED


@torch.no_grad()
def along_the_log(policy: Any, log: TensorDictBase) -> tuple[Tensor, Tensor]:
    """Return the policy's action and its memory, side by side, before and after each step."""
    now = log.exclude("next", "action")
    after = log["next"].exclude(*(key[1] for key in (REWARD, DONE, TERMINATED, TRUNCATED)))
    after["is_init"] = torch.zeros_like(now["is_init"])
    hidden = hidden_keys(policy)
    if missing := [key for key in policy.in_keys if key not in now and key not in hidden]:
        raise InputError(
            f"The policy reads {(name := dotted(missing[0]))!r}, which the log lacks. Name its "
            f"columns, as in columns={{'observation': {{{name!r}: ...}}}}."
        )
    policy = copy.deepcopy(policy).to("cpu").eval()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        first = copy.deepcopy(policy)(now[:2].copy()).get("action", None)
        if first is None or first.numel() != log["action"][:2].numel():
            found = "no 'action'" if first is None else f"actions of shape {list(first.shape[1:])}"
            raise InputError(
                f"The policy writes {found}, but the log's have shape "
                f"{list(log['action'].shape[1:])}. Use a log of the policy's own task."
            )
        if not hidden and "is_init" not in policy.in_keys:
            return _written(policy(now), []), _written(policy(after), [])
        return _step_by_step(policy, now, after.select(*now.keys()))


def _step_by_step(policy: Any, now: TensorDictBase, after: TensorDictBase) -> tuple[Tensor, Tensor]:
    """Each episode is a row of one batch. One that has ended sees its last observation again."""
    starts = now["is_init"].flatten().nonzero().flatten()
    ends = torch.cat([starts[1:], torch.tensor([len(now)])])
    state: dict[Any, Tensor] = {}
    hidden, rows, outputs = hidden_keys(policy), [], []
    for step in range(int((ends - starts).max()) + 1):
        seen = after[(starts + step).minimum(ends) - 1] if step else now[starts]
        written = policy(seen.update(state))
        state = {key: written[under_next(key)] for key in hidden}
        is_inside = starts + step <= ends
        rows.append((starts + step + torch.arange(len(starts)))[is_inside])
        outputs.append(_written(written, list(state.values()))[is_inside])
    in_order = torch.cat(outputs)[torch.cat(rows).argsort()]  # an episode has one more than steps
    before = torch.arange(len(now)) + now["is_init"].flatten().cumsum(0) - 1
    return in_order[before], in_order[before + 1]


def _written(step: TensorDictBase, state: list[Tensor]) -> Tensor:
    parts = [step["action"], *state, *step.select("history", strict=False).values()]
    return torch.cat([part.reshape(len(step), -1).float() for part in parts], -1)
