"""Reads a run's `dataset`, and fits it to the run's spaces."""

import re
import warnings
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from modularl_td3.columns import flat
from modularl_td3.console import console, printable
from modularl_td3.datasets.loading import OPTIONS, Log, read_log
from modularl_td3.datasets.tensors import load_tensors
from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry, dotted
from modularl_td3.modules.images import is_image
from modularl_td3.replay.steps import DONE, REWARD, TERMINATED, TRUNCATED
from modularl_td3.settings.data import DataSettings
from modularl_td3.suggestions import suggest

BOUNDS = ("action_low", "action_high")
OUTCOMES = (REWARD, DONE, TERMINATED, TRUNCATED)


def read_dataset(settings: DataSettings, env: Architecture | None) -> Log:
    """The environment's bounds, if there is one, are those that the actions must keep."""
    options = dict(settings.dataset_options or {})
    for name in options:
        if name == "columns":
            raise InputError("dataset_options has columns. Give those as dataset_columns.")
        if name not in OPTIONS:
            raise InputError(f"dataset_options has {name!r}, no option. {suggest(name, OPTIONS)}")
    for name, own in ({} if env is None else _actions_of(env)).items():
        given = np.ravel(options.get(name, own))
        if (
            given.dtype.kind not in "iuf"
            or given.size not in (1, np.size(own))
            or (np.float32(given) != np.float32(own)).any()
        ):
            raise InputError(
                f"dataset_options has {name} {options[name]}, but the environment gives {own}. "
                "Leave it out."
            )
        options[name] = own
    if settings.dataset_columns:
        options["columns"] = {
            role: names.split(",") if isinstance(names, str) and "," in names else names
            for role, names in settings.dataset_columns.items()
        }
    try:
        log = read_log(settings.dataset, **options)
    except InputError as error:
        raise InputError(" ".join([str(error), *_settings_for(str(error))])) from error
    for vector, names in log.joined:  # nothing can check their order against the plant's
        console.print(printable(f"The {vector} is, in this order: {', '.join(names)}."))
    return log


def read_prefill(settings: DataSettings, env: Architecture) -> Log:
    return read_log(load_tensors(settings.prefill), **_actions_of(env))


def _actions_of(env: Architecture) -> dict[str, Any]:
    bounds = {"action_low": list(env.action_low), "action_high": list(env.action_high)}
    return {"num_actions": env.num_actions} if env.num_actions else bounds


def _settings_for(message: str) -> Iterator[str]:
    """Say where a run takes the arguments of `load_transitions` that a message names."""
    named = [name for name in OPTIONS if re.search(rf"\b{name}\b", message)]
    if "columns" in named:
        yield "A run takes columns as dataset_columns, or --dataset-columns ROLE=NAME."
    if options := [name for name in named if name != "columns"]:
        yield (
            f"A run takes {' and '.join(options)} in dataset_options, or as "
            f"--dataset-options {options[0]}=VALUE."
        )


def spaces_in(log: Log, *, discrete: bool, earlier: Architecture | None) -> Architecture:
    """Bounds that nobody gave are an earlier policy's if they fit, or else the actions' range."""
    observations, action = _observations(log.transitions), log.transitions["action"]
    peaks = {
        dotted(e.key): int(log.transitions[e.key].max()) for e in filter(is_image, observations)
    }
    # A log states no bounds. A mask or a grid of labels shows by its few levels.
    ranges = tuple((key, 0, peak) for key, peak in peaks.items() if peak < 128)
    observing = partial(Architecture, observations=observations, pixel_ranges=ranges)
    if log.num_actions:
        return observing(num_actions=log.num_actions)
    if discrete and action[0].numel() == 1 and not action.frac().any() and action.min() >= 0:
        count = max(int(action.max()) + 1, earlier.num_actions if earlier else 0)
        return observing(num_actions=count)
    low, high = action.reshape(len(action), -1).aminmax(dim=0)
    if log.action_low is not None and log.action_high is not None:
        low, high = log.action_low.flatten(), log.action_high.flatten()
    elif earlier is not None and _encloses(earlier, low, high):
        low, high = (torch.tensor(getattr(earlier, name)) for name in BOUNDS)
    else:
        console.print(
            f"The actions' bounds are their range in the data, {_rounded(low)} to "
            f"{_rounded(high)}. Others go into dataset_options, as action_low and action_high."
        )
    return observing(
        action_shape=tuple(action.shape[1:]),
        action_low=tuple(low.tolist()),
        action_high=tuple(high.tolist()),
    )


