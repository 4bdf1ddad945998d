"""Stable-Baselines3's TD3 and DDPG models, as this package's networks.

A model.zip holds the weights in "policy.pth", and in "data" each other attribute as JSON: an object
as its pickle, which is never loaded here, and beside that its fields as text.
"""

import io
import json
import pickle
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.paths import user_path
from modularl_td3.policies.stable_baselines_spaces import (
    Unsupported,
    box_bounds,
    observation_entries,
)
from modularl_td3.policies.vec_normalize import normalizer_state
from modularl_td3.settings.network import ACTIVATIONS

POLICIES = "stable_baselines3.td3.policies"  # DDPG uses them too
EXTRACTORS = r"<class 'stable_baselines3\.common\.torch_layers\.(Flatten|Combined)Extractor'>"


@dataclass(frozen=True)
class SB3Model:
    """The state of `make_actor(architecture)` and of each `make_critic(critic_architecture)`."""

    architecture: Architecture
    actor: dict[str, Tensor]
    critic_architecture: Architecture
    critics: list[dict[str, Tensor]]


def is_sb3_model(path: str | Path) -> bool:
    path = _file(path)
    return path.is_file() and (path.suffix.lower() == ".zip" or _starts_as_zip(path))


def refuse_statistics(path: Path, vec_normalize: object) -> None:
    if vec_normalize is not None:
        raise InputError(f"vec_normalize is for Stable-Baselines3's models, not {path}. Drop it.")


def read_sb3(path: str | Path, vec_normalize: str | Path | None = None) -> SB3Model:
    path = _file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if not {"data", "policy.pth"} <= set(archive.namelist()):
                raise InputError(
                    f"{path} is no model of Stable-Baselines3, or was cut short: it lacks 'data' "
                    "or 'policy.pth'. Use a whole copy of what model.save wrote, or a run folder."
                )
            data = json.loads(archive.read("data"))
            _require_td3(data)
            stored = io.BytesIO(archive.read("policy.pth"))
        model = _convert(data, torch.load(stored, map_location="cpu", weights_only=True))
        state = normalizer_state(path, data, model.architecture.observations, vec_normalize)
    except InputError:
        raise
    except Unsupported as error:
        raise InputError(
            f"{path} {error}, which cannot be carried over. To keep its behaviour, record its "
            "episodes with Stable-Baselines3 and train on them with dataset=."
        ) from None
    except pickle.UnpicklingError:
        raise InputError(
            f"'policy.pth' in {path} holds more than tensors, and loading that could run code. "
            "Use a file that model.save wrote."
        ) from None
    except (
        *(OSError, EOFError, zipfile.BadZipFile, zlib.error),
        *(ValueError, LookupError, TypeError, AttributeError, RuntimeError),
    ) as error:
        raise InputError(
            f"{path} cannot be read as a model of Stable-Baselines3 ({type(error).__name__}: "
            f"{error}). Use a whole copy of what model.save wrote."
        ) from error
    if state is None:
        return model
    encoder = {f"module.encoder.{name}": value for name, value in state.items()}
    return SB3Model(
        replace(model.architecture, normalize=True),
        model.actor | encoder,
        replace(model.critic_architecture, normalize=True),
        [critic | encoder for critic in model.critics],
    )


def _file(path: str | Path) -> Path:
    """`model.save("name")` writes name.zip."""
    path = user_path(path)
    return path if path.exists() else Path(f"{path}.zip")


def _starts_as_zip(path: Path) -> bool:
    """`zipfile.is_zipfile` searches a file's end, where a policy file's weights could match."""
    if not zipfile.is_zipfile(path):
        return False
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _require_td3(data: Mapping[str, Any]) -> None:
    if (module := data["policy_class"].get("__module__", "")) != POLICIES:
        if known := re.fullmatch(r"(?:stable_baselines3|sb3_contrib)\.(\w+)\.policies", module):
            algorithm = "PPO or A2C" if known[1] == "common" else known[1].upper()
            raise Unsupported(f"holds no policy of TD3 or DDPG but one of {algorithm}")
        raise Unsupported(f"has a policy class from {module!r} in place of Stable-Baselines3's")
    extractor = data["policy_kwargs"].get("features_extractor_class")
    if extractor and not re.fullmatch(EXTRACTORS, extractor):
        raise Unsupported(f"has the features extractor {extractor}")


def _convert(data: Mapping[str, Any], weights: Mapping[str, Tensor]) -> SB3Model:
    observations = observation_entries(data["observation_space"])
    known = r"(actor|critic)(_target)?\.(mu|qf\d+)\.\d*[02468]\.(weight|bias)"
    if other := next((name for name in weights if not re.fullmatch(known, name)), None):
        raise Unsupported(f"has the weight {other!r} besides its fully connected layers")
    low, high = box_bounds(data["action_space"])
    actor, actor_sizes = _mlp(weights, "actor.mu")
    architecture = Architecture(
        observations=observations,
        action_shape=low.shape or (1,),
        action_low=tuple(low.astype(np.float32).flatten().tolist()),
        action_high=tuple(high.astype(np.float32).flatten().tolist()),
        hidden_sizes=actor_sizes[1:-1],
        activation=_activation(data["policy_kwargs"].get("activation_fn")),
        flat_images=True,
    )
    if (ends := (architecture.observation_size, low.size)) != (actor_sizes[0], actor_sizes[-1]):
        raise ValueError(f"its spaces have the sizes {ends}, but its actor's layers {actor_sizes}")
    count = sum(bool(re.fullmatch(r"critic\.qf\d+\.0\.weight", name)) for name in weights)
    critics = [_mlp(weights, f"critic.qf{index}") for index in range(count)]
    return SB3Model(
        architecture,
        actor,
        replace(architecture, hidden_sizes=critics[0][1][1:-1]),
        [state for state, _ in critics],
    )


def _mlp(weights: Mapping[str, Tensor], prefix: str) -> tuple[dict[str, Tensor], tuple[int, ...]]:
    """Rename the layers of an `nn.Sequential`, and list their widths from input to output."""
    depth = sum(name.startswith(f"{prefix}.") for name in weights) // 2
    layers = [*(f"hidden.{index}" for index in range(depth - 1)), "output"]
    state = {
        f"module.mlp.{layer}.{part}": weights[f"{prefix}.{2 * index}.{part}"].float()
        for index, layer in enumerate(layers)
        for part in ("weight", "bias")
    }
    shapes = [state[f"module.mlp.{layer}.weight"].shape for layer in layers]
    return state, (shapes[0][1], *(shape[0] for shape in shapes))


def _activation(text: str | None) -> str:
    if text is None:
        return "relu"
    for name in ACTIVATIONS:
        if text.lower() == f"<class 'torch.nn.modules.activation.{name.replace('_', '')}'>":
            return name
    raise Unsupported(f"has the activation {text}")
