"""Trained networks as policies to evaluate, save and load."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from modularl_td3.collectors.acting import hidden_keys, in_eval_mode, under_next
from modularl_td3.errors import InputError
from modularl_td3.generators import generators_kept
from modularl_td3.modules import networks
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.modules.td7 import make_td7_actor
from modularl_td3.paths import user_path
from modularl_td3.policies.discrete import Offsets
from modularl_td3.policies.policy_file import read_policy, write_policy
from modularl_td3.policies.predicting import Policy, with_predict
from modularl_td3.policies.stable_baselines import is_sb3_model, read_sb3, refuse_statistics
from modularl_td3.settings.import_names import short_name
from modularl_td3.storage.folder import RunFolder

ActorFactory = Callable[[Architecture], TensorDictModuleBase]
Weights = Mapping[str, Tensor]

# The only functions that a file can ask for. Any other is "custom", and the caller passes it.
KINDS: dict[str, ActorFactory] = {
    "actor": networks.make_actor,
    "q_network": networks.make_q_network,
    "categorical_actor": networks.make_categorical_actor,
    "td7_actor": make_td7_actor,
}
TOLERANCE = 0.01  # of the actions' size, which another device's rounding stays below


def load_policy(
    path: str | Path, *, actor: ActorFactory | None = None, vec_normalize: str | Path | None = None
) -> Policy:
    """Load a deterministic policy on the CPU.

    It writes "action" into a TensorDict of any batch size, and its `predict` takes and returns
    NumPy. A policy with a history keeps its window itself, and also reads "is_init".

    Args:
        path: A run folder, a policy file, or the model.zip of Stable-Baselines3's TD3 or DDPG.
        actor: The function that the run was given as `actor`, if any. Loading imports no code.
        vec_normalize: The file that `VecNormalize.save` wrote for such a model, or "none". By
            default it is looked for beside the model. The statistics become part of the policy.

    >>> policy = load_policy("runs/Pendulum-v1-td3-seed0")  # doctest: +SKIP
    >>> make_env("Pendulum-v1").rollout(200, policy)  # doctest: +SKIP
    """
    return evaluation_policy(*read_saved(path, actor, vec_normalize))


def save_policy(
    path: str | Path,
    actor: ActorFactory,
    architecture: Architecture,
    network: nn.Module,
    offsets: Offsets | None = None,
    **details: float,
) -> None:
    """Save the network that `actor(architecture)` built."""
    kind = next((kind for kind, built_in in KINDS.items() if built_in is actor), "custom")
    named: dict[str, Any] = {}
    if kind == "custom":  # the sample shows whether the function that loads it is still the same
        named = {"actor": short_name(actor), "sample": sample_actions(network, architecture)}
    description = {"kind": kind, **named, "architecture": architecture.to_json(), **details}
    description |= {"offsets": offsets} if offsets else {}
    write_policy(path, description, network.state_dict())


def read_saved(
    path: str | Path, actor: ActorFactory | None, vec_normalize: str | Path | None = None
) -> tuple[ActorFactory, Architecture, Weights, Offsets]:
    path = user_path(path)
    if is_sb3_model(path):
        if actor not in (None, networks.make_actor):
            raise InputError(f"{path} is read into the default networks. Leave out actor=.")
        model = read_sb3(path, vec_normalize)
        return networks.make_actor, model.architecture, model.actor, {}
    refuse_statistics(path, vec_normalize)
    description, weights = read_policy(RunFolder(path).policy if path.is_dir() else path)
    actor = KINDS.get(description["kind"]) if actor is None else actor
    if actor is None:
        raise InputError(
            f"The network of {path} was built by {description['actor']}, and loading a policy "
            "never imports code. Pass that function as actor=, or use an exported policy."
        )
    architecture = Architecture.from_json(description["architecture"])
    if "sample" in description:
        decision(actor, architecture, weights, description["sample"])
    return actor, architecture, weights, description.get("offsets", {})


def evaluation_policy(
    actor: ActorFactory,
    architecture: Architecture,
    weights: Weights,
    offsets: Offsets | None = None,
) -> Policy:
    """Build a deterministic copy on the CPU, from the `state_dict` of `actor(architecture)`."""
    policy = decision(actor, architecture, weights)
    architecture = architecture.without_critic()
    if architecture.kept:
        policy = TensorDictSequential(HistoryWindow(architecture), policy)
    return with_predict(policy, architecture, offsets or {}).eval()


def decision(
    actor: ActorFactory,
    architecture: Architecture,
    weights: Weights,
    sample: list[float] | None = None,
) -> TensorDictModule:
    """Build the policy without its window. It writes "action", and a recurrent one its state."""
    if not callable(actor) or isinstance(actor, nn.Module):
        raise InputError(
            f"actor is a {type(actor).__name__}, but must be the function that builds the network "
            "from an Architecture."
        )
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        network = actor(architecture)
    if "action" not in getattr(network, "out_keys", ()):
        raise InputError(
            f"{short_name(actor)} returned a {type(network).__name__}, but must return a "
            "TensorDict module that writes 'action'."
        )
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"the weights are not those of {short_name(actor)}. {error}") from error
    if sample is not None:
        now, span = sample_actions(network, architecture), max(map(abs, sample))
        if not np.allclose(now, sample, atol=TOLERANCE * span, equal_nan=True):
            raise InputError(
                f"The weights fit {short_name(actor)}, but it acts otherwise with them than the "
                "network that was saved. Give the function as it was in training."
            )
    if actor not in KINDS.values() or type(network) is not TensorDictModule:
        decide = Deterministic(network, architecture)
        network = TensorDictModule(decide, decide.in_keys, decide.out_keys)
    return network.requires_grad_(False).eval()


def sample_inputs(entries: Sequence[Entry], rows: int) -> dict[NestedKey, Tensor]:
    """Return varied values that are the same on any machine."""
    inputs = {}
    for place, entry in enumerate(entries):
        zeros = entry.zeros(rows)
        wave = (torch.arange(zeros.numel(), dtype=torch.float64) * 1.7 + place).sin().view_as(zeros)
        inputs[entry.key] = (wave if zeros.is_floating_point() else wave > 0).to(zeros.dtype)
    return inputs


@torch.no_grad()
def sample_actions(network: nn.Module, architecture: Architecture) -> list[float]:
    entries = (*architecture.observations, *architecture.kept, Entry("is_init", (1,), "bool"))
    device = next(network.parameters(), torch.empty(0)).device
    inputs = TensorDict(sample_inputs(entries, 3), [3], device=device)
    with (
        in_eval_mode(network),
        generators_kept(),
        set_exploration_type(ExplorationType.DETERMINISTIC),
    ):
        return network(inputs)["action"].flatten().tolist()


@torch.no_grad()
def state_entries(policy: nn.Module, inputs: Sequence[Entry]) -> tuple[Entry, ...]:
    """Return the entries of a recurrent policy's state, which have a shape once it has run."""
    if not (keys := hidden_keys(policy)):
        return ()
    zeros = {entry.key: entry.zeros(2) for entry in (*inputs, Entry("is_init", (1,), "bool"))}
    with in_eval_mode(policy), generators_kept():
        after = policy(TensorDict(zeros, [2], device=next(policy.parameters()).device))["next"]
    return tuple(Entry.of(key, after[key][0]) for key in keys)


