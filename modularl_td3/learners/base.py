"""What all learners share: counting, metrics, saving, and the two ways of getting batches."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.data import ReplayBuffer
from torchrl.objectives import LossModule

from modularl_td3 import checks
from modularl_td3.capture import Captured
from modularl_td3.columns import Columns, flat
from modularl_td3.errors import InputError
from modularl_td3.learners.sampling import Feeder

FORMAT_VERSION = 1

Results = dict[str, Tensor]


class Learner:
    """Runs captured steps of a loss and its optimisers, and averages what they report."""

    def __init__(
        self, loss: LossModule, optimizers: dict[str, Any], *, batch_size: int, compile: bool
    ) -> None:
        self.loss = loss
        self.batch_size = checks.count("batch_size", batch_size, least=1)
        self.critic_updates = 0
        self._optimizers = optimizers
        self._modules = nn.ModuleDict({"loss": loss, **optimizers})
        self._compile = compile
        self._steps: list[Captured] = []
        self._reports: dict[str, list[Tensor]] = defaultdict(list)

    def state_dict(self) -> dict[str, Any]:
        """Return the networks, their targets, the optimisers and the count of updates."""
        return {
            "format_version": FORMAT_VERSION,
            "critic_updates": self.critic_updates,
            "modules": dict(self._modules.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"The learner's state has format version {state['format_version']}, but this "
                f"release reads up to {FORMAT_VERSION}. Upgrade modularl-td3."
            )
        self._modules.load_state_dict(state["modules"])
        self.critic_updates = state["critic_updates"]

    def _capture(self, step: Callable[[Columns], Results], name: str) -> Captured:
        self._steps.append(Captured(step, name=name, watch=[self._modules], enabled=self._compile))
        return self._steps[-1]

    def _run(self, step: Captured, batch: Columns) -> Results:
        results = step(batch)
        for name, value in results.items():
            if not value.ndim:
                self._reports[name].append(value)
        return results

    def _begin_update(self) -> None:
        for optimizer in self._optimizers.values():
            optimizer.schedule(self.critic_updates)

    def _repeating(self) -> ExitStack:
        stack = ExitStack()
        for step in self._steps:
            stack.enter_context(step.repeating())
        return stack

    def _metrics(self) -> TensorDict:
        reports, self._reports = self._reports, defaultdict(list)
        return TensorDict({name: torch.stack(values).mean() for name, values in reports.items()})

    def _as_batch(self, columns: Columns) -> TensorDict:
        """Rebuild a batch inside a step, on the device of the networks."""
        device = next(self.loss.parameters()).device
        return TensorDict(columns, batch_size=[len(next(iter(columns.values())))], device=device)


class ReplayLearner(Learner):
    """A learner for off-policy batches. Subclasses write `_update`."""

    def __init__(
        self, loss: LossModule, optimizers: dict[str, Any], *, batch_size: int, compile: bool
    ) -> None:
        super().__init__(loss, optimizers, batch_size=batch_size, compile=compile)
        self._feeder = Feeder(compile=compile)

    def update(self, batch: TensorDictBase) -> TensorDict:
        """Do one critic update, and whatever else is due. Return scalar metrics, on the device.

        As the loss does, it writes each row's squared TD error into the batch as "td_error".
        """
        if not isinstance(batch, TensorDictBase) or not batch.ndim:
            raise InputError("The batch must be a TensorDict with a batch_size, such as [256].")
        squared_error = self._update(flat(batch if batch.ndim == 1 else batch.reshape(-1)))
        batch.set(self.loss.tensor_keys.priority, squared_error.reshape(batch.shape))
        return self._metrics()

    def learn(self, replay_buffer: ReplayBuffer, num_updates: int) -> TensorDict:
        """Update on `num_updates` fresh batches, and return the metrics' means.

        A prioritised buffer gets |δ| as the new priority of each row.
        """
        if checks.count("num_updates", num_updates, least=0):
            with self._repeating():
                self._feeder.run(
                    replay_buffer,
                    self._update,
                    times=num_updates,
                    batch_size=self.batch_size,
                    weight_key=self.loss.tensor_keys.priority_weight,
                )
        return self._metrics()

    def _update(self, batch: Columns) -> Tensor:
        """Return each row's squared TD error."""
        raise NotImplementedError
