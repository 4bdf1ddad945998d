"""Any `torch.optim.Optimizer`, in a form that can be traced."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adadelta, Adagrad, Adam, Adamax, AdamW, RAdam, RMSprop
from torch.overrides import TorchFunctionMode

from modularl_td3 import checks
from modularl_td3.capture.faults import Obstacle
from modularl_td3.errors import InputError
from modularl_td3.internals.pytorch import times_changed
from modularl_td3.learners.optimizer import Gradients, PhaseOptimizer
from modularl_td3.objectives.phase import LearningRate, Phase

SCHEDULED = ("lr", "betas", "momentum")  # what PyTorch's schedulers change
# The one of its implementations that never synchronises a GPU.
TRACEABLE = {"capturable": True, "foreach": False, "fused": False}
# Their state is tensors that start at 0, but for Adagrad's "sum".
FROM_ZERO = (Adadelta, Adagrad, Adam, Adamax, AdamW, RAdam, RMSprop)


class UserOptimizer(PhaseOptimizer):
    """Schedulers see Python numbers in the optimiser's groups, and its traced step sees tensors."""

    def __init__(self, phase: Phase) -> None:
        super().__init__(phase.max_grad_norm)
        if not isinstance(phase.optimizer, torch.optim.Optimizer):
            raise InputError(f"optimizer is {phase.optimizer!r}. Give a torch.optim.Optimizer.")
        self.optimizer, self.scheduler = phase.optimizer, phase.scheduler
        _require_no_arguments(self.optimizer, "Choose an optimiser that takes one gradient a step.")
        if self.scheduler is not None:
            _require_no_arguments(self.scheduler, "Leave it out, and step it between updates.")
        self._values: list[float] = []
        self._views: tuple[Tensor, ...] = ()  # of `numbers`
        self._replaced: list[tuple[dict[str, Any], str, Any, Any]] = []  # by what, and the original
        self._keep(numbers=[])

    def weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def set_lr(self, lr: LearningRate) -> None:
        if self.scheduler is not None:
            raise InputError("The learning rate is set by a scheduler. Change that instead.")
        rate = checks.amount("the learning rate", lr(0) if callable(lr) else lr)
        self.lr_schedule = lr
        self._write_rate(rate)

    def reset(self) -> None:
        if type(self.optimizer) not in FROM_ZERO:
            self.optimizer.state.clear()
            return
        for state in self.optimizer.state.values():  # in place, which compiles nothing anew
            for name, value in state.items():
                first = self.optimizer.defaults.get("initial_accumulator_value", 0)
                value.fill_(first if name == "sum" else 0)

    @contextmanager
    def stepping(self, count: int, *, traced: bool) -> Iterator[None]:
        if callable(self.lr_schedule):
            self._write_rate(self.lr_schedule(count))
        try:
            if traced:
                self._put_in_tensors()
            yield
        finally:
            self._put_back_numbers()
        if self.scheduler is not None:
            self.scheduler.step()

    def _put_in_tensors(self) -> None:
        places = [(g, *one) for g in self.optimizer.param_groups for one in _scheduled(g).items()]
        values = [number for *_, numbers in places for number in numbers]
        if len(values) != len(self._views) or (self._views[:1] and self._moved()):
            self.numbers = self.limit.new_tensor(values)
            self._views = self.numbers.unbind()
        elif values != self._values:
            self.numbers.copy_(torch.tensor(values, dtype=torch.float64))
        self._values, views = values, iter(self._views)
        for group, name, numbers in places:
            tensors = tuple(next(views) for _ in numbers)
            stand_in = tensors if isinstance(group[name], tuple | list) else tensors[0]
            self._replaced.append((group, name, stand_in, group[name]))
            group[name] = stand_in

    def _moved(self) -> bool:
        return self._views[0].data_ptr() != self.numbers.data_ptr()

    def _put_back_numbers(self) -> None:
        while self._replaced:
            group, name, stand_in, original = self._replaced.pop()
            if group[name] is stand_in:
                group[name] = original
            elif isinstance(group[name], Tensor):  # the optimiser has worked out a new one
                group[name] = group[name].item()

    def _step(self, weights: list[Tensor], gradients: Gradients) -> None:
        gradients = self._clipped(gradients)
        for index, weight in enumerate(weights):
            weight.grad = gradients.get(index)
        if not torch.compiler.is_compiling():
            self._put_back_numbers()
            self.optimizer.step()
            return
        try:
            with self._traceable():
                self.optimizer.step()
        finally:
            for weight in weights:  # a graph would not keep them up to date
                weight.grad = None

    @contextmanager
    def _traceable(self) -> Iterator[None]:
        groups, changes = self.optimizer.param_groups, times_changed(self.numbers)
        before = [{name: group[name] for name in TRACEABLE if name in group} for group in groups]
        for group, old in zip(groups, before, strict=True):
            group |= {name: TRACEABLE[name] for name in old}
        for weight, state in self.optimizer.state.items():  # an eager optimiser counts on the CPU
            if isinstance(state.get("step"), Tensor):
                state["step"] = state["step"].to(weight.device)
        try:
            with _TensorsAsNumbers(self._views):
                yield
        finally:
            for group, old in zip(groups, before, strict=True):
                group |= old
        if times_changed(self.numbers) != changes:
            raise Obstacle("the optimiser changes its own rate or momentum (use a scheduler)")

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


def _require_no_arguments(owner: Any, fix: str) -> None:
    parameters = list(inspect.signature(type(owner).step).parameters.values())[1:]
    for one in parameters:
        if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD:
            raise InputError(f"The step of {type(owner).__name__} needs a {one.name!r}. {fix}")
