"""Which settings make two runs different experiments, and the names that tell those apart."""

import json
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

Settings = dict[str, Any]

# Runs that differ only in these are samples of one experiment.
INCIDENTAL_SETTINGS = frozenset(
    {"seed", "eval_every", "eval_episodes", "checkpoint_every", "log_every", "logger"}
    | {"compile", "threads", "ray_address", "quiet"}
)
# Settings that older runs lack, with the values that those runs were trained with. For any other,
# to be missing is to be off: 0 or false.
IMPLIED_SETTINGS = {
    "activation": "relu",
    "adam_betas": [0.9, 0.999],
    "adam_eps": 1e-8,
    "tf32": True,
    "frame_stack": 3,
    "encoder_channels": 32,
    "encoder_size": 50,
}
# A user's own parts. A name always shows them, since its recipe's would mislead otherwise.
OWN_PARTS = ("actor", "critic", "loss", "env_kwargs")


def experiment_of(settings: Settings) -> Settings:
    """Return the settings that count. They are equal for the runs of one experiment."""
    return {
        name: value
        for name, value in settings.items()
        if name not in INCIDENTAL_SETTINGS and value not in (IMPLIED_SETTINGS.get(name, 0), {})
    }


def task_of(settings: Settings) -> str:
    """The environment, or for a run without one the name of its dataset."""
    return str(settings.get("env") or PurePath(str(settings["dataset"])).name)


def name_among(settings: Settings, rivals: Sequence[Settings], label: str | None) -> str:
    """Return the label or the recipe, and then the settings in which a rival differs."""

    def differs(name: str, other: Settings) -> bool:
        # That another recipe lacks a setting goes without saying.
        comparable = name in other or other.get("recipe") == settings.get("recipe")
        return comparable and experiment_of(other).get(name) != experiment.get(name)

    experiment = experiment_of(settings)
    words = [label or str(settings.get("recipe", "td3"))]
    for name, value in sorted(settings.items()):
        is_own_part = not label and name in OWN_PARTS and name in experiment
        if (label or name != "recipe") and (is_own_part or any(differs(name, r) for r in rivals)):
            words += _spelt_out(name, value)
    return " ".join(words)


def _spelt_out(name: str, value: Any) -> list[str]:
    """A table's entries stand one by one, as in env_kwargs.g=3."""
    if isinstance(value, dict) and value:
        return [text for key in sorted(value) for text in _spelt_out(f"{name}.{key}", value[key])]
    if not isinstance(value, str):
        value = json.dumps(value, separators=(",", ":"), default=str, ensure_ascii=False)
    return [f"{name}={value}"]
