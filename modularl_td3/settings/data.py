"""The settings for learning from logged transitions, alone or beside collected ones."""

from dataclasses import dataclass
from typing import Any, ClassVar

from modularl_td3.settings.declaration import setting


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    section: ClassVar[str] = "Logged data"

    dataset: str | None = setting(
        None,
        "logged transitions to learn from: a .npz, HDF5, CSV or Parquet file, or a Minari data set",
        takes_objects=True,
    )
    dataset_columns: dict[str, Any] | None = setting(
        None,
        "the data set's columns for the observation, action, reward and so on; if unset, found by "
        "their usual names",
        needs=("dataset",),
    )
    dataset_options: dict[str, Any] | None = setting(
        None, "further arguments of load_transitions, such as clip_actions", needs=("dataset",)
    )
    offline: bool = setting(
        False,
        "learn from the data set alone and collect nothing, so that steps counts updates; always "
        "on without an env",
    )
    held_out: float | None = setting(
        None,
        "fraction of the episodes kept out of offline training, to measure errors on; if unset, "
        "0.05 without an env and 0 with one",
        most=0.5,
        needs=("offline",),
    )
    prefill: str | None = setting(
        None,
        "further transitions for the replay buffer, of which the run's folder keeps a copy: a dict "
        "of tensors saved with torch.save",
        takes_objects=True,
    )
