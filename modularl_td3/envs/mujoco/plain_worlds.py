"""Worlds on plain MuJoCo, one after the other, on the CPU."""

import copy

import mujoco
import numpy as np
import torch

from modularl_td3.envs.mujoco.worlds import DERIVED, STATE, WITH_CONSTANTS, Stepping, Worlds
from modularl_td3.errors import RunError

CAUSES = {
    "mjWARN_BADCTRL": "got a NaN or infinite action. Check the policy, or lower the learning rate",
    **dict.fromkeys(
        ("mjWARN_CONTACTFULL", "mjWARN_CNSTRFULL"),
        "had too many contacts. Raise the model's <size memory=...>",
    ),
    **dict.fromkeys(
        ("mjWARN_BADQPOS", "mjWARN_BADQVEL", "mjWARN_BADQACC"),
        "diverged. Lower the model's timestep, or add damping or armature",
    ),
}
WARNINGS = [int(getattr(mujoco.mjtWarning, name)) for name in CAUSES]


class PlainWorlds(Worlds):
    """The tensors are the state. One MjData does every world's step."""

    def __init__(self, model: mujoco.MjModel, count: int, stepping: Stepping) -> None:
        self._stepping, self._data = stepping, mujoco.MjData(model)
        self._models = [copy.copy(model) if stepping.parameters else model for _ in range(count)]

        def for_each_world(source: object, name: str) -> np.ndarray:
            one = np.asarray(getattr(source, name), np.float32)
            return np.repeat(one[None], count, 0)

        names = (*STATE, *DERIVED * stepping.derives)
        arrays = {name: for_each_world(self._data, name) for name in names}
        vars(self).update({name: torch.from_numpy(array) for name, array in arrays.items()})
        self._time = arrays.pop("time")
        pairs = {
            k: (a.reshape(count, -1), getattr(self._data, k).reshape(-1))
            for k, a in arrays.items()
            if a.size
        }
        self._inputs = [pair for name, pair in pairs.items() if name not in DERIVED]
        self._derived = [pair for name, pair in pairs.items() if name in DERIVED]
        self._outputs = [pair for name, pair in pairs.items() if name != "ctrl"]
        own = stepping.parameters
        self.parameters = {name: torch.from_numpy(for_each_world(model, name)) for name in own}
        self.faulty, self.placed = torch.zeros(2, count, 1, dtype=torch.bool)
        self._fault: tuple[int, str] | None = None

    def step(self) -> None:
        stepping, data, warnings = self._stepping, self._data, self._data.warning.number
        for world, model in enumerate(self._models):
            self._load(world)
            mujoco.mj_step(model, data, stepping.frame_skip)
            if stepping.derives:
                if not stepping.lags:
                    mujoco.mj_forward(model, data)
                mujoco.mj_rnePostConstraint(model, data)
            for tensor, own in self._outputs:
                tensor[world] = own
            self._time[world] = data.time
            if warnings.any():  # MuJoCo has reset the world, and would go on in silence
                causes = (c for c, n in zip(CAUSES.values(), warnings[WARNINGS], strict=True) if n)
                if cause := next(causes, None):
                    self._fault, self.faulty[world] = self._fault or (world, cause), True
                warnings[:] = 0

    def refresh(self) -> None:
        stepping, data = self._stepping, self._data
        for world in self.placed.numpy().nonzero()[0].tolist():
            model = self._models[world]
            for name, values in self.parameters.items():
                getattr(model, name)[:] = values[world].numpy()
            if WITH_CONSTANTS & self.parameters.keys():
                mujoco.mj_setConst(model, data)
            if stepping.derives:
                self._load(world)
                mujoco.mj_forward(model, data)
                mujoco.mj_rnePostConstraint(model, data)
                data.cfrc_ext[:] *= not stepping.lags
                for tensor, own in self._derived:
                    tensor[world] = own

    def check(self, task: str) -> None:
        if self._fault is not None:
            raise RunError(f"World {self._fault[0]} of {task} {self._fault[1]}.")

    def clear_faults(self) -> None:
        self._fault = None
        self.faulty.zero_()

    def first_world(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        self._load(0)
        mujoco.mj_forward(self._models[0], self._data)
        return self._models[0], self._data

    def _load(self, world: int) -> None:
        for tensor, own in self._inputs:
            own[:] = tensor[world]
        self._data.time = self._time[world]
