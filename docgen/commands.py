"""The tables of each command's arguments. Argparse's own layout differs between Pythons."""

from argparse import SUPPRESS, Action
from collections.abc import Iterator

from docgen.markdown import from_help, table
from modularl_td3.cli.parser import make_parser

TAKES_SETTINGS = "It also takes every [setting](settings.md) as a flag."


def tables() -> Iterator[str]:
    for parser in make_parser()[1].values():
        # The first two groups are argparse's own. Any others are sections of settings.
        positionals, options, *settings = parser._action_groups
        actions = [*positionals._group_actions, *options._group_actions]
        shown = [action for action in actions if action.help != SUPPRESS and action.dest != "help"]
        yield f"## {parser.prog.split()[-1]}"
        yield f"{parser.description} {TAKES_SETTINGS if settings else parser.epilog or ''}".strip()
        rows = [[f"`{_usage(action)}`", from_help(action.help or "")] for action in shown]
        yield table(["Argument", "Meaning"], rows)


def _usage(action: Action) -> str:
    words = list(action.option_strings[:1])
    if action.nargs != 0:
        words.append(str(action.metavar or "{" + ",".join(action.choices or ()) + "}"))
    return " ".join(words + ["..."] * (action.nargs == "+"))
