"""The built-in optimiser."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from modularl_td3 import checks, defaults
from modularl_td3.errors import InputError
from modularl_td3.internals.pytorch import registries
from modularl_td3.learners.optimizer import Gradients, PhaseOptimizer
from modularl_td3.objectives.phase import LearningRate, Phase

# The moments of a dead unit decay for ever. As denormals they would slow a CPU many times over.
NEGLIGIBLE = 1e-25


class Adam(PhaseOptimizer):
    """`torch.optim.Adam` or `AdamW` with masks. A weight is known by its position in the phase."""

    steps: Tensor  # of each weight
    betas: Tensor  # [2, 1]
    floor: Tensor
    eps: Tensor
    weight_decay: Tensor

    def __init__(self, phase: Phase, lr: LearningRate) -> None:
        super().__init__(phase.max_grad_norm)
        assert phase.weights is not None
        self._weights: Iterable[Tensor] | Callable[[], Iterable[Tensor]] = phase.weights
        self._known: list[Tensor] = []
        betas = [[beta] for beta in _betas(defaults.BETAS if phase.betas is None else phase.betas)]
        weight_decay = checks.amount("weight_decay", phase.weight_decay or 0)
        self.decays, self.decoupled = weight_decay > 0, phase.decoupled_weight_decay
        eps = checks.amount("eps", defaults.EPSILON if phase.eps is None else phase.eps)
        self._keep(rate=0.0, betas=betas, eps=eps, floor=NEGLIGIBLE, weight_decay=weight_decay)
        self.set_lr(lr)

        weights = self.weights()
        if not weights:
            raise InputError(f"The phase {phase.name!r} has no weights. Give it some to train.")
        self.register_buffer("steps", torch.zeros(len(weights), dtype=torch.float64))
        self.means, self.squares, self.masks = nn.Module(), nn.Module(), nn.Module()
        for index, weight in enumerate(weights):
            if weight.requires_grad and not nn.parameter.is_lazy(weight):
                self._moments(index, weight)
        self.to(weights[0].device)
        self.register_load_state_dict_pre_hook(Adam._before_load)

    def weights(self) -> list[Tensor]:
        """Ask afresh, since moving a loss may replace them. A weight keeps its position."""
        given = list(dict.fromkeys(self._weights() if callable(self._weights) else self._weights))
        if len(given) == len(self._known) and all(map(is_, given, self._known)):
            return given
        wanted, known = set(given), set(self._known)
        new = [weight for weight in given if weight not in known]
        for index, old in enumerate(self._known):
            if new and old not in wanted and _form(old) == _form(new[0]):
                self._known[index] = new.pop(0)
        self._known += new
        return [weight if weight in wanted else weight.detach() for weight in self._known]

    def set_lr(self, lr: LearningRate) -> None:
        self.rate.fill_(checks.amount("the learning rate", lr(0) if callable(lr) else lr))
        self.lr_schedule = lr

    def reset(self) -> None:
        for tensor in (self.steps, *self.means.buffers(), *self.squares.buffers()):
            tensor.zero_()

    def stepping(self, count: int, *, traced: bool) -> AbstractContextManager:
        if callable(self.lr_schedule):
            self.rate.fill_(self.lr_schedule(count))
        return nullcontext()

    def hold_at_zero(self, index: int, alive: Tensor) -> None:
        """Zero the entries of a weight where `alive` is False, and keep them so."""
        if (mask := self.mask(index)) is None:
            self.masks.register_buffer(str(index), mask := torch.ones_like(alive))
        weight, dying = self.weights()[index], mask & ~alive
        for tensor in (weight.data, *self._moments(index, weight)):
            tensor.masked_fill_(dying, 0)
        mask.copy_(alive)

    def mask(self, index: int) -> Tensor | None:
        return getattr(self.masks, str(index), None)

    def _step(self, weights: list[Tensor], gradients: Gradients) -> None:
        for name, mask in self.masks.named_buffers():
            if int(name) in gradients:
                gradients[int(name)] = gradients[int(name)].where(mask, 0)
        self._count(gradients, len(weights))
        # Adam's bias corrections, moved from every entry onto two numbers for each weight.
        dtype = next(iter(gradients.values())).dtype
        mean_debias, square_debias = 1 - self.betas ** self.steps.clamp(min=1)
        correction = square_debias.sqrt()
        sizes = (self.rate * correction / mean_debias).to(dtype).unbind()
        epsilons = (self.eps * correction).to(dtype).unbind()
        mean_share, square_share = (1 - self.betas).to(dtype).squeeze(1)
        floor = self.floor.to(dtype)

        for index, gradient in self._clipped(gradients).items():
            weight = weights[index]
            mean, square = self._moments(index, weight)
            if self.decays:
                gradient = self._decayed(weight, gradient)
            mean.copy_(_flushed(mean.lerp(gradient, mean_share)))
            square.lerp_(floor.addcmul(gradient, gradient), square_share)
            weight.addcdiv_(sizes[index] * mean, square.sqrt().add_(epsilons[index]), value=-1)

    def _decayed(self, weight: Tensor, gradient: Tensor) -> Tensor:
        if self.decoupled:
            weight.copy_(_flushed(weight * (1 - self.rate * self.weight_decay).to(weight.dtype)))
            return gradient
        return gradient + self.weight_decay.to(weight.dtype) * weight.copy_(_flushed(weight))

    def _count(self, stepped: Iterable[int], weights: int) -> None:
        if len(self.steps) < weights:
            self.steps = F.pad(self.steps, (0, weights - len(self.steps)))
        stepped = list(stepped)
        for count in [self.steps] if len(stepped) == weights else [self.steps[i] for i in stepped]:
            count.add_(1)

    def _moments(self, index: int, weight: Tensor) -> tuple[Tensor, Tensor]:
        """A weight gets them when it first learns, and they follow it to another dtype."""
        name = str(index)
        (_, means), (_, squares) = registries(self.means), registries(self.squares)
        for moments in means, squares:
            if name not in moments:
                moments[name] = torch.zeros_like(weight)
            elif moments[name].dtype != weight.dtype:
                moments[name] = moments[name].to(weight.dtype)
        return means[name], squares[name]

    def _before_load(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Allocate the saved masks and moments, which may be of other weights than ours."""
        weights = self.weights()
        if state.pop(f"{prefix}omits_frozen", False):
            _renumber(state, prefix, weights)
        for index, weight in enumerate(weights):
            mask, mean, square = (
                f"{prefix}{kind}.{index}" for kind in ("masks", "means", "squares")
            )
            if mask in state and self.mask(index) is None:
                self.masks.register_buffer(str(index), torch.ones_like(weight, dtype=torch.bool))
            elif mask not in state and self.mask(index) is not None:
                delattr(self.masks, str(index))
            if mean in state:
                self._moments(index, weight)
            elif hasattr(self.means, str(index)):
                state[mean] = state[square] = torch.zeros_like(weight)
        self._count([], len(weights))


