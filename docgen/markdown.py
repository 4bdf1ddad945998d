"""From the plain text of docstrings and help texts to Markdown."""

import re
import textwrap
from collections.abc import Iterable, Sequence

SECTIONS = {
    "Args": "Arguments",
    "Attributes": "Attributes",
    "Raises": "Raises",
    "Returns": "Returns",
}
CODE_WORD = re.compile(
    r"(?<![\w-])--[\w-]+"  # a flag
    r"|\b(?:module|HOST|cuda):\w+(?:\(\))?"
    r"|'[a-z_]+=\S+'|\b[\w.]+=[\w.,]*\w"  # an example of a table's entry
    r"|\b[a-z0-9]+_\w+|\blr\b"
)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in row)} |" for row in lines)


def from_help(text: str) -> str:
    """A help text is for a terminal, so it marks no code."""
    return escaped(CODE_WORD.sub(r"`\g<0>`", text))


def from_docstring(text: str) -> list[str]:
    """Return a block for each paragraph, Google-style section and doctest."""
    prose, prompt, example = text.partition("\n>>> ")
    blocks = []
    for paragraph in re.split(r"\n\n(?=\S)", prose.strip()):
        title, _, body = paragraph.partition(":\n")
        if title in SECTIONS:
            items = re.split(r"\n(?=\S)", textwrap.dedent(body))
            blocks += [f"**{SECTIONS[title]}**", "\n".join(map(_item, items))]
        else:
            blocks.append(escaped(paragraph))
    if prompt:
        blocks.append(f"```pycon\n>>> {re.sub(r' +# doctest:.*', '', example)}\n```")
    return blocks


def escaped(text: str) -> str:
    """Outside code, these characters would start a tag, emphasis or a link's target."""
    return re.sub(
        r"(`[^`]*`)|[<*]|(?<=\])\(",
        lambda found: found[1] or ("&lt;" if found[0] == "<" else f"\\{found[0]}"),
        text,
    )


def _item(text: str) -> str:
    text = " ".join(text.split())
    if not (named := re.fullmatch(r"(\w+(?:, \w+)*): (.)(.*)", text)):
        return escaped(text)
    names = ", ".join(f"`{name}`" for name in named[1].split(", "))
    first = named[2].upper() if named[2].isascii() else named[2]  # λ is not Λ
    return f"- {names}: {escaped(first + named[3])}"
