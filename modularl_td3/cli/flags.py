"""The flags of `train` and `sweep`, which are made from the recipes' settings."""

import argparse
import re
from collections.abc import Mapping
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


def add_settings(parser: argparse.ArgumentParser, named: Any, helps: Mapping[str, str]) -> None:
    """The help shows the named recipe's flags. The others' pass, to be refused with a reason.

    `helps` replaces the texts of some settings.
    """
    recipe, kind = find_recipe(named)
    shown = settings_of(kind)
    parser.epilog = (
        f"These are the settings of {recipe}, with its defaults in square brackets; a task's "
        "preset may change them. Add --recipe R to see another recipe's."
    )
    parser.add_argument("env", nargs="?", metavar="ENV", help=shown["env"].rule.help)
    parser.add_argument("--recipe", metavar="R", help=f"{', '.join(RECIPES)} or module:Name [td3]")
    parser.add_argument("--config", metavar="FILE", help="settings in TOML, which flags override")

    everything = {name: s for other in RECIPES.values() for name, s in settings_of(other).items()}
    titles = dict.fromkeys(setting.section for setting in shown.values())
    sections = {title: parser.add_argument_group(title) for title in titles}
    for name, setting in (everything | shown).items():
        if name not in ("env", "recipe"):
            group = sections[setting.section] if name in shown else parser
            text = helps.get(name, _help(setting)) if name in shown else argparse.SUPPRESS
            group.add_argument(f"--{name.replace('_', '-')}", help=text, **_reading(setting))


def add_sweep_flags(parser: argparse.ArgumentParser, named: Any) -> None:
    parser.usage = "%(prog)s ENV --seeds N ... [--grid NAME=A,B ...] [--SETTING VALUE ...]"
    parser.add_argument(
        "--seeds",
        nargs="+",
        action=_ReadNumbers,
        required=True,
        metavar="N",
        help="each is run with every combination of the grid's values",
    )
    parser.add_argument(
        "--grid",
        nargs="+",
        action=_ReadGrid,
        metavar="NAME=A,B",
        help="such as tau=0.005,0.02 env_kwargs.g=8,12 'hidden_sizes=[64,64],[256,256]'",
    )
    parser.add_argument("--jobs", type=number, metavar="N", help="runs at once [as many as fit]")
    parser.add_argument("--out", metavar="DIR", help="the sweep's folder [runs/ENV-sweep]")
    on_ray = "make the runs Ray tasks: HOST:PORT, or local"
    add_settings(parser, named, {"seed": argparse.SUPPRESS, "ray_address": on_ray})


def add_env_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env", metavar="ENV", help="another one, without the run's env_kwargs")
    table = _reading(settings_of(OffPolicyRecipe)["env_kwargs"])
    parser.add_argument("--env-kwargs", help="such as g=12, laid over the run's", **table)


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

    example, names = "g=9.81", r"[^\W\d]\w*"

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        table = getattr(namespace, self.dest, {})
        for word in values:
            name, equals, text = word.partition("=")
            if not (equals and re.fullmatch(self.names, name)):
                _refuse_swallowed_env(parser, option, values)
                parser.error(f"{option} takes words such as {self.example}, but got {word}")
            if (name := name.replace("-", "_")) in table:
                parser.error(f"{option} gives {name} twice")
            if re.match(r"[\w.+-]*(,[\w.+-]*)*,\s*[\w.]+=", text):
                parser.error(f"{option} takes a word for each name, so split {word} with a space")
            table[name] = self.read(text)
        setattr(namespace, self.dest, table)

    def read(self, text: str) -> Any:
        return _value(text)


class _ReadGrid(_ReadTable):
    """Commas part the values, except inside brackets and quotes."""

    example, names = "tau=0.005,0.02", r"[^\W\d][\w-]*(\.\w+)?"

    def read(self, text: str) -> list[Any]:
        parts, depth = [""], 0
        for piece in re.findall(r"""'[^']*'|"[^"]*"|.""", text, re.DOTALL):
            depth += (piece in "([{") - (piece in ")]}")
            if piece == "," and not depth:
                parts.append("")
            else:
                parts[-1] += piece
        return [self._item(part.strip()) for part in parts if part.strip()]

    def _item(self, text: str) -> Any:
        value = _value(text)
        is_list_of_names = value == text and text[0] + text[-1] == "[]"
        return self.read(text[1:-1]) if is_list_of_names else value


def _value(text: str) -> Any:
    words = {"true": True, "false": False, "inf": float("inf"), "-inf": float("-inf")}
    return words.get(text, literal(text))


def _refuse_swallowed_env(parser: Any, option: str, words: list[str]) -> None:
    if len(words) > 1 and re.fullmatch(r"[^=]*(:.*|-v\d+)", words[-1]):
        parser.error(f"{option} takes every word after it, so put {words[-1]} first")
