"""Follows a page from top to bottom in the current folder, as a reader would."""

import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

from modularl_td3.cli import main
from modularl_td3.cli.parser import parse
from modularl_td3.launch.resolve import resolve
from tests.manual.pages import blocks_of
from tests.recipes.runs import ROOT

NO_SETTINGS = ("command", "out", "seeds", "grid", "jobs")


def follow(page):
    """Return the names that the page's Python has defined."""
    names = {"__name__": "__main__"}
    for block in blocks_of(page):
        if block.language == "python":
            program = block.compiled()
            if not block.why_not_run and not block.file_name:
                exec(program, names)
        elif block.language == "bash":
            for words in block.commands():
                _command(words, should_run=not block.why_not_run)
        else:
            {"toml": tomllib.loads, "json": json.loads, "text": str, "c": str}[block.language](
                block.code
            )
        if block.file_name:
            Path(block.file_name).write_text(block.code, encoding="utf-8")
    return names


def _command(words, should_run):
    match words:
        case ["modularl-td3", *arguments] if should_run:
            assert main(arguments) == 0, shlex.join(words)
        case ["modularl-td3", "train" | "sweep" as command, *arguments]:
            given = parse([command, *arguments])
            settings = {name: value for name, value in given.items() if name not in NO_SETTINGS}
            for env in given["env"] if command == "sweep" else [given.get("env")]:
                resolve(settings | ({"env": env} if env else {}))
        case ["modularl-td3", *arguments]:
            parse(arguments)
        case ["cc", *_] if should_run:
            assert not subprocess.run(words, check=True, capture_output=True).stderr
        # Other programs are not run, but what they name in the repository must be there.
        case ["make", target, *_]:
            assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE), target
        case ["python", "-m", module, *_]:
            path = ROOT / module.replace(".", "/")
            assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module
        case ["pytest", *_, path]:
            assert (ROOT / path).exists(), path
        case ["pip", "install", *_, wanted]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            extras = re.findall(r"[\w-]+", wanted.partition("[")[2])
            assert set(extras) <= set(project["optional-dependencies"]), wanted
        case _:
            assert not should_run, f"Mark this block with <!-- not run: REASON -->: {words}"