def fitted(log: Log, spaces: Architecture, info_keys: Sequence[str] = ()) -> TensorDictBase:
    """Return the transitions with the names, shapes and dtypes that collected ones would have."""
    logged, source, infos = log.transitions, log.source, [("next", "info", k) for k in info_keys]
    if missing := [key[-1] for key in infos if key not in logged]:
        raise InputError(
            f"info_keys has {missing[0]!r}, which {source} lacks. Give a TensorDict that has it "
            "under ('next', 'info')."
        )
    windows = [entry.key for entry in spaces.kept]
    if log.unlinked and (missing := [key for key in windows if key not in logged]):
        raise InputError(
            f"The rows of {source} are not in order, and have no {missing[0]!r} for the networks "
            "to read. Give whole episodes, or set history to 0 and frame_stack to 1."
        )
    fitting = logged.select("is_init", *OUTCOMES, *infos)
    found = [entry.key for entry in _observations(logged) if entry.key not in windows]
    for entry in (entry for entry in spaces.kept if entry.key in logged):
        for key in entry.key, ("next", entry.key):
            fitting[key] = _as_entry(logged[key], entry, source)
    for entry in spaces.observations:
        key = found[0] if len(found) == len(spaces.observations) == 1 else entry.key
        if key not in found:
            raise InputError(
                f"The environment observes {dotted(entry.key)!r}, but {source} has only "
                f"{', '.join(map(dotted, found))}. Use a data set of this environment."
            )
        for prefix in (), ("next",):
            fitting[(*prefix, entry.key)] = _as_entry(logged[(*prefix, key)], entry, source)
    if len(found) > len(spaces.observations):
        unused = ", ".join(dotted(key) for key in found if key not in fitting)
        console.print(f"The environment does not observe {unused}, so that is not read.")
    action = Entry("action", spaces.action_shape, "int64" if spaces.num_actions else "float32")
    fitting["action"] = _as_entry(logged["action"], action, source)
    if ("next", "action") in logged and not spaces.num_actions:
        fitting["next", "action"] = logged["next", "action"].reshape_as(fitting["action"])
    return fitting


def checksum(log: Log) -> int:
    total = 0
    for _, column in sorted(flat(log.transitions).items(), key=lambda item: dotted(item[0])):
        total = zlib.crc32(column.contiguous().numpy().data, total)
    return total


def warn_if_changed(settings: DataSettings, env: Architecture | None, then: int) -> None:
    """A resumed run has the rows in its checkpoint, but its user may expect the file's."""
    if str(settings.dataset).startswith("<"):  # it was given from memory
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            fault = None if checksum(read_dataset(settings, env)) == then else "has changed"
    except InputError:
        fault = "can no longer be read" if Path(str(settings.dataset)).exists() else "is gone"
    if fault:
        warnings.warn(
            f"The data set {settings.dataset} {fault}. The run goes on with the rows that it began "
            "with, which its checkpoint holds. For other data, start a new run with init_from.",
            stacklevel=1,
        )


def _observations(transitions: TensorDictBase) -> tuple[Entry, ...]:
    entries = flat(transitions.exclude("next", "action", "is_init")).items()
    return tuple(Entry.of(key, value[0]) for key, value in entries)


def _as_entry(column: Tensor, entry: Entry, source: object) -> Tensor:
    """A table's columns are flat, whatever the shape that they stand for."""
    shape, name = column.shape[1:], dotted(entry.key)
    if shape != entry.shape and not (len(shape) <= 1 and shape.numel() == entry.zeros().numel()):
        raise InputError(
            f"In {source}, {name!r} has shape {list(shape)}, but the environment's is "
            f"{list(entry.shape)}. Use a data set of this environment."
        )
    cast = column.to(getattr(torch, entry.dtype))
    if cast is not column and (changed := (cast.to(column.dtype) != column).nonzero()[:1]).numel():
        where = tuple(changed[0].tolist())
        raise InputError(
            f"In transition {where[0]:,} of {source}, {name!r} has {column[where].item():g}, but "
            f"the environment's is {entry.dtype}. Use a data set of this environment."
        )
    return cast.reshape(len(column), *entry.shape)


def _encloses(spaces: Architecture, low: Tensor, high: Tensor) -> bool:
    if spaces.action_size != len(low):
        return False
    lowest, highest = (torch.tensor(getattr(spaces, name)) for name in BOUNDS)
    return bool((lowest <= low).all() and (high <= highest).all())


def _rounded(values: Tensor) -> str:
    return f"[{', '.join(f'{value:.4g}' for value in values.tolist())}]"
