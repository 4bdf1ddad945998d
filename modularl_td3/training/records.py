"""What a run leaves for people: rows of metrics, its latest policy and its best one."""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import suppress

from torchrl.record.loggers import Logger

from modularl_td3.errors import InputError
from modularl_td3.policies.loading import save_policy
from modularl_td3.policies.policy_file import read_policy
from modularl_td3.storage.folder import RunFolder
from modularl_td3.storage.metrics_file import COLUMNS, MetricsFile
from modularl_td3.storage.versions import NewerFormat
from modularl_td3.training.algorithms import Algorithm, Scalars
from modularl_td3.training.loggers import log_row

Review = Callable[[dict[str, float]], str | None]


def require_own_names(metrics: Scalars, algorithm: Algorithm) -> None:
    """Refuse a scalar of the loss that would take the place of one of the run's columns."""
    taken = dict.fromkeys([*COLUMNS, "eval_success_rate", *algorithm.status_names()])
    for name in metrics:
        if name in taken or name.startswith("info/"):
            raise InputError(
                f"The loss reports a scalar {name!r}, but the run has a column of that name. "
                f"Rename it: {', '.join(taken)} and info/... are taken."
            )


class Records:
    """`review` may answer a row with a warning, and is not asked again once it has."""

    def __init__(
        self, folder: RunFolder, algorithm: Algorithm, logger: Logger | None, review: Review
    ) -> None:
        self.folder, self._algorithm, self._logger = folder, algorithm, logger
        self._metrics = MetricsFile(folder.metrics, COLUMNS)
        self._review: Review | None = review
        # Read from the file, which may be younger than the checkpoint that the run goes on from.
        self._best = -math.inf
        with suppress(InputError):
            self._best = read_policy(folder.best_policy)[0]["eval_return"]

    def begin(self, step: int, *, keep_until: int, seconds: float) -> None:
        """Drop the rows that are about to be logged again, and set the clock."""
        self._metrics.rewind(keep_until)
        self._started = time.perf_counter() - seconds
        self._last_row = (step, seconds)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def log(self, step: int, row: dict[str, float]) -> dict[str, float]:
        """Return the row as it was written, with the timing and the learner's metrics."""
        (last_step, then), now = self._last_row, self.seconds
        self._last_row = (step, now)
        timing = {"seconds": round(now, 3)}
        if step > last_step:
            timing["steps_per_second"] = round((step - last_step) / (now - then), 3)
        row = {"step": step, **timing, **self._algorithm.status(), **row}
        self.folder.require_own()
        self._metrics.append(row)
        log_row(self._logger, row)
        if row.get("eval_return", -math.inf) > self._best:
            self._best = row["eval_return"]
            self.save_policy(step, best=True)
        if self._review and (warning := self._review(row)):
            self._review = None
            warnings.warn(warning, stacklevel=1)
        return row

    def repair_policy(self, step: int) -> None:
        """Write the latest policy again if its file is missing or damaged."""
        try:
            read_policy(self.folder.policy)
        except NewerFormat:
            raise
        except InputError:
            self.save_policy(step)

    def save_policy(self, step: int, *, best: bool = False) -> None:
        self.folder.require_own()
        algorithm = self._algorithm
        path = self.folder.best_policy if best else self.folder.policy
        details = {"step": step} | ({"eval_return": self._best} if best else {})
        network, offsets = algorithm.keeper.policy, algorithm.offsets
        save_policy(path, algorithm.actor, algorithm.architecture, network, offsets, **details)
