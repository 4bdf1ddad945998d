"""The running means of a reward's named terms."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from modularl_td3.envs.info import InfoMeans, InfoRecord, Totals
from modularl_td3.errors import InputError


class RewardTerms(InfoMeans):
    """Adds on the device and in place, so that a graph can. Each is logged as info/reward/NAME."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        super().__init__()
        self.names = list(names)
        self._sums = torch.zeros(len(names) + 1, dtype=torch.float64, device=device)  # and a count

    def add_terms(self, terms: Tensor) -> None:
        """Take [worlds, terms]."""
        self._sums.add_(torch.cat([terms, torch.ones_like(terms[:, :1])], -1).double().sum(0))

    def recording(self, rows: int) -> AbstractContextManager[InfoRecord]:  # type: ignore[override]
        if rows:
            raise InputError("info_keys needs an info, which a MuJoCoEnv lacks. Use privileged.")
        return super().recording(rows)

    def state_dict(self) -> Totals:
        *sums, count = self._sums.tolist()
        self._sums.zero_()
        self.merge(
            {f"reward/{k}": [total, count] for k, total in zip(self.names, sums, strict=True)}
        )
        return super().state_dict()

    def load_state_dict(self, totals: Totals) -> None:
        self._sums.zero_()
        super().load_state_dict(totals)
