"""Importing PyTorch makes a million objects and no garbage, which the collector keeps walking."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collecting() -> Iterator[None]:
    was_enabled, has_frozen = gc.isenabled(), gc.get_freeze_count() > 0
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not has_frozen:  # moves all objects to the oldest generation, unseen
                gc.freeze()
                gc.unfreeze()
            gc.enable()
