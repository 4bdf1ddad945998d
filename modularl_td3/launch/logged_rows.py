"""A data set on its way into a run: the rows to learn from, and those held out."""

from dataclasses import dataclass
from typing import Self

import torch
from tensordict import TensorDictBase
from torch import nn

from modularl_td3.launch.datasets import checksum, fitted
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.ends import Observing
from modularl_td3.modules.normalizer import RunningNormalizer
from modularl_td3.recipes.logged_data import LoggedDataRecipe
from modularl_td3.replay.logged.loading import Log
from modularl_td3.replay.nstep import NStep
from modularl_td3.replay.steps import REWARD
from modularl_td3.training.algorithms import OffPolicy
from modularl_td3.training.episodes import hold_out, in_batches
from modularl_td3.training.offline import LogSummary, value_range

HELD_OUT_ROWS, HELD_OUT_BYTES = 4096, 2**25  # more would slow every row of metrics
SETTLED = 2**50  # rows behind a normaliser's statistics, against which no batch counts


@dataclass(frozen=True)
class LoggedRows:
    transitions: TensorDictBase
    architecture: Architecture
    summary: LogSummary

    @classmethod
    def of(cls, log: Log, recipe: LoggedDataRecipe, architecture: Architecture) -> Self:
        everything = fitted(log, architecture, recipe.dataset)
        share = (recipe.held_out or 0) if recipe.offline else 0
        kept, held = hold_out(everything, share, recipe.seed)
        summary = LogSummary(
            rows=len(kept),
            checksum=checksum(log),
            value_range=value_range(everything[REWARD], recipe.gamma),
            held_out=_as_replayed(held, recipe, architecture).to_dict() if len(held) else {},
        )
        return cls(kept, architecture, summary)

    def store(self, algorithm: OffPolicy, device: torch.device) -> None:
        """They take the way of collected steps, and so get n-step returns and all else."""
        for batch in in_batches(self.transitions, self.architecture):
            algorithm.memories.store(batch.to(device))
        algorithm.cut(1)

    @torch.no_grad()
    def standardise(self, network: nn.Module) -> None:
        """Fix a new network's normalisers at the statistics of all these rows."""
        for reader in network.modules():
            if isinstance(reader, Observing) and reader.architecture.normalize:
                for batch in in_batches(self.transitions, self.architecture):
                    inputs = [batch[key] for key in reader.architecture.input_keys]
                    reader.features(inputs, torch.float32)
                for layer in reader.modules():
                    if isinstance(layer, RunningNormalizer):
                        layer.count.fill_(SETTLED)


def _as_replayed(
    held: TensorDictBase, recipe: LoggedDataRecipe, architecture: Architecture
) -> TensorDictBase:
    """Return evenly spaced rows, with windows and n-step returns."""
    nstep = NStep(vars(recipe)["n_steps"], recipe.gamma)
    row_bytes = held[0].bytes() + 2 * sum(entry.zeros().nbytes for entry in architecture.kept)
    most = min(HELD_OUT_ROWS, max(1, HELD_OUT_BYTES // row_bytes))
    stride = -(-len(held) // most)
    parts = [nstep(batch)[0, ::stride].clone() for batch in in_batches(held, architecture)]
    if nstep.n_steps > 1:
        parts.append(nstep.flush()[0, ::stride].refine_names("time"))
    return torch.cat(parts)
