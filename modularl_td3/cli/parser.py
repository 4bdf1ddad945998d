"""Parses a command line, and explains what it cannot take."""

import argparse
import re
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NoReturn

from modularl_td3.cli import arguments
from modularl_td3.console import PlainConsole
from modularl_td3.errors import InputError
from modularl_td3.internals.argparse import accept_negative_numbers, flags_of
from modularl_td3.recipes.base import Recipe
from modularl_td3.storage.settings_file import read_settings
from modularl_td3.suggestions import suggest


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)
        accept_negative_numbers(self)

    def print_help(self, file: Any = None) -> None:
        PlainConsole().print(self.format_help(), end="")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def make_parser(recipe: Any = Recipe.recipe) -> tuple[Parser, dict[str, Parser]]:
    """Return the parser, and each command's own by the name of its function in `commands`."""
    parser = Parser(
        prog="modularl-td3",
        description="Train and use TD3 and its relatives.",
        epilog="Start with `%(prog)s train Pendulum-v1`. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=metadata.version("modularl-td3"))
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    commands: dict[str, Parser] = {}

    def command(name: str, summary: str, function: str = "") -> Parser:
        own = subparsers.add_parser(name, help=summary, description=summary)
        own.set_defaults(command=function or name)
        commands[function or name] = own
        return own

    arguments.train(command("train", "Train a policy into a new run folder."), recipe)
    arguments.sweep(command("sweep", "Train several seeds over a grid of settings."), recipe)
    arguments.resume(command("resume", "Continue a run from its checkpoint."))
    arguments.evaluate(command("eval", "Score a policy, without exploration.", "evaluate"))
    arguments.export(command("export", "Write a policy as one self-contained file."))
    arguments.report(command("report", "Compare runs in a table and a plot."))
    arguments.bench(command("bench", "Find the fastest way to run an environment."))
    return parser, commands


def parse(argv: Sequence[str]) -> dict[str, Any]:
    """Return the name of a function in `commands`, and the arguments that were given for it."""
    argv = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
    recipe = _named_recipe(argv) if argv[:1] in (["train"], ["sweep"]) else Recipe.recipe
    parser, commands = make_parser(recipe)
    given, unknown = parser.parse_known_args(argv or ["--help"])
    if unknown:
        word = next((word for word in unknown if word.startswith("--")), unknown[0])
        flags = flags_of(commands[given.command])
        nearest = suggest(word.partition("=")[0], flags) if word.startswith("-") else ""
        if word.lower() in ("true", "false"):
            nearest = "A switch takes no value: write --NAME or --no-NAME."
        elif given.command == "resume" and word in flags_of(commands["train"]):
            nearest = "A resumed run takes its settings from its settings.toml."
        raise InputError(f"{word} is not an argument of this command. {nearest}".strip())
    return vars(given)


def _named_recipe(argv: Sequence[str]) -> Any:
    """The recipe decides which flags there are, so it is looked for first."""
    parser = Parser(prog=f"modularl-td3 {argv[0]}", add_help=False)
    parser.add_argument("--recipe")
    parser.add_argument("--config")
    given = vars(parser.parse_known_args(argv)[0])
    from_file = read_settings(given["config"]) if "config" in given else {}
    return (from_file | given).get("recipe", Recipe.recipe)