class Deterministic(nn.Module):
    """Any TensorDict actor as a function of tensors, without exploration, within the bounds."""

    bounds: Tensor | None

    def __init__(self, network: TensorDictModuleBase, architecture: Architecture) -> None:
        super().__init__()
        self.network = network
        self.in_keys: list[NestedKey] = list(network.in_keys)
        self.out_keys: list[NestedKey] = ["action", *map(under_next, hidden_keys(network))]
        entries = (*architecture.observations, *architecture.kept)
        self.entries = [entry for entry in entries if entry.key in self.in_keys]
        bounds = torch.tensor([architecture.action_low, architecture.action_high])
        shaped = None if architecture.num_actions else bounds.reshape(2, *architecture.action_shape)
        self.register_buffer("bounds", shaped, persistent=False)

    def forward(self, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        pairs = zip(self.in_keys, inputs, strict=True)
        given = {key: value for key, value in pairs if value is not None}
        batch = torch.Size()
        for entry in self.entries:
            value = entry.check(given.get(entry.key))
            batch = value.shape[: value.ndim - len(entry.shape)]
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            outputs = self.network(TensorDict(given, batch_size=batch))
        action, *state = (outputs[key] for key in self.out_keys)
        return (
            action if self.bounds is None else action.clamp(self.bounds[0], self.bounds[1]),
            *state,
        )
