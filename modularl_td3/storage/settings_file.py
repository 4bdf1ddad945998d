"""Settings as TOML: the file behind `--config`, and the one that a run saves."""

import os
import tomllib
from collections.abc import Mapping
from datetime import date, time
from pathlib import Path
from typing import Any

import tomli_w

from modularl_td3.errors import InputError
from modularl_td3.paths import user_path
from modularl_td3.storage import versions
from modularl_td3.storage.atomic import atomic_write

PATHS = ("prefill", "dataset", "init_from", "vec_normalize")


def read_settings(path: str | Path) -> dict[str, Any]:
    """Return a file's settings under their Python names. The keys inside a table stay as typed."""
    settings: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for spelling, value in _parse(user_path(path)).items():
        name = spelling.replace("-", "_")
        if name in settings:
            raise InputError(
                f"{path} sets both {spellings[name]!r} and {spelling!r}, "
                "which are one setting. Remove one of them."
            )
        settings[name], spellings[name] = value, spelling

    version = settings.pop("format_version", versions.current("settings"))
    settings = versions.upgrade("settings", settings, version, source=path)
    for name in PATHS:  # beside the file, wherever that moves
        if isinstance(settings.get(name), str):
            beside = user_path(path).parent / user_path(settings[name])
            if name == "prefill" or os.path.exists(beside):  # noqa: PTH110  (it may be a Minari id)
                settings[name] = str(beside)
    return settings


def write_settings(path: str | Path, settings: Mapping[str, Any]) -> None:
    """Replace the file atomically. TOML has no None, so such settings are left out."""
    given = {name: _plain(name, value) for name, value in settings.items() if value is not None}
    with atomic_write(path) as file:
        tomli_w.dump({"format_version": versions.current("settings"), **given}, file)


def _plain(name: str, value: Any) -> Any:
    """Inside a table, leaving a value out would turn it into its default."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(f"{name}.{key}", item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if not isinstance(value, str | int | float | date | time):
        raise InputError(
            f"{name} is {value!r}, which a settings file cannot hold. "
            "Use numbers, strings, True and False, in lists and in dicts with named entries."
        )
    return value


def _parse(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(
            f"The settings file {path} cannot be read ({error.strerror}). Check the path."
        ) from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from error
    try:
        # Without a last newline, tomllib gives no line number for a fault in the last line.
        return tomllib.loads(text + "\n")
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. "
            'Write one setting a line, such as gamma = 0.99 or recipe = "td3".'
        ) from error
