"""Builds a model's worlds on MuJoCo Warp or on plain MuJoCo, and imports only that one."""

from typing import Any

import torch

from modularl_td3.envs.mujoco.worlds import Stepping, Worlds
from modularl_td3.errors import InputError, import_extra
from modularl_td3.requirements import require_version


def make_worlds(
    physics: str,
    model: Any,
    count: int,
    stepping: Stepping,
    limits: tuple[int | None, int | None],  # of the contacts, and of the rows of constraints
    name: str,
    device: torch.device,
) -> Worlds:
    if model.npluginstate or getattr(model, "nhistory", 0):
        raise InputError(f"{name}'s model has delays or plugins with a state. Remove them.")
    if physics == "mujoco" and device.type == "cpu":
        from modularl_td3.envs.mujoco.plain_worlds import PlainWorlds

        return PlainWorlds(model, count, stepping)
    if physics != "warp":
        raise InputError(f"physics is {physics!r}, but must be 'warp', or 'mujoco' on a CPU.")
    import_extra("mujoco_warp", extra="warp", purpose=f"The batched {name}")
    require_version("mujoco-warp")
    from modularl_td3.envs.mujoco.models import capacity_for
    from modularl_td3.envs.mujoco.warp_worlds import WarpWorlds

    usual = (0, 0) if all(limits) else capacity_for(model)
    # Spare rows slow a CPU down. A GPU's runs are far longer, so they meet rarer poses.
    factor = 1 if device.type == "cpu" else 2
    contacts, rows = (factor * (a or b) for a, b in zip(limits, usual, strict=True))
    return WarpWorlds(model, count, stepping, capacity=(contacts, rows), name=name, device=device)
