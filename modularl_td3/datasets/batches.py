"""Logged episodes, laid end to end, in the form that a collector's batches have."""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.modules.normalizer import SETTLED, RunningNormalizer
from modularl_td3.modules.observation_encoder import ObservationEncoder
from modularl_td3.replay.steps import DONE, TERMINATED, TRUNCATED

BATCH_BYTES = 2**24
MOST_ROWS = 2**16


def in_batches(log: TensorDictBase, architecture: Architecture) -> Iterator[TensorDictBase]:
    """Yield consecutive [1, time] batches, with the windows that the networks read."""
    window_bytes = 2 * sum(entry.zeros().nbytes for entry in architecture.kept)
    size = min(MOST_ROWS, max(1, BATCH_BYTES // (log[0].bytes() + window_bytes)))
    rows = torch.arange(len(log))
    starts = (rows * log["is_init"].flatten()).cummax(0).values
    for first in range(0, len(log), size):
        part = slice(first, first + size)
        batch = log[part].copy()
        if any(entry.key not in log for entry in architecture.kept):
            _add_windows(batch, log, rows[part], starts[part], architecture)
        yield batch.unsqueeze(0).refine_names(None, "time")


@torch.no_grad()
def standardise(log: TensorDictBase, architecture: Architecture, network: nn.Module) -> None:
    """Fix a new network's normalisers at the statistics of all these rows."""
    for reader in network.modules():
        if isinstance(reader, ObservationEncoder) and reader.architecture.normalize:
            for batch in in_batches(log, architecture):
                inputs = [batch[key] for key in reader.architecture.input_keys]
                reader.features(inputs, torch.float32)
            for layer in reader.modules():
                if isinstance(layer, RunningNormalizer):
                    layer.count.fill_(SETTLED)


def hold_out(log: TensorDictBase, share: float, seed: int) -> tuple[TensorDictBase, TensorDictBase]:
    """Split off a random share of the episodes or, if they are too few, of the last steps."""
    episode = log["is_init"].flatten().cumsum(0) - 1
    episodes = int(episode[-1]) + 1
    if count := int(share * episodes):
        chosen = torch.randperm(episodes, generator=torch.Generator().manual_seed(seed))[:count]
        is_held = torch.isin(episode, chosen)
        return log[~is_held], log[is_held]
    cut = len(log) - int(share * len(log))
    if cut == len(log):
        return log, log[:0]
    kept, held = log[:cut].clone(), log[cut:].clone()
    kept[DONE][-1], kept[TRUNCATED][-1], held["is_init"][0] = True, ~kept[TERMINATED][-1], True
    return kept, held


def _add_windows(
    batch: TensorDictBase,
    log: TensorDictBase,
    rows: Tensor,
    starts: Tensor,
    architecture: Architecture,
) -> None:
    """Each row is played as an env of its own, through the few steps that its window holds."""
    window = HistoryWindow(architecture)
    observed = log.select(*window.in_keys)
    for back in reversed(range(architecture.history or architecture.frame_stack)):
        step = window(observed[torch.maximum(rows - back, starts)])
    window.add_next(batch.update(step.select(*window.out_keys)))
