"""Loading an MJCF model, and what follows from it: the actions' bounds and Warp's buffer sizes."""

import copy
from pathlib import Path

import mujoco
import numpy as np
from gymnasium.spaces import Box

from modularl_td3.errors import InputError
from modularl_td3.paths import user_path

TRIAL_STEPS, HELD_STEPS = 3000, 30


def load_model(xml: str | Path, beside: Path | None) -> mujoco.MjModel:
    """A relative path is looked for beside the task's own file, and then in the working folder."""
    is_text = isinstance(xml, str) and xml.lstrip().startswith("<")
    places = (
        [] if is_text else [folder / user_path(xml) for folder in (beside, Path.cwd()) if folder]
    )
    path = next(filter(Path.is_file, places), None)
    if path is None and not is_text:
        looked = " or ".join(dict.fromkeys(map(str, places)))
        raise InputError(f"The model's file does not exist at {looked}. Correct xml.")
    try:
        spec = (
            mujoco.MjSpec.from_string(xml) if path is None else mujoco.MjSpec.from_file(str(path))
        )
        return spec.compile()
    except ValueError as error:
        raise InputError(
            f"MuJoCo cannot load {path or 'the model'}: {' '.join(str(error).split())}. "
            "Meshes, textures and included files are looked for beside it, or in its meshdir."
        ) from error


def control_space(model: mujoco.MjModel) -> Box:
    if not model.nu:
        raise InputError("The model has no actuator. Add one to its <actuator> section.")
    low, high = model.actuator_ctrlrange.astype(np.float32).T
    for index in np.flatnonzero(low >= high):
        raise InputError(
            f"The actuator {model.actuator(index).name or int(index)!r} has no range, but an "
            "action needs bounds. Give it a ctrlrange, or give the task an action_space."
        )
    return Box(low, high)


def capacity_for(model: mujoco.MjModel) -> tuple[int, int]:
    """Return the contacts and the rows of constraints to allow: twice the most at random controls.

    What every pair of geoms could need would make each step many times slower.
    """
    model, random, most = copy.copy(model), np.random.default_rng(0), np.zeros(2, int)
    data, (low, high) = mujoco.MjData(model), model.actuator_ctrlrange.T
    for step in range(TRIAL_STEPS):
        if step % HELD_STEPS == 0:  # the last third lets it come to rest
            data.ctrl = random.uniform(low, high) * (3 * step < 2 * TRIAL_STEPS)
        mujoco.mj_step(model, data)
        most = np.maximum(most, (data.ncon, data.nefc))
    # Warp keeps the pairs that are merely near among the contacts. An object may not have been met.
    geoms = int((model.geom_contype | model.geom_conaffinity).astype(bool).sum())
    return int(2 * most[0] + geoms + 8), int(2 * most[1] + model.njnt + 32)
