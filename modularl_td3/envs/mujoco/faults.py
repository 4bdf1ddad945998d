"""What can go wrong in a world, as bits beside those that MuJoCo Warp sets itself."""

import torch
from mujoco_warp import OverflowType
from torch import Tensor

from modularl_td3.errors import RunError

DIVERGED = int(OverflowType.BADQACC)
BAD_ACTION = 1 << 30
CONSTRAINTS = int(OverflowType.NEFC | OverflowType.NJMAX_NNZ)
# A solver that stops at its iteration limit is no fault: MuJoCo goes on from there too.
HARMLESS = int(OverflowType.ITERATIONS | OverflowType.LS_ITERATIONS)
CONTACTS = int(OverflowType.ALL) & ~(DIVERGED | CONSTRAINTS | HARMLESS)

EXPLODED = 1e6  # m, rad, m/s or rad/s; sound episodes stay within a few hundred

# Causes before their consequences: an overflow can make a world diverge.
REPORTS = {
    CONSTRAINTS: "ran out of constraint rows. Raise {task}.max_constraints and build the env again",
    CONTACTS: "ran out of room for contacts. Raise {task}.max_contacts and build the env again",
    BAD_ACTION: "got a NaN or infinite action. Check the policy, or lower the learning rate",
    DIVERGED: f"diverged: the state is not finite or beyond {EXPLODED:.0e}. "
    "Go on from the last checkpoint, or use backend='gymnasium'",
}


def flag_bad_numbers(faults: Tensor, *, state: Tensor, action: Tensor) -> None:
    """Add to `faults` ([N], int32) without reading the host. A NaN fails both comparisons."""
    sound_state = state.abs().amax(-1) < EXPLODED
    sound_action = action.abs().amax(-1) < torch.inf
    torch.where(sound_state, faults, faults | DIVERGED, out=faults)
    torch.where(sound_action, faults, faults | BAD_ACTION, out=faults)


def is_faulty(faults: Tensor) -> Tensor:
    """Tell which worlds' steps cannot be trusted."""
    return (faults & ~HARMLESS).bool()


def raise_on_faults(faults: Tensor, task: str) -> None:
    """Read the flags on the host, and name the first cause."""
    faults = faults.cpu()
    if not is_faulty(faults).any():
        return
    for bits, report in REPORTS.items():
        if worlds := (faults & bits).nonzero().flatten().tolist():
            raise RunError(
                f"{len(worlds)} of {len(faults)} {task} worlds (the first is world {worlds[0]}) "
                f"{report.format(task=task)}."
            )
