"""The stub that gives editors and type checkers each built-in setting as a keyword."""

import ast
from pathlib import Path

from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.settings.declaration import settings_of
from modularl_td3.settings.values import Setting

LAUNCH = Path(__file__).parents[1] / "modularl_td3" / "launch"
STUB = LAUNCH / "keywords.pyi"
HEAD = """\
# `make reference` generates this file from the recipes' settings.
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from modularl_td3.envs.make import EnvSource
from modularl_td3.launch.runs import Part
from modularl_td3.recipes.base import Recipe
from modularl_td3.training.loop import Callback
from modularl_td3.training.run import Run
"""


def stub() -> str:
    train, sweep = _function("runs.py", "train"), _function("sweep/api.py", "sweep")
    settings = {name: one for kind in RECIPES.values() for name, one in settings_of(kind).items()}
    types = {name: _type(one) for name, one in settings.items()} | _keywords(train)
    for_sweeps = {name: kind for name, kind in types.items() if name != "seed"}
    return HEAD + _typed(train, types) + _typed(sweep, for_sweeps)


def _function(file: str, name: str) -> ast.FunctionDef:
    body = ast.parse((LAUNCH / file).read_text(encoding="utf-8")).body
    return next(one for one in body if isinstance(one, ast.FunctionDef) and one.name == name)


def _keywords(function: ast.FunctionDef) -> dict[str, str]:
    return {one.arg: ast.unparse(one.annotation) for one in function.args.kwonlyargs}


def _typed(function: ast.FunctionDef, types: dict[str, str]) -> str:
    own, (env,) = _keywords(function), function.args.args
    pairs = zip(own, function.args.kw_defaults, strict=True)
    required = [name for name, default in pairs if default is None]
    keywords = [
        f"{name}: {kind}{'' if name in required else ' = ...'}"
        for name, kind in (own | types | own).items()
        if name != env.arg
    ]
    lines = "".join(f"    {x},\n" for x in (ast.unparse(env), "*", *keywords, "**settings: Any"))
    returns, summary = ast.unparse(function.returns), ast.get_docstring(function).split("\n")[0]
    return f'\ndef {function.name}(\n{lines}) -> {returns}:\n    """{summary}"""\n'


def _type(setting: Setting) -> str:
    if setting.rule.takes_objects:
        return "Any"
    if setting.is_part:
        kind = "Part"
    elif setting.kind is dict:
        kind = "Mapping[str, Any]"
    elif setting.kind is tuple:
        kind = f"Sequence[{'Any' if setting.item is str else setting.item.__name__}]"
    elif choices := setting.rule.choices:
        kind = f"Literal[{', '.join(map(repr, choices))}]".replace("'", '"')
    else:
        kind = setting.kind.__name__
    return f"{kind} | None" if setting.optional else kind
