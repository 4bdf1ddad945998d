"""The commands' arguments. The flags of `train` are made from the recipes' settings."""

import argparse
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any, NoReturn

from modularl_td3.errors import InputError, suggest
from modularl_td3.launch.resolve import as_text
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.settings.declaration import Setting, Sizes, settings_of


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse's own misses -1e3

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> dict[str, Any]:
    """Return the name of a function in `commands`, and the arguments that were given for it."""
    argv = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
    parser = Parser(prog="modularl-td3", description="Train and use TD3 and its relatives.")
    parser.add_argument("--version", action="version", version=metadata.version("modularl-td3"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    commands: dict[str, Parser] = {}

    def command(name: str, function: str, summary: str) -> Parser:
        commands[function] = subparsers.add_parser(name, help=summary, description=summary)
        commands[function].set_defaults(command=function)
        return commands[function]

    _add_settings(command("train", "train", "Train a policy into a new run folder."), argv)

    resume = command("resume", "resume", "Go on with a run as if it had never stopped.")
    resume.add_argument("path", metavar="DIR")
    resume.add_argument("--steps", type=_number, metavar="N", help="a new total for the run")
    resume.add_argument("--checkpoint", type=_number, metavar="STEP", help="instead of the latest")

    score = command("eval", "evaluate", "Score a run's policy, without exploration.")
    score.add_argument("path", metavar="DIR")
    score.add_argument("--episodes", type=_number, metavar="N", help="[the run's eval_episodes]")
    score.add_argument("--seed", type=_number, metavar="N", help="fixes the episodes [0]")
    score.add_argument("--device", help="for an environment that is not Gymnasium's [cpu]")
    score.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    score.add_argument("--video", metavar="FILE", help="record the first episode: .mp4 or .gif")

    export = command("export", "export", "Write a run's policy as one self-contained file.")
    export.add_argument("path", metavar="DIR")
    export.add_argument("file", metavar="FILE", help="ends in .pt2 or .onnx")
    for reader in score, export:
        reader.add_argument("--best", action="store_true", help="take the best-scoring policy")

    report = command("report", "report", "Tabulate and plot the runs in or below some folders.")
    report.add_argument("paths", nargs="+", metavar="DIR")
    report.add_argument("--out", metavar="FILE", help="the picture [report.png]")

    arguments, unknown = parser.parse_known_args(argv or ["--help"])
    if unknown:
        word = next((word for word in unknown if word.startswith("--")), unknown[0])
        flags = commands[arguments.command]._option_string_actions
        nearest = suggest(word.partition("=")[0], flags) if word.startswith("-") else ""
        if word.lower() in ("true", "false"):
            nearest = "A switch takes no value: write --NAME or --no-NAME."
        elif arguments.command == "resume" and word in commands["train"]._option_string_actions:
            nearest = "A resumed run takes its settings from its settings.toml."
        raise InputError(f"{word} is not an argument of this command. {nearest}".strip())
    return vars(arguments)


def _add_settings(parser: Parser, argv: Sequence[str]) -> None:
    """Every recipe's flags are accepted, and the help shows those of the recipe that is named."""
    named = re.search(r"--recipe[ =](\S+)", " ".join(argv))
    recipe = named[1] if named and named[1] in RECIPES else "td3"
    shown = settings_of(RECIPES[recipe])
    parser.usage = "%(prog)s ENV [--recipe R] [--out DIR] [--config FILE] [--SETTING VALUE ...]"
    parser.epilog = (
        f"These are the settings of {recipe}, with its defaults in square brackets; a task's "
        "preset may change them. Add --recipe R to see another recipe's."
    )
    parser.add_argument("env", nargs="?", metavar="ENV", help=shown["env"].rule.help)
    parser.add_argument("--recipe", metavar="R", help=f"{', '.join(RECIPES)} [td3]")
    parser.add_argument("--out", metavar="DIR", help="the run's folder (a new one under runs/)")
    parser.add_argument("--config", metavar="FILE", help="settings in TOML, which flags override")

    everything = {name: s for kind in RECIPES.values() for name, s in settings_of(kind).items()}
    titles = dict.fromkeys(setting.section for setting in shown.values())
    sections = {title: parser.add_argument_group(title) for title in titles}
    for name, setting in (everything | shown).items():
        if name not in ("env", "recipe"):
            group = sections[setting.section] if name in shown else parser
            text = _help(setting) if name in shown else argparse.SUPPRESS
            group.add_argument(f"--{name.replace('_', '-')}", help=text, **_reading(setting))


def _help(setting: Setting) -> str:
    choices = f": {', '.join(setting.rule.choices)}" if setting.rule.choices else ""
    default = "" if setting.default is None else f" [{as_text(setting.default)}]"
    return setting.rule.help + choices + default


def _reading(setting: Setting) -> dict[str, Any]:
    if setting.kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if setting.kind == Sizes:
        return {"nargs": "+", "action": _ReadSizes, "metavar": "N"}
    if setting.kind in (int, float):
        return {"type": _number, "metavar": "N" if setting.kind is int else "X"}
    return {"metavar": "NAME"}


class _ReadSizes(argparse.Action):
    """Takes `64 64`, `64,64` and `[64,64]` alike."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        words = re.findall(r"[^\s,\[\]()]+", " ".join(values))
        if len(words) > 1 and re.search(r":|-v\d+$", words[-1]):
            parser.error(f"{option} takes every word after it, so put {words[-1]} first")
        setattr(namespace, self.dest, [_number(word) for word in words])


def _number(text: str) -> Any:
    """Anything else passes through, for the setting's own check to explain."""
    with suppress(ValueError):
        return int(text.replace(",", "") if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text) else text)
    with suppress(ValueError):
        return int(number) if (number := float(text)).is_integer() else number
    return text
