"""Checks of a network that a user's function has built."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from modularl_td3.collectors.acting import hidden_keys, in_eval_mode
from modularl_td3.errors import InputError
from modularl_td3.launch.task import Task
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import dotted

ROWS = 7  # unlike any likely width, so that a transposed shape shows


def made_up(example: TensorDictBase, rows: int, seed: int = 0) -> TensorDict:
    """Return rows like `example`: random numbers, and zeros for whatever else."""
    torch.manual_seed(seed)
    batch = example.expand(rows).clone()
    return batch.apply(lambda value: value.uniform_() if value.is_floating_point() else value)


@dataclass(frozen=True)
class Inspection:
    """Of the network that the setting `role` gave. `title` names both in a message."""

    role: str
    title: str
    writes: Sequence[str]
    architecture: Architecture
    task: Task

    def run(self, network: Any, twin: Any, outputs: int) -> None:
        """Check a network and another from the same function. A critic has so many `outputs`."""
        self._check_kind(network, twin)
        state = [*hidden_keys(network), "is_init"] if hidden_keys(network) else []
        self._check_inputs([key for key in network.in_keys if key not in state])
        if missing := [key for key in self.writes if key not in network.out_keys]:
            raise InputError(
                f"{self.title} writes {_listed(network.out_keys)}, but must write "
                f"{_listed(missing)}. Change its out_keys."
            )
        example = self.task.transition(self.architecture).set("is_init", torch.ones(1).bool())
        batch = made_up(example.select(*network.in_keys, strict=False), ROWS)
        with in_eval_mode(network):
            self._check_outputs(self._outputs(network, batch), outputs)
            self._check_rows_are_independent(network, batch)

    def _check_kind(self, network: Any, twin: Any) -> None:
        if not isinstance(network, TensorDictModuleBase):
            raise InputError(
                f"{self.title} returned a {type(network).__name__}, but must return a "
                f"TensorDictModule. Wrap it: TensorDictModule(network, in_keys, {[*self.writes]})."
            )
        if any(map(nn.parameter.is_lazy, network.parameters())):
            raise InputError(
                f"{self.title} has lazy layers, which have no weights to save yet. Give each its "
                "in_features, such as architecture.observation_size."
            )
        if {*network.parameters()} & {*twin.parameters()}:
            raise InputError(
                f"{self.title} returns the same weights at every call, but a run needs separate "
                "copies. Create every layer inside the function."
            )

    def _check_inputs(self, read: list[NestedKey]) -> None:
        is_actor = self.role == "actor"
        side = self.architecture.for_actor() if is_actor else self.architecture.for_critic()
        setting = f"{side.side}_keys"
        observed = [*side.observation_keys, *side.input_keys]
        provided = observed if is_actor or "state_value" in self.writes else [*observed, "action"]
        if unknown := [key for key in read if key not in provided]:
            limit = f", as {setting} says" if getattr(side, setting) else ""
            raise InputError(
                f"{self.title} reads {_listed(unknown)}, but gets only {_listed(provided)}{limit}. "
                "Take its in_keys from architecture.input_keys."
            )
        if "state_action_value" in self.writes and "action" not in read:
            raise InputError(f"{self.title} does not read 'action'. Add that to its in_keys.")
        unread = [key for key in side.observation_keys if key not in read]
        if getattr(side, setting) and unread and not {*side.input_keys} <= {*read}:
            raise InputError(
                f"{setting} has {_listed(unread)}, which {self.title} does not read. "
                "Take its in_keys from architecture.input_keys."
            )

    @torch.no_grad()
    def _outputs(self, network: nn.Module, batch: TensorDictBase) -> list[Tensor]:
        torch.manual_seed(0)
        try:
            result = network(batch.clone())
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            shapes = ", ".join(f"{dotted(k)} {list(v.shape)}" for k, v in batch.items(True, True))
            raise InputError(
                f"{self.title} fails on a batch of {ROWS} ({shapes}): {error}. "
                "Size it by the architecture's observation_size and action_size."
            ) from error
        return [result[key] for key in self.writes]

    def _check_outputs(self, outputs: list[Tensor], values: int) -> None:
        spec = self.task.action_spec
        shapes = {
            "action": spec.shape,
            "action_value": [self.architecture.num_actions],
            "state_action_value": [values],
            "state_value": [1],
        }
        for key, value in zip(self.writes, outputs, strict=True):
            if key in shapes and list(value.shape) != (wanted := [ROWS, *shapes[key]]):
                declare = ", or bind outputs= to it" * (key == "state_action_value")
                raise InputError(
                    f"{self.title} writes {key!r} of shape {list(value.shape)} for a batch of "
                    f"{ROWS}, but it must be {wanted}. Change its last layer{declare}."
                )
            if key == "action" and value.is_floating_point() != spec.dtype.is_floating_point:
                raise InputError(
                    f"{self.title} writes 'action' as {value.dtype}, but the environment takes "
                    f"{spec.dtype}. Change its last layer."
                )

    def _check_rows_are_independent(self, network: nn.Module, batch: TensorDictBase) -> None:
        """This finds a hidden state in an attribute, and an RNN that takes the rows for steps."""
        other = made_up(batch[0], ROWS, seed=1)
        other[-1] = batch[-1]
        pairs = zip(self._outputs(network, batch), self._outputs(network, other), strict=True)
        if not all(one[-1].allclose(two[-1], atol=1e-6, equal_nan=True) for one, two in pairs):
            raise InputError(
                f"{self.title} answers a row differently after other rows, as if recurrent. Keep "
                "its state in the TensorDict, with TorchRL's GRUModule or LSTMModule."
            )


def _listed(keys: Sequence[NestedKey]) -> str:
    return ", ".join(repr(dotted(key)) for key in dict.fromkeys(keys))
