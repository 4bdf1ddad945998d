"""The flags that are made from the recipes' settings."""

import argparse
from collections.abc import Mapping
from typing import Any

from modularl_td3.cli.readers import ReadNames, ReadNumbers, ReadTable, number
from modularl_td3.launch.resolve import as_text
from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.catalog import RECIPES, find_recipe
from modularl_td3.settings.declaration import settings_of
from modularl_td3.settings.values import Setting

METAVARS = {int: "N", float: "X", str: "NAME"}
SPECIAL_METAVARS = {
    "init_from": "PATH",
    "dataset": "PATH",
    "prefill": "FILE",
    "ray_address": "ADDRESS",
}


def add_settings(
    parser: argparse.ArgumentParser, named: Any, helps: Mapping[str, str], envs: str = "?"
) -> None:
    """The help shows the named recipe's flags. The others' pass, to be refused with a reason.

    `helps` replaces the texts of some settings.
    """
    recipe, kind = find_recipe(named)
    shown = settings_of(kind)
    parser.epilog = (
        f"These are the settings of {recipe}, with its defaults in square brackets; a task's "
        "preset may change them. Add --recipe R to see another recipe's."
    )
    parser.add_argument("env", nargs=envs, metavar="ENV", help=shown["env"].rule.help)
    parser.add_argument(
        "--recipe",
        metavar="R",
        help=f"the algorithm: {', '.join(RECIPES)}, or your own as module:Name [{Recipe.recipe}]",
    )
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings; flags win")

    everything = {name: s for other in RECIPES.values() for name, s in settings_of(other).items()}
    titles = dict.fromkeys(setting.section for setting in shown.values())
    sections = {title: parser.add_argument_group(title) for title in titles}
    for name, setting in (everything | shown).items():
        if name in shown.keys() - {"env", "recipe"}:
            add_flag(sections[setting.section], setting, helps.get(name))
        elif name not in shown:
            add_flag(parser, setting, argparse.SUPPRESS)


def add_flag(parser: Any, setting: Setting, text: str | None = None) -> None:
    """Add a setting's flag to a parser or a group. `text` replaces its help."""
    flag = f"--{setting.name.replace('_', '-')}"
    parser.add_argument(flag, help=text or _help(setting), **_reading(setting))


def shown_value(value: object) -> str:
    """Write a default for a reader."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) and value > 0 else f"{value:.12g}"
    return as_text(value)


def _help(setting: Setting) -> str:
    parts = [setting.rule.help]
    if setting.rule.needs:
        switch, *values = setting.rule.needs
        parts.append(f"(with --{switch.replace('_', '-')} {' or '.join(values)}".rstrip() + ")")
    if setting.default is not None:
        parts.append(f"[{shown_value(setting.default)}]")
    return " ".join(parts).replace("%", "%%")


def _reading(setting: Setting) -> dict[str, Any]:
    if setting.kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if setting.kind is tuple:
        action = ReadNames if setting.item is str else ReadNumbers
        return {"nargs": "+", "action": action, "metavar": METAVARS[setting.item]}
    if setting.kind is dict:
        return {"nargs": "+", "action": ReadTable, "metavar": "NAME=VALUE"}
    if setting.kind in (int, float):
        return {"type": number, "metavar": METAVARS[setting.kind]}
    if setting.rule.choices:
        return {"metavar": f"{{{','.join(setting.rule.choices)}}}"}
    usual = "MODULE:NAME" if setting.is_part else "NAME"
    return {"metavar": SPECIAL_METAVARS.get(setting.name, usual)}
