"""The flags of `train`, which are made from the recipes' settings."""

import argparse
import re
from contextlib import suppress
from typing import Any

from modularl_td3.bench.cases import CONTENDERS, STAGES
from modularl_td3.launch.resolve import as_text
from modularl_td3.recipes.catalog import RECIPES, find_recipe
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from modularl_td3.settings.declaration import settings_of
from modularl_td3.settings.import_names import literal
from modularl_td3.settings.values import Setting

METAVARS = {int: "N", float: "X", str: "NAME"}


def add_settings(parser: argparse.ArgumentParser, named: Any) -> None:
    """The help shows the named recipe's flags. The others' pass, to be refused with a reason."""
    recipe, kind = find_recipe(named)
    shown = settings_of(kind)
    parser.usage = "%(prog)s ENV [--recipe R] [--out DIR] [--config FILE] [--SETTING VALUE ...]"
    parser.epilog = (
        f"These are the settings of {recipe}, with its defaults in square brackets; a task's "
        "preset may change them. Add --recipe R to see another recipe's."
    )
    parser.add_argument("env", nargs="?", metavar="ENV", help=shown["env"].rule.help)
    parser.add_argument("--recipe", metavar="R", help=f"{', '.join(RECIPES)} or module:Name [td3]")
    parser.add_argument("--out", metavar="DIR", help="the run's folder (a new one under runs/)")
    parser.add_argument("--config", metavar="FILE", help="settings in TOML, which flags override")

    everything = {name: s for other in RECIPES.values() for name, s in settings_of(other).items()}
    titles = dict.fromkeys(setting.section for setting in shown.values())
    sections = {title: parser.add_argument_group(title) for title in titles}
    for name, setting in (everything | shown).items():
        if name not in ("env", "recipe"):
            group = sections[setting.section] if name in shown else parser
            text = _help(setting) if name in shown else argparse.SUPPRESS
            group.add_argument(f"--{name.replace('_', '-')}", help=text, **_reading(setting))


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    """The environment is named as for `train`."""
    known = settings_of(OffPolicyRecipe)
    parser.epilog = "Without an ENV it measures Pendulum-v1, CartPole-v1 and HalfCheetah-v5."
    parser.add_argument("named", nargs="?", metavar="ENV", help=known["env"].rule.help)
    parser.add_argument("--env", metavar="ENV", help="the same")
    sizes = {"nargs": "+", "action": _ReadNumbers, "metavar": "N"}
    parser.add_argument("--num-envs", help="the sizes to measure [1 64 1024]", **sizes)  # type: ignore[arg-type]
    for name in ("env_kwargs", "device", "action_limit", "drop_time_outs"):
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, help=_help(known[name]), **_reading(known[name]))
    for flag, choices in (("--measure", STAGES), ("--contenders", tuple(CONTENDERS))):
        text = f"some of {', '.join(choices)} [all]"
        parser.add_argument(flag, nargs="+", choices=choices, metavar="NAME", help=text)
    parser.add_argument("--quick", action="store_true", help="short rounds, and no slow cases")
    parser.add_argument("--out", metavar="DIR", help="for the report, its JSON and its picture")


def number(text: str) -> Any:
    """Anything else passes through, for the setting's own check to explain."""
    with suppress(ValueError):
        return int(text.replace(",", "") if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text) else text)
    with suppress(ValueError):
        return int(value) if (value := float(text)).is_integer() else value
    return text


def _help(setting: Setting) -> str:
    choices = f": {', '.join(setting.rule.choices)}" if setting.rule.choices else ""
    default = "" if setting.default is None else f" [{as_text(setting.default)}]"
    return (setting.rule.help + choices + default).replace("%", "%%")


def _reading(setting: Setting) -> dict[str, Any]:
    if setting.kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if setting.kind is tuple:
        action = _ReadNames if setting.item is str else _ReadNumbers
        return {"nargs": "+", "action": action, "metavar": METAVARS[setting.item]}
    if setting.kind is dict:
        return {"nargs": "+", "action": _ReadTable, "metavar": "NAME=VALUE"}
    if setting.kind in (int, float):
        return {"type": number, "metavar": METAVARS[setting.kind]}
    return {"metavar": "MODULE:NAME" if setting.is_part else "NAME"}


class _ReadNames(argparse.Action):
    """Takes `a b`, `a,b` and `[a,b]` alike."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        _refuse_swallowed_env(parser, option, values)
        words = re.findall(r"[^\s,\[\]()'\"]+", " ".join(values))
        setattr(namespace, self.dest, list(map(self.read, words)))

    def read(self, word: str) -> Any:
        return word


class _ReadNumbers(_ReadNames):
    def read(self, word: str) -> Any:
        return number(word)


class _ReadTable(argparse.Action):
    """A value is a Python literal, true, false, inf or else text. The flag may be repeated."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        table = getattr(namespace, self.dest, {})
        for word in values:
            name, equals, text = word.partition("=")
            if not (equals and name.isidentifier()):
                _refuse_swallowed_env(parser, option, values)
                parser.error(f"{option} takes words such as g=9.81, but got {word}")
            if name in table:
                parser.error(f"{option} gives {name} twice")
            if re.match(r"[\w.+-]*,\s*\w+=", text):
                parser.error(f"{option} takes a word for each name, so split {word} with a space")
            words = {"true": True, "false": False, "inf": float("inf"), "-inf": float("-inf")}
            table[name] = words.get(text, literal(text))
        setattr(namespace, self.dest, table)


def _refuse_swallowed_env(parser: Any, option: str, words: list[str]) -> None:
    if len(words) > 1 and re.fullmatch(r"[^=]*(:.*|-v\d+)", words[-1]):
        parser.error(f"{option} takes every word after it, so put {words[-1]} first")
