"""From the words after a flag to a number, a list or a table."""

import argparse
import re
from contextlib import suppress
from typing import Any

from modularl_td3.settings.import_names import literal


def number(text: str) -> Any:
    """Anything else passes through, for the setting's own check to explain."""
    with suppress(ValueError):
        return int(text.replace(",", "") if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text) else text)
    with suppress(ValueError):
        return int(value) if (value := float(text)).is_integer() else value
    return text


class ReadNames(argparse.Action):
    """Takes `a b`, `a,b` and `[a,b]` alike."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        _refuse_swallowed_env(parser, option, values)
        _refuse_thousands(parser, option, values)
        words = re.findall(r"[^\s,\[\]()'\"]+", " ".join(values))
        setattr(namespace, self.dest, list(map(self.read, words)))

    def read(self, word: str) -> Any:
        return word


class ReadNumbers(ReadNames):
    def read(self, word: str) -> Any:
        return number(word)


class ReadTable(argparse.Action):
    """A value is a Python literal, true, false, inf or else text. The flag may be repeated."""

    example, names = "g=9.81", r"[^\W\d]\w*"

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        _refuse_thousands(parser, option, values)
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


class ReadGrid(ReadTable):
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


class ReadByEnv(argparse.Action):
    """Takes `Hopper-v5=3226` and `Pendulum-v1=-1200,-150`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        table = getattr(namespace, self.dest, {})
        for word in values:
            env, _, text = word.rpartition("=")
            if not env or env in table or re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", text):
                parser.error(
                    f"{option} takes each env once, as in Hopper-v5=3226 or Hopper-v5=20.0,3226, "
                    f"but got {word}"
                )
            table[env] = list(map(number, text.strip("()[]").split(",")))
        setattr(namespace, self.dest, table)


def _value(text: str) -> Any:
    words = {"true": True, "false": False, "inf": float("inf"), "-inf": float("-inf")}
    return words.get(text, literal(text))


def _refuse_thousands(parser: Any, option: str, words: list[str]) -> None:
    """Where commas separate values, 1,024 would be read as 1 and 24."""
    for word in words:
        if re.fullmatch(r"([\w.-]+=)?[-\d.,\[\]()]*\d,0\d\d[-\d.,\[\]()]*", word):
            parser.error(f"{option} splits {word} at each comma. Write a thousand as 1000")


def _refuse_swallowed_env(parser: Any, option: str, words: list[str]) -> None:
    if len(words) > 1 and re.fullmatch(r"[^=]*(:.*|-v\d+)", words[-1]):
        parser.error(f"{option} takes every word after it, so put {words[-1]} first")