def _renumber(state: dict[str, Any], prefix: str, weights: list[Tensor]) -> None:
    """From positions among the weights that learn, to positions among all."""
    saved = state[f"{prefix}steps"]
    learning = [index for index, weight in enumerate(weights) if weight.requires_grad]
    positions = learning[: len(saved)]
    state[f"{prefix}steps"] = saved.new_zeros(len(weights))
    state[f"{prefix}steps"][positions] = saved[: len(positions)]
    for old, new in reversed(list(enumerate(positions))):
        for kind in "means", "squares", "masks":
            if f"{prefix}{kind}.{old}" in state:
                state[f"{prefix}{kind}.{new}"] = state.pop(f"{prefix}{kind}.{old}")


def _form(weight: Tensor) -> tuple:
    """What a weight has in common with one that replaces it."""
    return None if nn.parameter.is_lazy(weight) else weight.shape, weight.requires_grad


def _betas(betas: Any) -> tuple[float, float]:
    if not (isinstance(betas, tuple | list) and len(betas) == 2 and all(0 <= b < 1 for b in betas)):
        raise InputError(f"betas is {betas!r}, but must be two numbers from 0 to below 1.")
    return float(betas[0]), float(betas[1])


def _flushed(values: Tensor) -> Tensor:
    return F.hardshrink(values, NEGLIGIBLE)
