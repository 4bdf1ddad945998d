"""Many worlds of one MuJoCo model, with their state as torch tensors that share Warp's memory."""

import warnings
from importlib.resources import files
from pathlib import Path

import mujoco
import mujoco_warp as mjw
import torch
import warp as wp
from torch import Tensor

from modularl_td3.envs.mujoco.faults import inspect_worlds
from modularl_td3.envs.mujoco.runtime import Graph, announcing_first_build, warp_device


def load_model(xml_file: str) -> mujoco.MjModel:
    """Compile one of Gymnasium's model files."""
    path = files("gymnasium") / "envs" / "mujoco" / "assets" / xml_file
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*settotalmass")  # in half_cheetah.xml
        model = mujoco.MjSpec.from_file(str(path)).compile()
    model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON  # humanoid.xml asks for PGS; Warp has none
    if not (model.dof_frictionloss.any() or model.tendon_frictionloss.any()):
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_FRICTIONLOSS  # saves an idle kernel
    return model


class Simulator:
    """Steps N worlds by graph replay. The tensors are live views: clone what you hand out.

    `qpos`, `qvel` and `warmstart` are the whole state. As in MuJoCo, a step leaves the quantities
    derived from them (`xpos`, `cinert`, ...) as its last evaluation of the dynamics saw them,
    which is slightly before the new `qpos`. Gymnasium reads them like that, so the tasks do too.
    """

    def __init__(
        self,
        xml_file: str,
        *,
        num_worlds: int,
        frame_skip: int,
        max_contacts: int,
        max_constraints: int,
        body_quantities: bool,
        device: torch.device,
    ) -> None:
        self.model = load_model(xml_file)
        self.dt = self.model.opt.timestep * frame_skip
        self._frame_skip = frame_skip
        self._body_quantities = body_quantities

        where = warp_device(device)
        with wp.ScopedDevice(where), announcing_first_build(Path(xml_file).stem, where):
            self._model = mjw.put_model(self.model)
            self._model.opt.warn_overflow = False  # the kernels would print; `faults` reports
            if where.is_cpu:
                # A CPU block has one thread. Told so, the solver runs in one launch: 8% faster.
                self._model.block_dim.solve_megakernel = 1
            self._data = data = mjw.make_data(
                self.model, nworld=num_worlds, nconmax=max_contacts, njmax=max_constraints
            )
            self._faulty = wp.zeros(num_worlds, dtype=bool)
            self._step = Graph(self._record_step, where)
            self._refresh = Graph(self._record_refresh, where) if body_quantities else None
            wp.synchronize_device(where)  # the set-up ran on Warp's stream; torch's takes over

        self.qpos: Tensor = wp.to_torch(data.qpos)  # [N, nq]
        self.qvel: Tensor = wp.to_torch(data.qvel)  # [N, nv]
        self.warmstart: Tensor = wp.to_torch(data.qacc_warmstart)  # [N, nv]
        self.ctrl: Tensor = wp.to_torch(data.ctrl)  # [N, nu]
        self.faults: Tensor = wp.to_torch(data.overflow)  # [N] sticky bits, see faults.py
        self.faulty: Tensor = wp.to_torch(self._faulty).unsqueeze(-1)  # [N, 1] as of the last step
        # Meaningful only with `body_quantities`:
        self.xpos: Tensor = wp.to_torch(data.xpos)  # [N, bodies, 3]
        self.xipos: Tensor = wp.to_torch(data.xipos)  # [N, bodies, 3]
        self.cinert: Tensor = wp.to_torch(data.cinert)  # [N, bodies, 10]
        self.cvel: Tensor = wp.to_torch(data.cvel)  # [N, bodies, 6]
        self.cfrc_ext: Tensor = wp.to_torch(data.cfrc_ext)  # [N, bodies, 6]
        self.qfrc_actuator: Tensor = wp.to_torch(data.qfrc_actuator)  # [N, nv]

    def step(self) -> None:
        """Hold `ctrl` for `dt` seconds."""
        self._step()

    def place(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> None:
        """Start the worlds in `mask` ([N, 1]) afresh from the given state. Then call `refresh`."""
        self.qpos.copy_(qpos.where(mask, self.qpos))
        self.qvel.copy_(qvel.where(mask, self.qvel))
        self.warmstart.masked_fill_(mask, 0)

    def refresh(self) -> None:
        """Derive the bodies' quantities as at an episode's start, in the worlds that go on too."""
        if self._refresh is not None:
            self._refresh()

    def _record_step(self) -> None:
        data = self._data
        for _ in range(self._frame_skip):
            mjw.step(self._model, data)
        if self._body_quantities:
            mjw.rne_postconstraint(self._model, data)  # fills cfrc_ext
        arrays = [data.qpos, data.qvel, data.ctrl, data.overflow, self._faulty]
        wp.launch(inspect_worlds, dim=data.nworld, inputs=arrays)

    def _record_refresh(self) -> None:
        """What the tasks read of mj_resetData and mj_forward, without running the solver."""
        mjw.kinematics(self._model, self._data)
        mjw.com_pos(self._model, self._data)
        mjw.com_vel(self._model, self._data)
        self._data.qfrc_actuator.zero_()  # motors with no control yet
        self._data.cfrc_ext.zero_()  # mj_forward does not compute it
