"""Copies of the metrics for TensorBoard or any other TorchRL logger."""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import SupportsFloat

from torchrl.record.loggers import CSVLogger, Logger, MLFlowLogger, TensorboardLogger

from modularl_td3.errors import InputError, import_extra
from modularl_td3.storage.atomic import writing
from modularl_td3.storage.folder import RunFolder
from modularl_td3.suggestions import suggest
from modularl_td3.training.outside_loggers import mlflow_run, mlflow_safe, path_safe, wandb_run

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


@contextmanager
def logging_to(logger: str | Logger | None, folder: RunFolder) -> Iterator[Logger | None]:
    """Open the named logger inside `folder`, and end it. An instance or None passes through."""
    if not isinstance(logger, str):
        yield logger
    elif logger in ("mlflow", "wandb"):
        with (mlflow_run if logger == "mlflow" else wandb_run)(folder) as outside:
            yield outside
    else:
        kind = TensorboardLogger if logger == "tensorboard" else CSVLogger
        with writing(folder.path / logger):
            local = kind(logger, log_dir=str(folder.path.absolute()))
        with closing(local):
            yield local


def log_row(logger: Logger | None, row: Mapping[str, SupportsFloat | None]) -> None:
    """Log each value that a row of metrics has, at the row's step."""
    if logger is None:
        return
    values = {name: float(value) for name, value in row.items() if value is not None}
    step = int(values.pop("step"))
    for name, value in values.items():
        if isinstance(logger, MLFlowLogger):
            name = mlflow_safe(name)
        elif isinstance(logger, CSVLogger):  # it makes a file of each name
            name = path_safe(name)
        logger.log_scalar(name, value, step=step)
