"""The private names of Python's `argparse` that we rely on."""

import re
from argparse import ArgumentParser


def accept_negative_numbers(parser: ArgumentParser) -> None:
    """Take -1e3 for a value, where argparse takes it for a flag."""
    parser._negative_number_matcher = re.compile(r"-\.?\d")


def flags_of(parser: ArgumentParser) -> list[str]:
    return list(parser._option_string_actions)
