"""`MuJoCoEnv`: a user's MJCF model as a batched environment."""

import sys
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from modularl_td3 import checks, devices
from modularl_td3.envs.base import Observation, Outcome, Snapshot
from modularl_td3.envs.mujoco.names import Names, Part, varied_by
from modularl_td3.envs.mujoco.physics import make_worlds
from modularl_td3.envs.mujoco.reward_terms import RewardTerms
from modularl_td3.envs.mujoco.task_tensors import TaskTensors, noise_spreads, write_rows
from modularl_td3.envs.mujoco.worlds import STATE, Stepping
from modularl_td3.envs.random import Draws, EpisodeRandom
from modularl_td3.envs.staged import StagedEnv
from modularl_td3.errors import InputError, import_extra
from modularl_td3.suggestions import suggest

PRIVILEGED = "privileged"
PICTURE_SIZE = 480


class MuJoCoEnv(StagedEnv):
    """Many worlds of an MJCF model. A task sets `xml`, and writes `observe` and `rewards`.

    Its methods work on tensors with one row for each world. They must not turn a tensor into a
    Python value (use `torch.where`, not `if` or `.item()`), so that they can be compiled.
    `__init__` calls each once, so a subclass sets its own attributes before `super().__init__`.

    Args:
        physics: "warp" for MuJoCo Warp, or "mujoco" for plain MuJoCo on the CPU. `make_env` and
            `train` take Warp on a GPU or with `backend="batched"`, and else plain MuJoCo.
        max_episode_steps, observation_noise: replace the class's.

    Attributes:
        xml: The model's file, beside the class's own or in the working folder, or its text.
        frame_skip: The model's steps in one step of the env.
        max_episode_steps: The time limit, or None.
        observation_noise: The standard deviation of the noise on the observation: a number, one
            for each feature, or a dict of those by entry.
        action_space: A `Box` for `apply_action`. By default, the actuators' ranges.
        max_contacts, max_constraints: The most in each of Warp's worlds: by default twice
            what random controls need. An overflow is an error.
        reads_bodies: False makes steps quicker, and leaves only the joints to read.
        lags: True leaves bodies, sites and sensors one substep behind the joints, as Gymnasium's
            tasks read them. That saves a forward pass.
        camera: The name or number of the camera for a video. -1 is the free one.
        model: The `mujoco.MjModel`.
        data: The worlds' fields, such as `data.qpos` and `data.xpos`, as live tensors.
        state: The task's own tensors, from `initial_state` and `update_state`.
        default_qpos: The model's own pose, [1, nq].
        dt: The seconds of one step.

    >>> class Slider(MuJoCoEnv):
    ...     xml = '''<mujoco><worldbody><body><joint name="x" type="slide" axis="1 0 0"/>
    ...         <geom size=".1"/></body></worldbody>
    ...         <actuator><motor joint="x" ctrlrange="-9 9"/></actuator></mujoco>'''
    ...
    ...     def observe(self):
    ...         return torch.cat([self.joint("x").qpos, self.joint("x").qvel], -1)
    ...
    ...     def rewards(self, action):
    ...         return {"distance": -(self.joint("x").qpos - 1).abs()}
    >>> Slider(num_envs=8, physics="mujoco").rollout(5)["next", "observation"].shape
    torch.Size([8, 5, 2])
    """

    xml: str | Path = ""
    frame_skip: int = 1
    max_episode_steps: int | None = 1000
    observation_noise: Any = 0
    action_space: spaces.Box | None = None
    max_contacts: int | None = None
    max_constraints: int | None = None
    reads_bodies: bool = True
    lags: bool = False
    camera: str | int = -1

    info_means: RewardTerms

    def __init__(
        self,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        *,
        physics: str = "warp",
        max_episode_steps: int | None = None,
        observation_noise: Any = None,
    ) -> None:
        count, device = checks.count("num_envs", num_envs, least=1), torch.device(device)
        if device.type not in ("cpu", "cuda"):
            raise InputError(f"MuJoCo cannot run on {device}. Use device='cpu' or 'cuda'.")
        import_extra("mujoco", extra="mujoco", purpose=(name := type(self).__name__))
        from modularl_td3.envs.mujoco.models import control_space

        model = self.load_model()
        super().__init__(
            num_envs=count,
            observation_space=spaces.Dict(),  # known once `observe` has run
            action_space=control_space(model) if self.action_space is None else self.action_space,
            device=device,
        )
        if max_episode_steps is not None:
            self.max_episode_steps = checks.count("max_episode_steps", max_episode_steps, least=1)
        self.model, self._names = model, Names(model)
        self.dt = model.opt.timestep * checks.count("frame_skip", self.frame_skip, least=1)
        self.metadata = {"render_fps": 1 / self.dt}
        self._random = EpisodeRandom(count, self.device)
        self._elapsed = torch.zeros(count, 1, dtype=torch.int64, device=self.device)
        self._action = self.full_action_spec["action"].zero()
        self._may_sync = physics == "mujoco" or not devices.is_accelerator(device)
        self._rows = TaskTensors(name, count)
        self._renderer: Any = None

        keys = self.randomize(self._random.at_step(self._elapsed))
        self._varied = {key: varied_by(key, model, self._names) for key in keys}
        stepping = Stepping(
            frame_skip=self.frame_skip,
            derives=self.reads_bodies,
            lags=self.lags,
            parameters=sorted({one.field for v in self._varied.values() for one in v}),
        )
        limits = (self.max_contacts, self.max_constraints)
        self.data = make_worlds(physics, model, count, stepping, limits, name, self.device)
        self._nominal = {k: t[:1].clone() for k, t in self.data.parameters.items()}
        used = [name for name in STATE if getattr(self.data, name).numel()]
        self._rest = {name: getattr(self.data, name)[:1].clone() for name in used}
        self.default_qpos = self._rest["qpos"]
        self.state: dict[str, Tensor] = {}
        # Cached, as a reset may overwrite derived fields in the worlds that were not reset.
        self._observation: Observation = {}
        self._noise: dict[str, Tensor] = {}
        self._try_out(self.observation_noise if observation_noise is None else observation_noise)

    # What a task writes.

    @abstractmethod
    def observe(self) -> Tensor | Mapping[str, Tensor]:
        """Return what the policy sees, as [worlds, ...] or a dict of such entries."""

    @abstractmethod
    def rewards(self, action: Tensor) -> Mapping[str, Tensor]:
        """Return the terms of the last step's reward, [worlds] each. They are summed and logged."""

    def terminated(self) -> Tensor | bool:
        """Return in which worlds the last step ended the episode. By default in none."""
        return False

    def privileged(self) -> Tensor | None:
        """Return an entry that only the critics observe, and that gets no noise."""
        return None

    def initial_state(self, random: Draws) -> Mapping[Any, Tensor]:
        """Draw an episode's start in every world, with `random.uniform` and `random.normal`.

        A key is "qpos", "qvel", "act", "mocap_pos" or "mocap_quat", one joint's as in
        ("qpos", "elbow"), or any other name for an entry of `state`. The rest is as in the model.
        """
        return {}

    def update_state(self, random: Draws) -> Mapping[str, Tensor]:
        """Return new entries of `state`. It runs after each start and after each step's reward."""
        return {}

    def randomize(self, random: Draws) -> Mapping[Any, Tensor]:
        """Draw factors for the model's parameters in each world's next episode, [worlds, 1] each.

        A key is a parameter and a name, as in ("mass", "torso"), or a parameter alone for all that
        have it: a body's "mass", a geom's "friction", an actuator's "gain", or a joint's "damping",
        "armature", "frictionloss" or "stiffness".
        """
        return {}

    def apply_action(self, action: Tensor) -> None:
        """Write an action into `data.ctrl`, before each step."""
        self.data.ctrl.copy_(action)

    def load_model(self) -> Any:
        """Return the `mujoco.MjModel` of `xml`. A task may change it, or build its own."""
        from modularl_td3.envs.mujoco.models import load_model

        if not self.xml:
            raise InputError(f"{type(self).__name__} has no model. Set its xml to an MJCF file.")
        owner = next((kind for kind in type(self).mro() if "xml" in vars(kind)), type(self))
        file = getattr(sys.modules.get(owner.__module__), "__file__", None)
        return load_model(self.xml, file and Path(file).parent)

    # What it reads.

    def joint(self, name: str) -> Any:
        """Return a joint's `qpos` and `qvel`, which are [worlds, 1] for a hinge or a slide."""
        return Part(self.data, self._names, "joint", name)

    def body(self, name: str) -> Any:
        """Return a body's `xpos`, `xquat`, `xmat`, `xipos`, `cvel`, `cfrc_ext`, `subtree_com`."""
        return Part(self.data, self._names, "body", name)

    def site(self, name: str) -> Any:
        """Return a site's `xpos`, `xquat` and `xmat`, which is [worlds, 3, 3]."""
        return Part(self.data, self._names, "site", name)

    def sensor(self, name: str) -> Tensor:
        """Return a sensor's values, [worlds, size]."""
        return self.data.sensordata[:, self._names.index("sensor", name, "sensordata")]

    def parameter(self, parameter: str, name: str | None = None) -> Tensor:
        """Return each world's present value of a parameter that `randomize` varies, [worlds, K]."""
        if (key := parameter if name is None else (parameter, name)) not in self._varied:
            raise InputError(f"randomize varies only {list(self._varied)}, and not {key!r}.")
        field, span = self._varied[key][0]
        values = self.data.parameters[field][:, span]
        return values[..., 0] if values.ndim > 2 else values

    # The stages of a step and of a reset.

    def begin_step(self, action: Tensor) -> None:
        if action.shape != self._action.shape:
            raise InputError(
                f"the action has shape {list(action.shape)}, but {type(self).__name__} needs "
                f"{list(self._action.shape)}: one row per environment."
            )
        self.apply_action(self._action.copy_(action.detach()).clone())

    def run_step(self) -> None:
        self.data.step()

    def end_step(self) -> Outcome:
        if self._may_sync and self.data.faulty.any():
            self.check_health()
        terms = self._terms()
        self.info_means.add_terms(torch.cat(terms, -1))
        reward, terminated = sum(terms[1:], terms[0].clone()), self._terminated()
        if not self._may_sync:
            # Until the next check, nothing can learn from a faulty world without showing it.
            reward = reward.masked_fill(self.data.faulty, torch.nan)
        truncated = self._elapsed.add_(1) >= (self.max_episode_steps or 2**62)
        return Outcome(self._update_observation(None), reward, terminated, truncated)

    def restart(self, mask: Tensor) -> Observation:
        if self._may_sync and not mask.any():
            return {key: value.clone() for key, value in self._observation.items()}
        return super().restart(mask)

    def begin_restart(self, mask: Tensor) -> None:
        draws, data = self._random.next_episode(mask), self.data
        fresh = {k: rest.expand_as(getattr(data, k)).clone() for k, rest in self._rest.items()}
        own = {}
        for key, value in self.initial_state(draws).items():
            if isinstance(key, tuple) and len(key) == 2 and key[0] in ("qpos", "qvel"):
                target = fresh[key[0]][:, self._names.index("joint", key[1], key[0])]
            elif (target := fresh.get(key)) is None:  # type: ignore[assignment]
                own[key] = value
                continue
            target.copy_(self._rows.checked(f"initial_state's {key!r}", value, target.shape))
        self._rows.keep(self.state, own, mask)
        for name, value in fresh.items():
            write_rows(getattr(data, name), value, mask)
        scaled = {k: t.expand_as(data.parameters[k]).clone() for k, t in self._nominal.items()}
        for key, factor in self.randomize(draws).items():
            for field, span in self._varied[key]:
                part = scaled[field][:, span]
                count = part.shape[1] if factor.numel() > self.num_envs else 1
                factor = self._rows.checked(f"randomize's {key!r}", factor, (self.num_envs, count))
                part.mul_(factor[..., *[None] * (part.ndim - 2)])
        for field, value in scaled.items():
            write_rows(data.parameters[field], value, mask)
        data.placed.copy_(mask)

    def run_restart(self) -> None:
        self.data.refresh()

    def end_restart(self, mask: Tensor) -> Observation:
        self._elapsed.masked_fill_(mask, 0)
        return self._update_observation(mask)

    def _update_observation(self, mask: Tensor | None) -> Observation:
        """Update the task's state and the observation: in the worlds of `mask`, or in all."""
        draws = self._random.at_step(self._elapsed)
        self._rows.keep(self.state, self.update_state(draws), mask)
        seen = self.observe()
        entries = dict(seen) if isinstance(seen, Mapping) else {"observation": seen}
        for name, spread in self._noise.items():
            noise = draws.normal(entries[name][0].numel()).reshape(entries[name].shape)
            entries[name] = entries[name] + spread * noise
        if (privileged := self.privileged()) is not None:
            entries[PRIVILEGED] = privileged
        self._rows.keep(self._observation, entries, mask, dtype=torch.float32)
        return {key: value.clone() for key, value in self._observation.items()}

    def _terms(self) -> list[Tensor]:
        terms = self.rewards(self._action.clone())
        if not (isinstance(terms, Mapping) and terms):
            raise InputError("rewards must return a dict of terms, such as {'distance': -error}.")
        if self.info_means is None:
            self.info_means = RewardTerms(list(terms), self.device)
        if terms.keys() != set(self.info_means.names):
            raise InputError(
                f"rewards returned {list(terms)}, after {self.info_means.names} at first. Return "
                "the same terms at every step."
            )
        shape = (self.num_envs, 1)
        return [
            self._rows.checked(f"the reward {k!r}", terms[k], shape).float()
            for k in self.info_means.names
        ]

    def _terminated(self) -> Tensor:
        if isinstance(flags := self.terminated(), bool):
            return torch.full_like(self._elapsed, flags, dtype=torch.bool)
        if flags.dtype != torch.bool:
            raise InputError(f"terminated returned {flags.dtype}. Return a comparison's result.")
        return self._rows.checked("terminated", flags, self._elapsed.shape).clone()

    # Setting up.

    def _try_out(self, noise: Any) -> None:
        """Run each of the task's methods, to learn the names and shapes of what they return."""
        first = StagedEnv.restart(self, torch.ones_like(self._elapsed, dtype=torch.bool))
        self._terms(), self._terminated()
        self._random.seed(None)
        boxes: Any = {k: spaces.Box(-np.inf, np.inf, t.shape[1:]) for k, t in first.items()}
        self.declare_observations(spaces.Dict(list(boxes.items())))
        seen = [name for name in first if name != PRIVILEGED]
        self.actor_keys = seen if len(seen) < len(first) else None
        for key in self.state:
            self._check_state_name(key)
        self._noise = noise_spreads(noise, {name: first[name] for name in seen})

    def _check_state_name(self, key: Any) -> None:
        """A start that was meant for the simulation must not pass for the task's own state."""
        fault = f"{type(self).__name__} has a state named {key!r}."
        if not isinstance(key, str) or key in self._own_state() or key == "task":
            raise InputError(f"{fault} Rename it.")
        if key in STATE:
            raise InputError(f"{fault} Its model has no such field. Add one, or rename the state.")
        if hint := suggest(key, ("qpos", "qvel", "mocap_pos", "mocap_quat")):
            raise InputError(f"{fault} {hint} If not, rename it.")

    # Snapshots and pictures.

    def check_health(self) -> None:
        """Raise `RunError` if a world ever overflowed or diverged. Only `restore` clears that."""
        self.data.check(type(self).__name__)

    def snapshot(self) -> Snapshot:
        self.check_health()
        state = {name: tensor.clone() for name, tensor in (self._own_state() | self.state).items()}
        return {"task": type(self).__name__, **state}

    def restore(self, snapshot: Snapshot) -> None:
        task, state = type(self).__name__, self._own_state() | self.state
        if snapshot.get("task") != task:
            raise InputError(
                f"the snapshot is of task {snapshot.get('task')!r}, not of the batched {task}. "
                "Restore it into the env and backend that made it."
            )
        # Format versions 1 and 2 stored neither, and their tasks read neither.
        snapshot = {
            k: torch.zeros_like(state[k]) for k in ("time", "ctrl") if k in state
        } | snapshot
        for name, tensor in state.items():
            shape = list(snapshot[name].shape) if name in snapshot else "missing"
            if shape != list(tensor.shape):
                raise InputError(
                    f"the snapshot's {name} is {shape}, but {task} needs {list(tensor.shape)}. "
                    "Build the env with the num_envs that the snapshot was taken with."
                )
        for name, tensor in state.items():
            tensor.copy_(snapshot[name])
        self.data.clear_faults()
        self.data.placed.fill_(True)
        self.data.refresh()

    def enable_frames(self) -> None:
        """Frames need no preparation."""

    def frame(self) -> np.ndarray:
        """Draw world 0 of plain MuJoCo as an [H, W, 3] uint8 array."""
        import mujoco

        model, data = self.data.first_world()
        if self._renderer is None:
            most = model.vis.global_.offheight, model.vis.global_.offwidth
            self._renderer = mujoco.Renderer(model, *(min(PICTURE_SIZE, size) for size in most))
        self._renderer.update_scene(data, self.camera)
        return self._renderer.render()

    def close(self, *, raise_if_closed: bool = True) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None
        super().close(raise_if_closed=raise_if_closed)

    def to(self, device: torch.device | str) -> Self:  # type: ignore[override]
        if torch.empty(0, device=device).device != self.device:
            raise InputError(
                f"{type(self).__name__} cannot move from {self.device} to {device}. "
                f"Build it there: make_env(..., device='{device}')."
            )
        return self

    def _set_seed(self, seed: int | None) -> None:
        self._random.seed(seed)

    def _own_state(self) -> dict[str, Tensor]:
        """Name every tensor that the future depends on, but for the task's `state`."""
        return {
            **{name.removeprefix("qacc_"): getattr(self.data, name) for name in self._rest},
            **self.data.parameters,
            "elapsed": self._elapsed,
            **{
                k if k == "observation" else f"observation_{k}": t
                for k, t in self._observation.items()
            },
            **self._random.state_dict(prefix="random_"),
        }
