"""Polyak averaging of target networks."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.utils import TargetNetUpdater

from modularl_td3 import checks, defaults
from modularl_td3.errors import InputError
from modularl_td3.internals.torchrl import note_target_updater
from modularl_td3.objectives.support.params import tensors_in, tensors_of


class SoftUpdate(TargetNetUpdater):
    """Move target weights, θ' ← τθ + (1 - τ)θ', and give the targets the online buffers.

    `SoftUpdate(loss)` serves every `target_*_params` of a TorchRL loss, and
    `SoftUpdate(online, target)` a pair of modules. `tau` is 0.005 unless it or `eps` = 1 - τ is
    given. Building one changes nothing, so it may come before or after loading a checkpoint.

    >>> online, target = nn.Linear(1, 1), nn.Linear(1, 1)
    >>> _ = nn.init.ones_(online.bias), nn.init.zeros_(target.bias)
    >>> SoftUpdate(online, target, tau=0.25).step()
    >>> target.bias.item()
    0.25
    """

    def __init__(
        self,
        loss_module: nn.Module,
        target: nn.Module | None = None,
        *,
        tau: float | None = None,
        eps: float | None = None,
    ) -> None:
        # The base constructor is left out because it overwrites the targets.
        if tau is None:
            tau = defaults.TAU if eps is None else 1 - eps
        elif eps is not None:
            raise InputError(f"Got tau={tau} and eps={eps}. Give only one: eps is 1 - tau.")
        self._tau = torch.zeros((), dtype=torch.float64)  # a tensor, so that no graph bakes it in
        self.tau = tau
        self.loss_module = loss_module
        self.initialized = True
        self._target = target
        self._names = target_names(loss_module)
        if target is not None:
            _check_alike(loss_module, target)
        elif isinstance(loss_module, LossModule) and self._names:
            note_target_updater(loss_module)
        else:
            raise InputError(
                f"{type(loss_module).__name__} has no target parameters. Turn on the loss's "
                "delay_* argument, or pass two modules: SoftUpdate(online, target)."
            )

    @torch.no_grad()
    def step(self) -> None:
        """Move every target once."""
        tau = self._tau
        for online, target in self._pairs():
            if not (isinstance(online, nn.Parameter) and online.is_floating_point()):
                target.copy_(online)
                continue
            if tau.dtype != target.dtype or tau.device != target.device:
                self._tau = self._tau.to(target.device)
                tau = self._tau.to(target.dtype)
            target.lerp_(online, tau)

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.step()
        return tensordict

    @torch.no_grad()
    def init_(self) -> None:
        """Make the targets equal to the online networks."""
        for online, target in self._pairs():
            target.copy_(online)

    @property
    def tau(self) -> float:
        return self._tau.item()

    @tau.setter
    def tau(self, tau: float) -> None:
        self._tau.fill_(checks.fraction("tau (1 - eps)", tau))

    @property
    def eps(self) -> float:
        return 1 - self.tau

    @eps.setter
    def eps(self, eps: float) -> None:
        self.tau = 1 - eps

    def __repr__(self) -> str:
        return f"SoftUpdate(tau={self.tau:g})"

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Look the tensors up afresh, since moving a module may replace them."""
        module = self.loss_module
        if self._target is not None:
            groups = [(tensors_of(module), tensors_of(self._target))]
        else:
            groups = [
                (
                    tensors_in(getattr(module, name.removeprefix("target_"))),
                    tensors_in(getattr(module, name)),
                )
                for name in self._names
            ]
        # A tied weight has several names, and must move once.
        pairs = {id(t): (online[key], t) for online, target in groups for key, t in target.items()}
        return list(pairs.values())


def target_names(loss: nn.Module) -> list[str]:
    names = (name for name, _ in loss.named_children())
    return [name for name in names if name.startswith("target_") and name.endswith("_params")]


def _check_alike(online: nn.Module, target: nn.Module) -> None:
    shapes: list[dict[str, Any]] = [
        {key: tuple(tensor.shape) for key, tensor in tensors_of(module).items()}
        for module in (online, target)
    ]
    for key in shapes[0] | shapes[1]:
        ours, theirs = (found.get(key, "missing") for found in shapes)
        if ours != theirs:
            raise InputError(
                f"{key!r} is {ours} in the online module and {theirs} in the target. "
                "Make the target with copy.deepcopy(online)."
            )
