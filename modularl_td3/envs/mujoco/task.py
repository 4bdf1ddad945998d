"""What all MuJoCo tasks share: episodes, resets, snapshots and the health check."""

from abc import abstractmethod
from typing import ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from modularl_td3 import devices
from modularl_td3.envs.base import Observation, Outcome, Snapshot
from modularl_td3.envs.mujoco.faults import raise_on_faults
from modularl_td3.envs.mujoco.simulator import Simulator
from modularl_td3.envs.random import Draws, EpisodeRandom
from modularl_td3.envs.staged import StagedEnv
from modularl_td3.errors import InputError


class MujocoTask(StagedEnv):
    """A task sets the class attributes, and writes `observe` and `judge` over `self.sim`."""

    xml_file: ClassVar[str]
    frame_skip: ClassVar[int]
    observation_size: ClassVar[int]
    reset_noise: ClassVar[float]
    max_episode_steps: int = 1000
    body_quantities: ClassVar[bool] = False  # whether the task reads more than qpos and qvel
    # Room per world. A floor contact takes 4 constraint rows, and a joint at its limit takes 1.
    max_contacts: ClassVar[int] = 10
    max_constraints: ClassVar[int] = 40

    def __init__(self, *, num_envs: int = 1, device: torch.device | str = "cpu") -> None:
        if num_envs < 1:
            raise InputError(f"num_envs is {num_envs}, but must be at least 1.")
        device = torch.device(device)
        # Spare rows slow a CPU down. A GPU's runs are far longer, so they meet rarer poses.
        room = 1 if device.type == "cpu" else 2
        sim = Simulator(
            self.xml_file,
            num_worlds=num_envs,
            frame_skip=self.frame_skip,
            max_contacts=room * self.max_contacts,
            max_constraints=room * self.max_constraints,
            body_quantities=self.body_quantities,
            device=device,
        )
        low, high = sim.model.actuator_ctrlrange.astype(np.float32).T
        super().__init__(
            num_envs=num_envs,
            observation_space=Box(-np.inf, np.inf, (self.observation_size,)),
            action_space=Box(low, high),
            device=sim.qpos.device,
        )
        self.sim = sim
        self._may_look = not devices.is_accelerator(device)  # whether reading a flag is free
        self._random = EpisodeRandom(num_envs, self.device)
        self._rest_pose = sim.qpos.new_tensor(sim.model.qpos0)
        self._elapsed = sim.qpos.new_zeros(num_envs, 1, dtype=torch.int64)
        # Kept because a reset recomputes the derived quantities of the worlds that go on too.
        self._observation = sim.qpos.new_zeros(num_envs, self.observation_size)

    @abstractmethod
    def observe(self) -> Tensor:
        """Return a fresh [N, observation_size] tensor."""

    @abstractmethod
    def judge(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reward of the step just taken and whether it terminated, [N, 1] each."""

    def initial_velocity(self, draws: Draws) -> Tensor:
        """Draw the [N, nv] velocities that episodes start with."""
        return draws.uniform(-self.reset_noise, self.reset_noise, self.sim.model.nv)

    def begin_step(self, action: Tensor) -> None:
        sim = self.sim
        if action.shape != sim.ctrl.shape:
            raise InputError(
                f"the action has shape {list(action.shape)}, but {type(self).__name__} needs "
                f"{list(sim.ctrl.shape)}: one row per environment."
            )
        sim.ctrl.copy_(action.detach())

    def run_step(self) -> None:
        self.sim.step()

    def end_step(self) -> Outcome:
        sim = self.sim
        reward, terminated = self.judge(sim.ctrl)
        if not self._may_look:
            # Until the next check, nothing can learn from a faulty world without showing it.
            reward = reward.masked_fill(sim.faulty, torch.nan)
        elif sim.faulty.any():
            self.check_health()
        observation = self.observe()
        self._observation.copy_(observation)
        truncated = self._elapsed.add_(1) >= self.max_episode_steps
        return Outcome({"observation": observation}, reward, terminated, truncated)

    def restart(self, mask: Tensor) -> Observation:
        if self._may_look and not mask.any():
            return {"observation": self._observation.clone()}
        return super().restart(mask)

    def begin_restart(self, mask: Tensor) -> None:
        draws = self._random.next_episode(mask)
        noise = draws.uniform(-self.reset_noise, self.reset_noise, self.sim.model.nq)
        self.sim.place(mask, self._rest_pose + noise, self.initial_velocity(draws))

    def run_restart(self) -> None:
        self.sim.refresh()

    def end_restart(self, mask: Tensor) -> Observation:
        self._elapsed.masked_fill_(mask, 0)
        observation = self.observe().where(mask, self._observation)
        self._observation.copy_(observation)
        return {"observation": observation}

    def check_health(self) -> None:
        """Raise `RunError` if a world ever overflowed or diverged. Only `restore` clears that."""
        raise_on_faults(self.sim.faults, type(self).__name__)

    def snapshot(self) -> Snapshot:
        self.check_health()
        state = {name: tensor.clone() for name, tensor in self._state().items()}
        return {"task": type(self).__name__, **state}

    def restore(self, snapshot: Snapshot) -> None:
        task, state = type(self).__name__, self._state()
        if snapshot.get("task") != task:
            raise InputError(
                f"the snapshot is of task {snapshot.get('task')!r}, not of the batched {task}. "
                "Restore it into the env and backend that made it."
            )
        for name, tensor in state.items():
            shape = list(snapshot[name].shape) if name in snapshot else "missing"
            if shape != list(tensor.shape):
                raise InputError(
                    f"the snapshot's {name} is {shape}, but {task} needs {list(tensor.shape)}. "
                    "Build the env with the num_envs that the snapshot was taken with."
                )
        for name, tensor in state.items():
            tensor.copy_(snapshot[name])
        self.sim.faults.zero_()

    def to(self, device: torch.device | str) -> Self:  # type: ignore[override]
        if torch.empty(0, device=device).device != self.device:
            raise InputError(
                f"{type(self).__name__} cannot move from {self.device} to {device}. "
                f"Build it there: make_env(..., device='{device}')."
            )
        return self

    def _set_seed(self, seed: int | None) -> None:
        self._random.seed(seed)

    def _state(self) -> dict[str, Tensor]:
        """Name every tensor that the future depends on."""
        return {
            "qpos": self.sim.qpos,
            "qvel": self.sim.qvel,
            "warmstart": self.sim.warmstart,
            "elapsed": self._elapsed,
            "observation": self._observation,
            **self._random.state_dict(prefix="random_"),
        }
