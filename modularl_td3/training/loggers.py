"""Copies of the metrics for TensorBoard or any other TorchRL logger."""

import importlib.util
import os
import re
from collections.abc import Mapping
from typing import SupportsFloat

from torchrl.record.loggers import CSVLogger, Logger, MLFlowLogger, TensorboardLogger, WandbLogger

from modularl_td3.errors import InputError, import_extra, suggest
from modularl_td3.storage.atomic import writing
from modularl_td3.storage.folder import RunFolder

LOGGERS = ("tensorboard", "csv", "wandb", "mlflow")


def check_logger(logger: str | Logger | None) -> None:
    """Refuse a logger that cannot be made, before a run has a folder to leave behind."""
    # TorchRL's prefixed, process and Ray loggers do not all derive from `Logger`.
    if logger is None or hasattr(logger, "log_scalar"):
        return
    if logger not in LOGGERS:
        raise InputError(
            f"logger is {logger!r}, but must be a TorchRL logger or one of {', '.join(LOGGERS)}. "
            + suggest(str(logger), LOGGERS)
        )
    if logger == "tensorboard":
        import_extra("tensorboard", extra="tensorboard", purpose="Logging to TensorBoard")
    elif logger != "csv" and importlib.util.find_spec(logger) is None:
        raise InputError(f"The logger {logger!r} is not installed. Run: pip install {logger}")


def make_logger(logger: str | Logger | None, folder: RunFolder) -> Logger | None:
    """Return the named logger, writing inside `folder`. An instance or None passes through.

    Call `close()` on a logger that was made here when the run ends.
    """
    if not isinstance(logger, str):
        return logger
    path = folder.path.absolute()
    with writing(path / logger):
        if logger == "tensorboard":
            return TensorboardLogger("tensorboard", log_dir=str(path))
        if logger == "csv":
            return CSVLogger("csv", log_dir=str(path))
    if logger == "wandb":
        return WandbLogger(path.name, save_dir=str(path))
    tracking_uri = os.environ.get("MLFLOW_TRACKING_URI", f"sqlite:///{path / 'mlflow.db'}")
    return MLFlowLogger(path.name, tracking_uri=tracking_uri)


def log_row(logger: Logger | None, row: Mapping[str, SupportsFloat | None]) -> None:
    """Log each value that a row of metrics has, at the row's step."""
    if logger is None:
        return
    values = {name: float(value) for name, value in row.items() if value is not None}
    step = int(values.pop("step"))
    for name, value in values.items():
        if isinstance(logger, MLFlowLogger):  # which refuses any other character in a name
            name = re.sub(r"[^\w./ -]", "_", name)
        logger.log_scalar(name, value, step=step)
