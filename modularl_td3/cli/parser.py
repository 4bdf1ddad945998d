"""The commands' arguments."""

import argparse
import re
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NoReturn

from modularl_td3.cli.flags import (
    add_bench_flags,
    add_env_flags,
    add_settings,
    add_sweep_flags,
    number,
)
from modularl_td3.console import PlainConsole
from modularl_td3.errors import InputError, suggest
from modularl_td3.internals.argparse import accept_negative_numbers, flags_of
from modularl_td3.recipes.base import Recipe
from modularl_td3.storage.settings_file import read_settings

POLICY = "a run's folder, a policy file, or Stable-Baselines3's model.zip"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)
        accept_negative_numbers(self)

    def print_help(self, file: Any = None) -> None:
        PlainConsole().print(self.format_help(), end="")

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

    recipe = _named_recipe(argv) if argv[:1] in (["train"], ["sweep"]) else Recipe.recipe
    train = command("train", "train", "Train a policy into a new run folder.")
    train.usage = "%(prog)s ENV [--recipe R] [--out DIR] [--config FILE] [--SETTING VALUE ...]"
    train.add_argument("--out", metavar="DIR", help="the run's folder (a new one under runs/)")
    add_settings(train, recipe, {})

    add_sweep_flags(
        command("sweep", "sweep", "Train many seeds and settings, or finish them."),
        recipe,
    )

    resume = command("resume", "resume", "Go on with a run as if it had never stopped.")
    resume.add_argument("path", metavar="DIR")
    resume.add_argument("--steps", type=number, metavar="N", help="a new total for the run")
    resume.add_argument("--checkpoint", type=number, metavar="STEP", help="instead of the latest")
    resume.add_argument("--device", help="instead of the run's: cpu, cuda or cuda:N")
    resume.add_argument("--quiet", action="store_true", help="print nothing but warnings")

    score = command("eval", "evaluate", "Score a run's policy, without exploration.")
    score.add_argument("path", metavar="DIR", help=POLICY)
    add_env_flags(score)
    score.add_argument("--episodes", type=number, metavar="N", help="[the run's eval_episodes]")
    score.add_argument("--num-envs", type=number, metavar="N", help="at once [as in training]")
    score.add_argument("--seed", type=number, metavar="N", help="fixes the episodes [0]")
    score.add_argument("--device", help="for an environment that is not Gymnasium's [cpu]")
    score.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    score.add_argument("--video", metavar="FILE", help="record the first episode: .mp4 or .gif")

    export = command("export", "export", "Write a run's policy as one self-contained file.")
    export.add_argument("path", metavar="DIR", help=POLICY)
    export.add_argument("file", metavar="FILE", help="ends in .pt2 or .onnx")
    for reader in score, export:
        reader.add_argument("--best", action="store_true", help="take the best-scoring policy")

    report = command("report", "report", "Tabulate and plot the runs in or below some folders.")
    report.add_argument("paths", nargs="+", metavar="DIR")
    report.add_argument("--out", metavar="FILE", help="the picture [report.png]")
    report.add_argument("--table", metavar="FILE", help="also write the table: .csv or .md")
    report.add_argument("--labels", nargs="+", metavar="NAME", help="one for each DIR")
    report.add_argument("--metric", metavar="COLUMN", help="any of metrics.csv [the return]")
    report.add_argument("--lowest", action="store_true", help="a lower value is the better one")
    report.add_argument(
        "--last", type=number, metavar="K", help="average a run's last K values [1]"
    )
    report.add_argument("--baseline", metavar="NAME", help="the group to beat [the first]")
    report.add_argument("--x", choices=("steps", "seconds"), help="the picture's x axis [steps]")

    add_bench_flags(command("bench", "bench", "Find the quickest way to run an environment."))

    arguments, unknown = parser.parse_known_args(argv or ["--help"])
    if unknown:
        word = next((word for word in unknown if word.startswith("--")), unknown[0])
        flags = flags_of(commands[arguments.command])
        nearest = suggest(word.partition("=")[0], flags) if word.startswith("-") else ""
        if word.lower() in ("true", "false"):
            nearest = "A switch takes no value: write --NAME or --no-NAME."
        elif arguments.command == "resume" and word in flags_of(commands["train"]):
            nearest = "A resumed run takes its settings from its settings.toml."
        raise InputError(f"{word} is not an argument of this command. {nearest}".strip())
    return vars(arguments)


def _named_recipe(argv: Sequence[str]) -> Any:
    """The recipe decides which flags there are, so it is looked for first."""
    parser = Parser(prog=f"modularl-td3 {argv[0]}", add_help=False)
    parser.add_argument("--recipe")
    parser.add_argument("--config")
    given = vars(parser.parse_known_args(argv)[0])
    from_file = read_settings(given["config"]) if "config" in given else {}
    return (from_file | given).get("recipe", Recipe.recipe)
