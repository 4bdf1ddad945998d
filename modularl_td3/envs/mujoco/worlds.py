"""Many worlds of one MuJoCo model, as tensors. MuJoCo Warp or plain MuJoCo steps them."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from modularl_td3.errors import InputError

# The fields of mjData that a world's future depends on, and those that follow from them.
STATE = ("qpos", "qvel", "act", "mocap_pos", "mocap_quat", "time", "ctrl", "qacc_warmstart")
DERIVED = (
    *("xpos", "xquat", "xipos", "cinert", "cvel", "cfrc_ext", "subtree_com"),
    *("site_xpos", "site_xquat", "sensordata", "actuator_force", "qfrc_actuator"),
)
# A change of these changes constants that the solver reads.
WITH_CONSTANTS = frozenset({"body_mass", "dof_armature"})


@dataclass(frozen=True, kw_only=True)
class Stepping:
    frame_skip: int
    derives: bool  # whether DERIVED is read
    lags: bool  # whether DERIVED stays as the last substep saw it
    parameters: Collection[str]  # the fields of mjModel of which each world has its own


class Worlds(ABC):
    """Has each field of `STATE` and `DERIVED` as a live [worlds, ...] tensor."""

    qpos: Tensor
    qvel: Tensor
    ctrl: Tensor
    qacc_warmstart: Tensor
    faulty: Tensor  # [worlds, 1], as of the last step
    placed: Tensor  # [worlds, 1]: those that `refresh` must cover
    parameters: dict[str, Tensor]

    @abstractmethod
    def step(self) -> None:
        """Hold `ctrl` for `frame_skip` of the model's steps."""

    @abstractmethod
    def refresh(self) -> None:
        """Take over the parameters, and derive what an episode's start shows.

        That may also overwrite what was derived in the worlds that go on, but never their state.
        """

    @abstractmethod
    def check(self, task: str) -> None:
        """Raise `RunError` if a world has overflowed or diverged since `clear_faults`."""

    @abstractmethod
    def clear_faults(self) -> None: ...

    def __getattr__(self, name: str) -> Any:
        if name in DERIVED:
            raise InputError(f"{name} is not computed, as reads_bodies is False. Make it True.")
        raise AttributeError(f"The worlds have no {name!r}, only {', '.join(STATE + DERIVED)}.")
