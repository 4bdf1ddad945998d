"""The manual's pages, and the blocks of code in them."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.recipes.runs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOT_RUN = re.compile(r"<!-- not run: (\S.*) -->\s*")
FILE_NAME = re.compile(r"(?:#|//) (\w+\.(?:py|toml|c))\n")


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    code: str
    why_not_run: str | None

    @property
    def file_name(self):
        """A first line such as `# crane.py` makes the block a file for the reader to save."""
        named = FILE_NAME.match(self.code)
        return named and named[1]

    def compiled(self):
        """Padded, so that a traceback shows the page's own line."""
        return compile("\n" * self.line + self.code, str(self.page), "exec")

    def commands(self):
        lines = self.code.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def blocks_of(page):
    return blocks_in(page.read_text(encoding="utf-8"), page)


def blocks_in(text, page):
    tokens = MarkdownIt().parse(text)
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "fence":
            mark = before and before.type == "html_block" and NOT_RUN.fullmatch(before.content)
            language = {"sh": "bash"}.get(token.info, token.info)
            yield Block(page, token.map[0] + 1, language, token.content, mark[1] if mark else None)


def inline_code_of(page):
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        yield from (child.content for child in token.children or () if child.type == "code_inline")
