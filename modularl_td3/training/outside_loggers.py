"""MLflow and Weights & Biases. The folder keeps the id of their run, so that a resume goes on."""

import json
import os
import posixpath
import re
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchrl.record.loggers import WandbLogger

from modularl_td3.console import console
from modularl_td3.errors import InputError
from modularl_td3.storage.atomic import atomic_write
from modularl_td3.storage.folder import RunFolder
from modularl_td3.storage.settings_file import read_settings


class MLflowRun:
    """TorchRL's logger can neither end a run nor go on with one, and takes the process's own."""

    def __init__(self, client: Any, run_id: str) -> None:
        self._client, self._run_id = client, run_id

    def log_scalar(self, name: str, value: float, step: int) -> None:
        self._client.log_metric(self._run_id, mlflow_safe(name), value, step=step)


@contextmanager
def mlflow_run(folder: RunFolder) -> Iterator[MLflowRun]:
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    store = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder.path.absolute()}/mlflow.db"
    id_file = folder.path / "mlflow-run.txt"
    try:
        client = MlflowClient(store)
    except MlflowException as error:
        raise InputError(
            f"MLflow cannot open its store. Check MLFLOW_TRACKING_URI, or `pip install mlflow` "
            f"in full. It says: {error}"
        ) from error
    if run_id := _kept_id(id_file):
        try:
            client.update_run(run_id, status="RUNNING")
        except MlflowException as error:
            warnings.warn(f"MLflow starts a new run, as it cannot go on: {error}", stacklevel=1)
            run_id = None
    if not run_id:
        run_id = _new_mlflow_run(client, folder)
        _keep_id(id_file, run_id)
    status = "KILLED"
    try:
        yield MLflowRun(client, run_id)
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        client.set_terminated(run_id, status)


@contextmanager
def wandb_run(folder: RunFolder) -> Iterator[WandbLogger]:
    id_file = folder.path / "wandb-run.txt"
    run_id = _kept_id(id_file) or _keep_id(id_file, uuid.uuid4().hex)
    logger = WandbLogger(
        folder.name,
        save_dir=str(folder.path.absolute()),
        id=run_id,
        reinit="create_new",  # the caller may have a run of their own
        settings={"silent": console.quiet},
    )
    logger.log_hparams(_settings(folder))
    exit_code = 1
    try:
        yield logger
        exit_code = 0
    finally:
        logger.experiment.finish(exit_code)


def mlflow_safe(name: str) -> str:
    """MLflow refuses other characters."""
    return path_safe(re.sub(r"[^\w./ -]", "_", name))


def path_safe(name: str) -> str:
    """Change only a name that is too long for a file, or would be another one as a path."""
    name = name[:250].replace("\\", "_")
    is_path_like = posixpath.normpath(name) != name or name.startswith((".", "/"))
    return re.sub(r"[./]", "_", name) if is_path_like else name


def _new_mlflow_run(client: Any, folder: RunFolder) -> str:
    from mlflow.entities import Param

    experiment = client.get_experiment_by_name(folder.name)
    experiment_id = (
        experiment.experiment_id if experiment else client.create_experiment(folder.name)
    )
    run_id = client.create_run(experiment_id, run_name=folder.name).info.run_id
    settings = [
        Param(name, value if isinstance(value, str) else json.dumps(value, default=str))
        for name, value in _settings(folder).items()
    ]
    client.log_batch(run_id, params=settings)
    return run_id


def _settings(folder: RunFolder) -> dict[str, Any]:
    return read_settings(folder.settings) if folder.is_run() else {}


def _kept_id(file: Path) -> str | None:
    return file.read_text().strip() if file.exists() else None


def _keep_id(file: Path, run_id: str) -> str:
    with atomic_write(file) as stream:
        stream.write(f"{run_id}\n".encode())
    return run_id
