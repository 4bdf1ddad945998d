"""The batch sizes that a TensorDict loses when it becomes columns."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from tensordict import TensorDict, TensorDictBase

from modularl_td3.columns import Columns

# For each nested TensorDict with more batch dimensions than its parent: its key, and the
# dimensions that follow the root's. Three agents are ((("agents",), (3,)), ...).
Groups = tuple[tuple[tuple[str, ...], tuple[int, ...]], ...]


class Layout(NamedTuple):
    """All that it takes to turn `flat(batch)` back into the batch. It can be a dict's key."""

    batch_size: tuple[int, ...]
    groups: Groups = ()
    names: tuple[str | None, ...] = ()  # of the batch dimensions, if any has one

    @classmethod
    def of(cls, batch: TensorDictBase) -> Self:
        names = tuple(batch.names) if any(batch.names) else ()
        return cls(tuple(batch.batch_size), tuple(_groups(batch, (), batch.ndim)), names)

    def build(self, columns: Columns, **options: Any) -> TensorDict:
        """`options` are TensorDict's: `device` and `names`."""
        batch = TensorDict(columns, batch_size=self.batch_size, **options)
        if self.names:
            batch.names = self.names
        for key, dimensions in reversed(self.groups):  # a child first, or it would be too short
            if (group := batch.get(key, None)) is not None:
                group.batch_size = (*self.batch_size, *dimensions)
        return batch


def save_groups(groups: Groups) -> dict[str, Any]:
    """Return what to add to a state dict: nothing for the usual batch."""
    return {"groups": [[list(key), list(sizes)] for key, sizes in groups]} if groups else {}


def load_groups(state: dict[str, Sequence]) -> Groups:
    return tuple((tuple(key), tuple(sizes)) for key, sizes in state.get("groups", ()))


def _groups(parent: TensorDictBase, prefix: tuple[str, ...], root_ndim: int) -> Iterator[Any]:
    for name, value in parent.items():
        if isinstance(value, TensorDictBase):
            if value.ndim > parent.ndim:
                yield (*prefix, name), tuple(value.batch_size[root_ndim:])
            yield from _groups(value, (*prefix, name), root_ndim)
