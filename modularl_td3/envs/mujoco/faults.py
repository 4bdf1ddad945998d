"""What can go wrong in a world, as bits beside those that MuJoCo Warp sets itself."""

import warp as wp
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
    CONTACTS: "had too many contacts. Raise {task}.max_contacts and build the env again",
    BAD_ACTION: "got a NaN or infinite action. Check the policy, or lower the learning rate",
    DIVERGED: f"diverged: the state is not finite or beyond {EXPLODED:.0e}. "
    "Lower the model's timestep, or use backend='gymnasium'",
}


@wp.func
def has_exploded(value: float) -> bool:
    return wp.isnan(value) or wp.abs(value) > EXPLODED


@wp.kernel(enable_backward=False)
def inspect_worlds(
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    ctrl: wp.array2d[float],
    faults: wp.array[int],
    faulty: wp.array[bool],
) -> None:
    """Add bad numbers to each world's `faults`, and sum up in `faulty` whether any matters."""
    world = wp.tid()
    bits = faults[world]
    for i in range(qpos.shape[1]):
        if has_exploded(qpos[world, i]):
            bits |= DIVERGED
    for i in range(qvel.shape[1]):
        if has_exploded(qvel[world, i]):
            bits |= DIVERGED
    for i in range(ctrl.shape[1]):
        if not wp.isfinite(ctrl[world, i]):
            bits |= BAD_ACTION
    faults[world] = bits
    faulty[world] = (bits & ~HARMLESS) != 0


def raise_on_faults(faults: Tensor, task: str) -> None:
    """Copy the bits to the CPU, and name the first cause."""
    faults = faults.cpu()
    for bits, report in REPORTS.items():
        if worlds := (faults & bits).nonzero().flatten().tolist():
            raise RunError(
                f"{len(worlds)} of {len(faults)} {task} worlds (the first is world {worlds[0]}) "
                f"{report.format(task=task)}."
            )
