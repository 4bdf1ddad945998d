"""A model's joints, bodies, sites and sensors by name, and the parameters that may vary."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modularl_td3.envs.mujoco.worlds import Worlds
from modularl_td3.errors import InputError
from modularl_td3.suggestions import suggest

COUNTS = {"joint": "njnt", "body": "nbody", "site": "nsite", "sensor": "nsensor"}
COUNTS |= {"geom": "ngeom", "actuator": "nu"}
# For each parameter, what it is a property of, and the fields of mjModel that it scales.
PARAMETERS = {
    "mass": ("body", ("body_mass", "body_inertia")),
    "friction": ("geom", ("geom_friction",)),
    "gain": ("actuator", ("actuator_gainprm", "actuator_biasprm")),
    "stiffness": ("joint", ("jnt_stiffness",)),
    "damping": ("dof", ("dof_damping",)),
    "armature": ("dof", ("dof_armature",)),
    "frictionloss": ("dof", ("dof_frictionloss",)),
}
FIELDS = {
    "joint": {"qpos": "qpos", "qvel": "qvel"},
    "body": {name: name for name in ("xpos", "xquat", "xipos", "cvel", "cfrc_ext", "subtree_com")},
    "site": {"xpos": "site_xpos", "xquat": "site_xquat"},
}


class Names:
    """Plain dicts, which a traced step can read without calling MuJoCo."""

    def __init__(self, model: Any) -> None:
        def spans(starts: np.ndarray, end: int) -> list[slice]:
            return list(map(slice, starts.tolist(), [*starts.tolist()[1:], end]))

        self._ids = {
            kind: {getattr(model, kind)(n).name: n for n in range(getattr(model, count))}
            for kind, count in COUNTS.items()
        }
        self._spans = {
            "qpos": spans(model.jnt_qposadr, model.nq),
            "qvel": spans(model.jnt_dofadr, model.nv),
            "sensordata": spans(model.sensor_adr, model.nsensordata),
        }

    def id(self, kind: str, name: str) -> int:
        if not name or name not in self._ids[kind]:
            known = [other for other in self._ids[kind] if other]
            raise InputError(
                f"The model has no {kind} named {name!r}, only {known}. {suggest(name, known)}"
            )
        return self._ids[kind][name]

    def index(self, kind: str, name: str, field: str) -> int | slice:
        number = self.id(kind, name)
        return self._spans[field][number] if field in self._spans else number

    def span(self, kind: str, name: str | None) -> slice:
        if name is None:
            return slice(None)
        if kind == "dof":
            return self._spans["qvel"][self.id("joint", name)]
        return slice(number := self.id(kind, name), number + 1)


class Part:
    """One joint, body or site. Its attributes are MuJoCo's fields, as live [worlds, ...] views."""

    def __init__(self, worlds: Worlds, names: Names, kind: str, name: str) -> None:
        names.id(kind, name)
        self._worlds, self._names, self._kind, self._name = worlds, names, kind, name

    def __getattr__(self, attribute: str) -> Tensor:
        fields = {} if attribute.startswith("_") else FIELDS[self._kind]
        if attribute == "xmat" and "xquat" in fields:
            return rotation_matrix(self.xquat)
        if attribute not in fields:
            raise AttributeError(f"It has no {attribute!r}, only {', '.join(fields)}.")
        index = self._names.index(self._kind, self._name, field := fields[attribute])
        return getattr(self._worlds, field)[:, index]


def rotation_matrix(quaternion: Tensor) -> Tensor:
    """[..., 4], with the real part first, to [..., 3, 3]."""
    w, x, y, z = quaternion.unbind(-1)
    entries = [
        *(0.5 - y * y - z * z, x * y - w * z, x * z + w * y),
        *(x * y + w * z, 0.5 - x * x - z * z, y * z - w * x),
        *(x * z - w * y, y * z + w * x, 0.5 - x * x - y * y),
    ]
    return 2 * torch.stack(entries, -1).unflatten(-1, (3, 3))


class Varied(NamedTuple):
    """The entries of one field of mjModel that a factor scales."""

    field: str
    span: slice


def varied_by(key: Any, model: Any, names: Names) -> list[Varied]:
    """`key` is a parameter, or a parameter and the name of what has it."""
    parameter, name = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
    if parameter not in PARAMETERS:
        raise InputError(
            f"randomize returned {key!r}, but a key is one of {', '.join(PARAMETERS)}, or one of "
            "them and a name, as in ('mass', 'torso')."
        )
    kind, fields = PARAMETERS[parameter]
    span = names.span(kind, name)
    if not getattr(model, fields[0])[span].any():
        raise InputError(
            f"randomize scales {key!r}, which is 0 in the model. Give it a value there."
        )
    if parameter == "gain" and (model.actuator_gaintype[span] > 1).any():  # not fixed or affine
        raise InputError(f"randomize scales {key!r}, but a muscle has no plain gain. Leave it out.")
    return [Varied(field, span) for field in fields]
