"""Notices weights that look as if they were learning, but are not."""

import warnings
from collections.abc import Iterable

from tensordict import TensorDictParams
from torch import Tensor, nn

from modularl_td3.errors import InputError
from modularl_td3.objectives.functional import Functional, tensors_in


def warn_of_untrained(loss: nn.Module, trained: Iterable[Tensor]) -> bool:
    """Return whether there was any. An optimiser may hold views, so memory is what counts."""
    memory = {id(weight.untyped_storage()) for weight in trained}
    idle = [
        name
        for name, weight in loss.named_parameters()
        if weight.requires_grad and id(weight.untyped_storage()) not in memory
    ]
    if idle:
        others = f" or {len(idle) - 1} more" if len(idle) > 1 else ""
        warnings.warn(
            f"No phase trains the weight {idle[0]}{others}: no loss depends on it, or no optimiser "
            "holds it. If that is meant, freeze it with requires_grad_(False).",
            stacklevel=1,
        )
    return bool(idle)


class BorrowedNetworks:
    """The networks of one of TorchRL's losses, which trains the weights that they had at first."""

    def __init__(self, loss: nn.Module) -> None:
        self._held: list[tuple[str, Functional, TensorDictParams, list]] = []
        for name, params in loss.named_children():
            network = vars(loss).get(name.removesuffix("_params"))
            if isinstance(params, TensorDictParams) and isinstance(network, nn.Module):
                borrowed, held = Functional(network), tensors_in(params)
                keys = [key for key, own in borrowed.tensors().items() if own is held.get(key)]
                weights = [key for key in keys if isinstance(held[key], nn.Parameter)]
                self._held.append((name.removesuffix("_params"), borrowed, params, weights))

    def follow_networks(self) -> bool:
        for name, borrowed, params, keys in self._held:
            if borrowed.refresh():
                own, held = borrowed.tensors(), tensors_in(params)
                for key in (key for key in keys if own.get(key) is not held[key]):
                    borrowed.forget()
                    raise InputError(
                        f"The weight {key} of {name} was replaced, and the loss would go on "
                        "training the old one. Copy values into it in place, or build a new loss."
                    )
        return False
