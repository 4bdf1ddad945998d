"""A CUDA graph reads and writes fixed memory. This gives it arguments and results."""

from collections.abc import Callable

import torch
from torch import Tensor

from modularl_td3.devices import copy_all


def as_function(
    launch: Callable[[], object], inputs: list[Tensor], outputs: list[Tensor]
) -> Callable[[list[Tensor]], list[Tensor]]:
    """`launch` computes `outputs` from `inputs`. The function returns fresh tensors."""

    def call(arguments: list[Tensor]) -> list[Tensor]:
        copy_all(inputs, [tensor.detach() for tensor in arguments])
        launch()
        results = [torch.empty_like(output) for output in outputs]
        copy_all(results, outputs)
        return results

    return call
