"""A captured step that takes a TensorDict, where `Captured` takes flat dicts of tensors."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from modularl_td3.capture import Captured
from modularl_td3.columns import Columns
from modularl_td3.replay.layout import Layout


class BatchStep:
    def __init__(
        self, step: Callable[[TensorDict], dict[Any, Tensor]], *, name: str, enabled: bool = True
    ) -> None:
        self._step = step
        self._layout: Any = None  # the step reads it, so a graph serves one layout
        self.captured = Captured(self._run, name=name, enabled=enabled)

    def __call__(self, columns: Columns, layout: Layout) -> dict[Any, Tensor]:
        if layout != self._layout:
            self._layout = layout
        return self.captured(columns)

    def _run(self, columns: Columns) -> dict[Any, Tensor]:
        device = next(iter(columns.values())).device
        return self._step(self._layout.build(columns, device=device))
