"""Any `torch.optim.Optimizer`, in a form that can be traced."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modularl_td3 import checks
from modularl_td3.errors import InputError
from modularl_td3.learners.descent import Descent, Gradients
from modularl_td3.objectives.phase import LearningRate, Phase

SCHEDULED = ("lr", "betas", "momentum")  # what PyTorch's schedulers change
# The one of its implementations that never synchronises a GPU.
TRACEABLE = {"capturable": True, "foreach": False, "fused": False}


class UserOptimizer(Descent):
    """Schedulers see Python numbers in the optimiser's groups, and its traced step sees tensors."""

    unwatched_attributes = (*Descent.unwatched_attributes, "optimizer", "scheduler", "_values")

    def __init__(self, phase: Phase) -> None:
        super().__init__(phase.max_grad_norm)
        if not isinstance(phase.optimizer, torch.optim.Optimizer):
            raise InputError(f"optimizer is {phase.optimizer!r}. Give a torch.optim.Optimizer.")
        self.optimizer, self.scheduler = phase.optimizer, phase.scheduler
        _require_no_arguments(self.optimizer, "Choose an optimiser that takes one gradient a step.")
        if self.scheduler is not None:
            _require_no_arguments(self.scheduler, "Leave it out, and step it between updates.")
        self._values: list[float] = []
        self._keep(numbers=[])
        self.before_step(0)

    def weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def set_lr(self, lr: LearningRate) -> None:
        if self.scheduler is not None:
            raise InputError("The learning rate is set by a scheduler. Change that instead.")
        rate = checks.amount("the learning rate", lr(0) if callable(lr) else lr)
        self.lr_schedule = lr
        self._write_rate(rate)

    def before_step(self, count: int) -> None:
        """Also lays out all else that a graph depends on, where the guard will see it."""
        if callable(self.lr_schedule):
            self._write_rate(self.lr_schedule(count))
        groups = self.optimizer.param_groups
        scheduled = [_scheduled(group) for group in groups]
        values = [x for found in scheduled for numbers in found.values() for x in numbers]
        if len(values) != len(self._values):
            self.numbers = self.limit.new_tensor(values)
        elif values != self._values:
            self.numbers.copy_(torch.tensor(values, dtype=torch.float64))
        self._values = values

        baked = [
            {name: value for name, value in group.items() if name not in found}
            for group, found in zip(groups, scheduled, strict=True)
        ]
        if list(map(_identities, baked)) != list(map(_identities, vars(self).get("_baked", []))):
            self._baked = [group | {"params": list(group["params"])} for group in baked]
        if vars(self).get("_state") is not self.optimizer.state:
            self._state = self.optimizer.state

    def after_step(self) -> None:
        if self.scheduler is not None:
            self.scheduler.step()

    def _step(self, weights: list[Tensor], gradients: Gradients) -> None:
        gradients, tracing = self._clipped(gradients), torch.compiler.is_compiling()
        for index, weight in enumerate(weights):
            weight.grad = gradients.get(index)
        with self._traceable() if tracing else nullcontext():
            self.optimizer.step()
        for weight in weights if tracing else ():  # a graph would not keep them up to date
            weight.grad = None

    @contextmanager
    def _traceable(self) -> Iterator[None]:
        groups = self.optimizer.param_groups
        before, numbers = list(map(dict, groups)), self.numbers.unbind()
        unused = iter(numbers)
        for group in groups:
            for name, values in _scheduled(group).items():
                tensors = tuple(next(unused) for _ in values)
                group[name] = tensors if isinstance(group[name], tuple | list) else tensors[0]
            group |= {name: value for name, value in TRACEABLE.items() if name in group}
        for weight, state in self.optimizer.state.items():  # an eager optimiser counts on the CPU
            if isinstance(state.get("step"), Tensor):
                state["step"] = state["step"].to(weight.device)
        try:
            with _TensorsAsNumbers(numbers):
                yield
        finally:
            for group, old in zip(groups, before, strict=True):
                group |= {name: old[name] for name in (*SCHEDULED, *TRACEABLE) if name in group}

    def _write_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate

    def get_extra_state(self) -> dict[str, Any]:
        scheduler = {} if self.scheduler is None else {"scheduler": self.scheduler.state_dict()}
        return self.optimizer.state_dict() | scheduler

    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)  # or the optimiser would go on in the state's own tensors
        if ("scheduler" in state) != (self.scheduler is not None):
            raise InputError(
                "Of the saved learner and this one, only one has a scheduler. Build them alike."
            )
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state.pop("scheduler"))
        self.optimizer.load_state_dict(state)


class _TensorsAsNumbers(TorchFunctionMode):
    """Lets tensors stand where an optimiser expects Python numbers, without reading them."""

    def __init__(self, positive: tuple[Tensor, ...]) -> None:
        super().__init__()
        self._positive = set(map(id, positive))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "").strip("_")
        if name in ("ne", "gt", "eq") and id(args[0]) in self._positive and args[1:] == (0,):
            return name != "eq"  # as in `if momentum != 0`
        if name == "full_like" and len(args) == 2 and isinstance(args[1], Tensor):
            return func(args[0], 0, **kwargs).add_(args[1])
        factor = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}.get(name)
        if factor is not None and isinstance(kwargs.get(factor), Tensor):
            args = (args[0], args[1] * kwargs.pop(factor), *args[2:])
        return func(*args, **kwargs)


def _scheduled(group: dict[str, Any]) -> dict[str, list[float]]:
    """Return the numbers that may change. A momentum of 0 turns a feature off, so it is none."""
    found = {name: group[name] for name in SCHEDULED if name in group}
    lists = {k: list(v) if isinstance(v, tuple | list) else [v] for k, v in found.items()}
    return {
        name: numbers
        for name, numbers in lists.items()
        if all(isinstance(x, int | float) and (x > 0 or name == "lr") for x in numbers)
    }


def _identities(group: dict[str, Any]) -> dict[str, Any]:
    return {k: list(map(id, v)) if k == "params" else id(v) for k, v in group.items()}


def _require_no_arguments(owner: Any, fix: str) -> None:
    parameters = list(inspect.signature(type(owner).step).parameters.values())[1:]
    for one in parameters:
        if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD:
            raise InputError(f"The step of {type(owner).__name__} needs a {one.name!r}. {fix}")
