"""Proportional prioritised replay (Schaul et al., 2016) and LAP (Fujimoto et al., 2020)."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torchrl.data import PrioritizedSampler as TorchRLPrioritizedSampler
from torchrl.data import Storage

from modularl_td3 import checks
from modularl_td3.errors import InputError
from modularl_td3.internals.torchrl import sampler_generator
from modularl_td3.memory import require_memory
from modularl_td3.replay.sum_tree import SumTree

FLOAT32 = torch.finfo(torch.float32)


class PrioritizedSampler(TorchRLPrioritizedSampler):
    """Prioritised replay in plain PyTorch, as a sampler for TorchRL's replay buffers.

    Row i is drawn in proportion to max(|priority_i|, min_priority)^alpha. A new row gets the
    largest priority seen so far. Batches carry the importance weights P(i)^-beta, scaled so that
    the batch's largest is 1, under "priority_weight".

    Args:
        max_capacity: the number of rows in the buffer's storage.
        alpha: 0 draws uniformly, 1 in proportion to the priorities.
        beta: the weights' exponent at the start. With None, batches carry no weights.
        anneal_batches: the number of batches over which beta rises linearly to 1.
            With None it stays as it is.
        min_priority: smaller priorities are raised to this, so that every row can be drawn.
        device: where the priorities live. By default they follow the storage.

    >>> from tensordict import TensorDict
    >>> from torchrl.data import TensorDictReplayBuffer, LazyTensorStorage
    >>> sampler = PrioritizedSampler(100, alpha=0.5, beta=0.4)
    >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), sampler=sampler)
    >>> index = buffer.extend(TensorDict(observation=torch.zeros(2, 3), batch_size=[2]))
    >>> buffer.update_priority(index, torch.tensor([16.0, 1.0]))
    >>> sampler.masses(index).tolist()
    [4.0, 1.0]
    """

    # TorchRL's buffers pass priorities on to instances of its own class only, hence the base.
    # Its constructor needs the C++ extension and is never called.
    def __init__(
        self,
        max_capacity: int,
        *,
        alpha: float,
        beta: float | None,
        anneal_batches: int | None = None,
        min_priority: float = 1e-8,
        device: torch.device | str | None = None,
    ) -> None:
        checks.count("max_capacity", max_capacity, least=1)
        if not 0 <= alpha < math.inf:
            raise InputError(f"alpha is {alpha!r}, but must be a finite number of at least 0.")
        if not 0 < min_priority < math.inf:
            raise InputError(f"min_priority is {min_priority!r}, but must be finite and above 0.")
        if anneal_batches is not None:
            checks.count("anneal_batches", anneal_batches, least=1)
            if beta is None:
                raise InputError("anneal_batches has nothing to anneal while beta is None.")
        self._max_capacity = max_capacity
        self._alpha = float(alpha)
        self._anneal_batches = anneal_batches
        self._min_priority = float(min_priority)
        self._weighted = beta is not None
        self._follows_storage = device is None
        self.reduction = "max"  # how TorchRL reduces several errors of one row

        device = torch.device(device or "cpu")
        require_memory(4 * max_capacity, device, what=f"Prioritising {max_capacity:,} rows")
        self._largest = torch.full((), max(1.0, min_priority), device=device)
        self._batches = torch.zeros((), dtype=torch.long, device=device)
        self._first_beta = torch.zeros((), device=device)
        if beta is not None:
            self.beta = beta

    @classmethod
    def lap(
        cls, max_capacity: int, *, alpha: float = 0.4, device: torch.device | str | None = None
    ) -> Self:
        """Loss-adjusted prioritisation: mass max(|δ|, 1)^alpha, no weights. Use a Huber loss."""
        return cls(max_capacity, alpha=alpha, beta=None, min_priority=1.0, device=device)

    @cached_property
    def _tree(self) -> SumTree:
        """Made on first use, so that a buffer which would not fit is refused before it."""
        return SumTree(self._max_capacity, self.device)

    # Tensor operations only, with state changed in place, so that a compiled step can call them.

    def draw(
        self, batch_size: int, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return [batch] row numbers and their weights. The buffer must not be empty."""
        # Even `generator=None` selects an overload that the compiler cannot fuse.
        source: dict[str, Any] = {"generator": generator} if generator else {}
        uniform = torch.rand(len(self._tree.levels), batch_size, device=self.device, **source)
        index = self._tree.draw(uniform)
        if not self._weighted:
            return index, None
        mass = self._tree.masses(index)
        weights = (mass.amin() / mass) ** self._current_beta()
        self._batches.add_(1)
        return index, weights

    def write(self, index: Tensor, priority: Tensor) -> None:
        """Set the raw priorities of [batch] rows. A row named twice keeps the larger one."""
        priority = priority.detach().reshape(index.shape).float().abs()
        # One NaN would spoil every sum above it, and finding it would synchronise a GPU.
        priority = priority.where(priority.isfinite(), self._largest)
        self._largest.copy_(torch.maximum(self._largest, priority.amax()))
        group = torch.searchsorted(index.sort().values, index.contiguous())
        priority = torch.zeros_like(priority).scatter_reduce(0, group, priority, "amax")[group]
        self._tree.set(index, self._mass(priority))

    def masses(self, index: Tensor) -> Tensor:
        """Return what the chances of these rows are proportional to."""
        return self._tree.masses(index)

    def _mass(self, priority: Tensor) -> Tensor:
        mass = priority.clamp(min=self._min_priority) ** self._alpha
        # No row may round to zero, and no sum to infinity.
        return mass.clamp(FLOAT32.tiny, FLOAT32.max / (2 * self._max_capacity))

    def _current_beta(self) -> Tensor:
        if self._anneal_batches is None:
            return self._first_beta
        progress = (self._batches / self._anneal_batches).clamp(max=1)
        return self._first_beta + (1 - self._first_beta) * progress

    # TorchRL's sampler interface.

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        if not len(storage):
            raise InputError("Cannot sample from an empty buffer. Extend it first.")
        self._fit(storage)
        index, weights = self.draw(batch_size, sampler_generator(self))
        index = index.to(getattr(storage, "device", None) or "cpu")
        return index, {} if weights is None else {"priority_weight": weights}

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> None:
        """Set raw priorities, such as |δ|: one for each row, or one for them all."""
        index = self._rows(index, storage)
        priority = torch.as_tensor(priority, device=self.device).reshape(-1)
        if len(priority) not in (1, len(index)):
            raise InputError(
                f"Got {len(priority)} priorities for {len(index)} rows. Pass one for each row."
            )
        if len(index):
            self.write(index, priority.expand_as(index))

    def mark_update(self, index: Any, *, storage: Storage | None = None) -> None:
        """Give newly written rows the largest priority so far."""
        index = self._rows(index, storage)
        self._tree.set(index, self._mass(self._largest).expand_as(index))

    def add(self, index: Any) -> None:
        """Nothing is left to do: the writer has called `mark_update`."""

    extend = add

    def _rows(self, index: Any, storage: Storage | None) -> Tensor:
        if storage is not None:
            self._fit(storage)
        return torch.as_tensor(index, dtype=torch.long, device=self.device).reshape(-1)

    def _fit(self, storage: Storage) -> None:
        if storage.ndim != 1:
            raise InputError(f"The storage has ndim={storage.ndim}. Store flat rows, with ndim=1.")
        if storage.max_size > self._max_capacity:
            raise InputError(
                f"The storage holds {storage.max_size:,} rows, but the sampler's max_capacity is "
                f"{self._max_capacity:,}. Give both the same size."
            )
        device = getattr(storage, "device", None)
        if self._follows_storage and isinstance(device, torch.device):
            self._follows_storage = False
            self._largest = self._largest.to(device)
            self._tree.levels = [level.to(device) for level in self._tree.levels]
            self._batches = self._batches.to(device)
            self._first_beta = self._first_beta.to(device)

    def _empty(self) -> None:
        for level in self._tree.levels:
            level.zero_()
        self._largest.fill_(max(1.0, self._min_priority))

    @property
    def device(self) -> torch.device:
        return self._largest.device

    @property
    def default_priority(self) -> float:
        return self._largest.item()

    @property
    def alpha(self) -> float:
        """Read-only: the stored masses are already raised to it."""
        return self._alpha

    @property
    def beta(self) -> float | None:
        """The exponent of the next batch's weights. Setting it starts the annealing anew."""
        return self._current_beta().item() if self._weighted else None

    @beta.setter
    def beta(self, value: float) -> None:
        if not self._weighted:
            raise InputError("This sampler gives no weights. Build it with a beta to get them.")
        self._first_beta.fill_(checks.fraction("beta", value))
        self._batches.zero_()

    def state_dict(self) -> dict[str, Any]:
        return self._settings() | {name: value.clone() for name, value in self._tensors().items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, value in self._settings().items():
            if state_dict.get(name) != value:
                raise InputError(
                    f"The saved sampler has {name}={state_dict.get(name)}, but this one has "
                    f"{value}. Build it with the saved settings."
                )
        for name, tensor in self._tensors().items():
            tensor.copy_(state_dict[name])

    def dumps(self, path: str | Path) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), Path(path) / "priorities.pt")

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(torch.load(Path(path) / "priorities.pt", "cpu", weights_only=True))

    def _settings(self) -> dict[str, Any]:
        return {
            "max_capacity": int(self._max_capacity),
            "alpha": self._alpha,
            "min_priority": self._min_priority,
        }

    def _tensors(self) -> dict[str, Tensor]:
        levels = {f"level_{depth}": level for depth, level in enumerate(self._tree.levels)}
        return {
            "largest": self._largest,
            "batches": self._batches,
            "first_beta": self._first_beta,
            **levels,
        }

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self._settings().items())
        return f"{type(self).__name__}({settings})"
