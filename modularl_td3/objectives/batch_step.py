"""A captured step that takes a TensorDict, where `Captured` takes flat dicts of tensors."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from modularl_td3.capture import Captured
from modularl_td3.columns import Columns
from modularl_td3.replay.layout import Layout


class BatchStep:
    def __init__(
        self,
        step: Callable[[TensorDict], dict[Any, Tensor]],
        *,
        name: str,
        watch: Iterable[object],
        enabled: bool = True,
    ) -> None:
        self._step = step
        self._batch = SimpleNamespace(layout=None)  # watched, as a graph serves one layout
        self.captured = Captured(self._run, name=name, watch=[*watch, self._batch], enabled=enabled)

    def __call__(self, columns: Columns, layout: Layout) -> dict[Any, Tensor]:
        if layout != self._batch.layout:
            self._batch.layout = layout
        return self.captured(columns)

    def _run(self, columns: Columns) -> dict[Any, Tensor]:
        device = next(iter(columns.values())).device
        return self._step(self._batch.layout.build(columns, device=device))
