"""`Phase`: how a loss tells a learner what to minimise."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol, runtime_checkable

from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Optimizer

from modularl_td3.defaults import UsualInt

LearningRate = float | Callable[[int], float]
Outcome = Tensor | tuple[Tensor, Mapping[str, Any]] | Mapping[str, Any]

EVERY_UPDATE = UsualInt(1)


@dataclass(frozen=True)
class Phase:
    """One compiled part of an update: a gradient step, and what follows it.

    An option that is None is left to the learner.

    Args:
        name: names the phase's optimiser in the learner's state, and its loss in the metrics.
        objective: from a batch to a scalar, to (scalar, metrics), or to a TensorDict whose entries
            that start with "loss" are summed. None leaves only `moves_targets` and `after`.
        weights: the tensors that it trains, or a function that returns them. Frozen ones are
            skipped while they are frozen.
        every: it runs on every `every`-th update.
        moves_targets: whether the soft update of all the loss's targets follows.
        after: tensor code to run last, compiled with the rest.
        max_grad_norm: a limit for the norm of the gradient.
        lr: Adam's learning rate, or a function of the count of updates.
        betas, eps: Adam's constants.
        weight_decay: added to the gradient as in Adam or, with `decoupled_weight_decay`, applied
            to the weights as in AdamW.
        optimizer: any `torch.optim.Optimizer`, in place of `weights` and the built-in Adam.
        scheduler: is stepped after each step of that optimiser, and saved with it.

    >>> from torch import nn
    >>> model = nn.Linear(3, 3)
    >>> def error(batch):
    ...     return (model(batch["observation"]) - batch["next", "observation"]).square().mean()
    >>> Phase("model", error, model.parameters, every=2).every
    2
    """

    name: str
    objective: Callable[[TensorDictBase], Outcome] | None = None
    weights: Iterable[Tensor] | Callable[[], Iterable[Tensor]] | None = None
    _: KW_ONLY
    every: int = EVERY_UPDATE
    moves_targets: bool = False
    after: Callable[[], object] | None = None
    max_grad_norm: float | None = None
    lr: LearningRate | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    decoupled_weight_decay: bool | None = None
    optimizer: Optimizer | None = None
    scheduler: Any = None

    def __post_init__(self) -> None:
        if self.weights is not None and not callable(self.weights):  # a generator runs only once
            object.__setattr__(self, "weights", list(self.weights))


@runtime_checkable
class DeclaresPhases(Protocol):
    """All that a loss may offer a learner beyond being a `LossModule`."""

    def phases(self) -> Iterable[Phase]: ...
