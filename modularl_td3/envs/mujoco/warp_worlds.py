"""Worlds on MuJoCo Warp. Their tensors share Warp's memory, and a step replays one graph."""

import copy

import mujoco
import mujoco_warp as mjw
import numpy as np
import torch
import warp as wp

from modularl_td3.envs.mujoco.faults import inspect_worlds, raise_on_faults
from modularl_td3.envs.mujoco.runtime import Graph, announcing_first_build, warp_device
from modularl_td3.envs.mujoco.worlds import DERIVED, STATE, WITH_CONSTANTS, Stepping, Worlds
from modularl_td3.errors import InputError

CONSTANTS = (
    *("body_subtreemass", "body_invweight0", "dof_invweight0", "tendon_invweight0"),
    "actuator_acc0",
)


@wp.kernel(enable_backward=False)
def weigh_sliders(
    dofs: wp.array[int],
    bodies: wp.array[int],
    mass: wp.array2d[float],
    of_bodies: wp.array2d[wp.vec2],
    of_dofs: wp.array2d[float],
) -> None:
    """MuJoCo gives a body that only slides the inverse of its mass. Warp's `set_const` does not."""
    world, index = wp.tid()
    dof = dofs[index]
    inverse = 1.0 / mass[world % mass.shape[0], bodies[dof]]
    of_bodies[world, bodies[dof]] = wp.vec2(inverse, 0.0)
    of_dofs[world, dof] = inverse


class WarpWorlds(Worlds):
    """`capacity` is the most contacts, and the most rows of constraints, in a world."""

    def __init__(
        self,
        model: mujoco.MjModel,
        count: int,
        stepping: Stepping,
        *,
        capacity: tuple[int, int],
        name: str,
        device: torch.device,
    ) -> None:
        self._stepping, model = stepping, copy.copy(model)
        self._sets_constants = not WITH_CONSTANTS.isdisjoint(stepping.parameters)
        if not (model.dof_frictionloss.any() or model.tendon_frictionloss.any()):
            model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_FRICTIONLOSS  # an idle kernel
        own = [*stepping.parameters, *CONSTANTS * self._sets_constants]
        where = warp_device(device)
        with wp.ScopedDevice(where):
            try:
                self._model = mjw.put_model(model, batch_sizes=dict.fromkeys(own, count))
            except (NotImplementedError, ValueError) as error:
                raise InputError(
                    f"MuJoCo Warp lacks a feature of {name}'s model: {error} Remove it, or use "
                    "plain MuJoCo on the CPU, with backend='gymnasium'."
                ) from error
        with wp.ScopedDevice(where), announcing_first_build(name, where):
            self._model.opt.warn_overflow = False  # the kernels would print; `check` reports
            if where.is_cpu:
                # A CPU block has one thread. Told so, the solver runs in one launch: 8% faster.
                self._model.block_dim.solve_megakernel = 1
            self._data = data = mjw.make_data(
                model, nworld=count, nconmax=capacity[0], njmax=capacity[1]
            )
            self._faulty, self._kept = wp.zeros(count, dtype=bool), wp.clone(data.qacc_warmstart)
            sliding = np.flatnonzero(model.body_simple[model.dof_bodyid] == 2)
            self._sliding = wp.array(sliding, dtype=int)
            self._step = Graph(self._record_step, where)
            needs_refresh = stepping.derives or self._sets_constants
            self._refresh = Graph(self._record_refresh, where) if needs_refresh else None
            wp.synchronize_device(where)  # the set-up ran on Warp's stream; torch's takes over

        for field in (*STATE, *DERIVED * stepping.derives):
            setattr(self, field, wp.to_torch(getattr(data, field)))
        self.parameters = {k: wp.to_torch(getattr(self._model, k)) for k in stepping.parameters}
        self._faults = wp.to_torch(data.overflow)  # [worlds] sticky bits, see faults.py
        self.faulty = wp.to_torch(self._faulty).unsqueeze(-1)
        self.placed = torch.zeros_like(self.faulty)

    def step(self) -> None:
        self._step()

    def refresh(self) -> None:
        if self._refresh is not None:
            self._refresh()

    def check(self, task: str) -> None:
        raise_on_faults(self._faults, task)

    def clear_faults(self) -> None:
        self._faults.zero_()

    def _record_step(self) -> None:
        stepping, data = self._stepping, self._data
        for _ in range(stepping.frame_skip):
            mjw.step(self._model, data)
        if stepping.derives:
            if not stepping.lags:
                self._forward()
            mjw.rne_postconstraint(self._model, data)  # fills cfrc_ext
        arrays = [data.qpos, data.qvel, data.ctrl, data.overflow, self._faulty]
        wp.launch(inspect_worlds, dim=data.nworld, inputs=arrays)

    def _record_refresh(self) -> None:
        stepping, model, data = self._stepping, self._model, self._data
        if self._sets_constants:
            mjw.set_const(model, data, restore=False)
            arrays = [
                model.dof_bodyid,
                model.body_mass,
                model.body_invweight0,
                model.dof_invweight0,
            ]
            size = (data.nworld, len(self._sliding))
            wp.launch(weigh_sliders, dim=size, inputs=[self._sliding, *arrays])
        if not stepping.derives:
            return
        if stepping.lags and not model.nsensor:  # which spares the solver
            mjw.kinematics(model, data)
            mjw.com_pos(model, data)
            mjw.com_vel(model, data)
            data.qfrc_actuator.zero_()
            data.actuator_force.zero_()
        else:
            self._forward()
            mjw.rne_postconstraint(model, data)
        if stepping.lags:
            data.cfrc_ext.zero_()  # as after mj_forward alone

    def _forward(self) -> None:
        """Looking at a world must not change where its solver next starts."""
        wp.copy(self._kept, self._data.qacc_warmstart)
        mjw.forward(self._model, self._data)
        wp.copy(self._data.qacc_warmstart, self._kept)
