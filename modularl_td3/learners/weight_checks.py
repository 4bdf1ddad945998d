"""Notices weights that look as if they were learning, but are not."""

import warnings
from collections import Counter
from operator import is_

from tensordict import TensorDictParams
from torch import Tensor, nn

from modularl_td3.errors import InputError
from modularl_td3.learners.phase_runner import PhaseRunner
from modularl_td3.objectives.support.functional import Functional
from modularl_td3.objectives.support.params import tensors_in
from modularl_td3.objectives.td3 import TD3Loss


class UntrainedWeights:
    """Warns once of each weight that no phase has reached, when all have run."""

    def __init__(self, loss: nn.Module, runners: list[PhaseRunner]) -> None:
        self._loss = loss
        self._runners = [runner for runner in runners if runner.optimizer is not None]
        self._trainable: list[nn.Parameter] = []
        self._checked = False
        self._named: set[str] = set()

    def before_updates(self) -> None:
        trainable = [weight for weight in self._loss.parameters() if weight.requires_grad]
        if len(trainable) != len(self._trainable) or not all(map(is_, trainable, self._trainable)):
            self._trainable, self._checked = trainable, False
            for runner in self._runners:
                runner.reached = None

    def after_updates(self) -> None:
        if self._checked or any(runner.reached is None for runner in self._runners):
            return
        self._checked = True
        trained: Counter[int] = Counter()  # bytes, since an optimiser may hold the rows of a stack
        reached = {identity for runner in self._runners for identity in runner.reached or ()}
        held = {w for runner in self._runners for w in runner.optimizer.weights()}  # type: ignore[union-attr]
        for weight in (weight for weight in held if id(weight) in reached):
            trained[id(weight.untyped_storage())] += weight.nbytes
        idle = [
            name
            for name, weight in self._loss.named_parameters()
            if weight.requires_grad and trained[id(weight.untyped_storage())] < weight.nbytes
        ]
        if idle := [name for name in idle if name not in self._named]:
            self._named.update(idle)
            others = f" or {len(idle) - 1} more" if len(idle) > 1 else ""
            warnings.warn(
                f"No phase trains the weight {idle[0]}{others}, or not all of it: no loss depends "
                "on it, or no optimiser holds it. If that is meant, use requires_grad_(False).",
                stacklevel=1,
            )


class BorrowedNetworks:
    """The networks of one of TorchRL's losses, which trains the weights that they had at first.

    Of a critic that it has made several of, it trains copies, so freezing that has no effect.
    """

    def __init__(self, loss: nn.Module) -> None:
        self._networks: list[tuple[str, nn.Module, TensorDictParams, dict]] = []
        self._copied: list[tuple[str, Tensor, bool]] = []
        for child, params in () if isinstance(loss, TD3Loss) else loss.named_children():
            name = child.removesuffix("_params")
            network = vars(loss).get(name)
            if isinstance(params, TensorDictParams) and isinstance(network, nn.Module):
                own, held = dict(network.named_parameters()), tensors_in(params)
                copied = {key: t for key, t in own.items() if t is not held.get(key)}
                self._networks.append((name, network, params, dict.fromkeys(own) | copied))
                self._copied += [(name, weight, weight.requires_grad) for weight in copied.values()]

    def check(self) -> None:
        for name, network, params, weights in self._networks:
            own, held = Functional(network).tensors, tensors_in(params)
            for key, copied in weights.items():
                if own.get(key) is not (held[key] if copied is None else copied):
                    raise InputError(
                        f"The weight {key} of {name} was replaced, and the loss would go on "
                        f"training the old one. Change loss.{name}_params in place instead."
                    )
        for name, weight, learned in self._copied:
            if weight.requires_grad != learned:
                raise InputError(
                    f"A weight of {name} was frozen or thawed, but the loss trains copies of it. "
                    f"Undo that, and call requires_grad_ on loss.{name}_params."
                )
