"""Trained networks as policies to evaluate, save and load."""

from collections.abc import Mapping
from pathlib import Path

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from modularl_td3.errors import InputError, suggest
from modularl_td3.modules import networks
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.policies.policy_file import read_policy, write_policy
from modularl_td3.storage.folder import RunFolder

KINDS = {
    "actor": networks.make_actor,
    "q_network": networks.make_q_network,
    "categorical_actor": networks.make_categorical_actor,
}

Weights = Mapping[str, Tensor]


def load_policy(path: str | Path) -> TensorDictModule:
    """Load the deterministic policy of a run folder or a policy file, on the CPU.

    It writes "action" into a TensorDict of any batch size. A policy with a history keeps its
    window itself, and also reads "is_init".

    >>> policy = load_policy("runs/Pendulum-v1-td3-seed0")  # doctest: +SKIP
    >>> make_env("Pendulum-v1").rollout(200, policy)  # doctest: +SKIP
    """
    return evaluation_policy(*read_saved(path))


def save_policy(
    path: str | Path, kind: str, architecture: Architecture, network: nn.Module, **about: float
) -> None:
    """Save a network that `KINDS[kind]` built from `architecture`."""
    _check_kind(kind)
    description = {"kind": kind, "architecture": architecture.to_json(), **about}
    write_policy(path, description, network.state_dict())


def read_saved(path: str | Path) -> tuple[str, Architecture, Weights]:
    path = Path(path).expanduser()
    description, weights = read_policy(RunFolder(path).policy if path.is_dir() else path)
    return description["kind"], Architecture.from_json(description["architecture"]), weights


def evaluation_policy(kind: str, architecture: Architecture, weights: Weights) -> TensorDictModule:
    """Build a deterministic copy on the CPU, from the `state_dict` of a network of that kind."""
    decide = decision(kind, architecture, weights)
    policy = TensorDictModule(decide, architecture.input_keys, ["action"])
    if architecture.history:
        policy = TensorDictSequential(HistoryWindow(architecture), policy)
    return policy.eval()


def decision(kind: str, architecture: Architecture, weights: Weights) -> nn.Module:
    """Build the plain module from the tensors of `architecture.input_keys` to the action."""
    _check_kind(kind)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        wrapped = KINDS[kind](architecture)
    try:
        wrapped.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"the weights are not those of this {kind}. {error}") from error
    (network,) = (part for part in wrapped.modules() if isinstance(part, networks.Network))
    return (network if kind == "actor" else Greedy(network)).requires_grad_(False).eval()


class Greedy(nn.Module):
    def __init__(self, scores: nn.Module) -> None:
        super().__init__()
        self.scores = scores

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.scores(*inputs).argmax(dim=-1)


def _check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise InputError(f"{kind!r} is not a kind of policy. {suggest(kind, KINDS)}")
