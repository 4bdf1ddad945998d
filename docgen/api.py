"""Signatures and docstrings as Markdown. Griffe reads the source, so nothing is imported."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import griffe

import modularl_td3
from docgen.markdown import escaped, from_docstring, table
from docgen.public import RETURNED, TOPICS

ROOT = Path(__file__).parents[1]
LINE_LENGTH = 88
STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


def index() -> Iterator[str]:
    for page, names in TOPICS.items():
        yield f"## {page.capitalize()}"
        rows = []
        for path in names:
            name = _title(path)
            link = f"[`{name}`]({page}.md#{name.lower().replace('.', '')})"
            rows.append([link, escaped(_docstring(_find(path)).partition("\n")[0])])
        yield table(["Name", "Summary"], rows)


def topic(page: str) -> Iterator[str]:
    for path, members in TOPICS[page].items():
        found, name = _find(path), _title(path)
        source = found.filepath.relative_to(ROOT).as_posix()
        yield f"## {name}"
        yield _code(_class_head(found) if found.is_class else _function_head(found))
        yield from from_docstring(_docstring(found))
        yield f"Source: [`{source}`](../../{source})"
        yield from _members(name, [found.all_members[member] for member in members.split()])


def _members(owner: str, members: list[Any]) -> Iterator[str]:
    if bare := [member for member in members if not member.docstring]:
        names = (f"`{member.name}{'()' * member.is_function}`" for member in bare)
        yield f"It also has {', '.join(names)}."
    for member in members:
        if member.docstring:
            yield f"### `{owner}.{member.name}`"
            yield _code(_function_head(member) if member.is_function else _attribute_head(member))
            yield from from_docstring(member.docstring.value)


@cache
def _package() -> Any:
    return griffe.load("modularl_td3", search_paths=[ROOT], allow_inspection=False)


def _find(path: str) -> Any:
    if path in modularl_td3.__all__:  # not the stub's, which lists every setting
        path = f"{modularl_td3._HOMES[path].partition('.')[2]}.{path}"
    found = _package()[path]
    return found.final_target if found.is_alias else found


def _title(path: str) -> str:
    """A class that is only ever returned has no public path."""
    name = path.rpartition(".")[2]
    return name if name in RETURNED else path


def _docstring(found: Any) -> str:
    if not found.docstring:
        raise ValueError(f"{found.path} is public, but has no docstring.")
    return found.docstring.value


def _code(text: str) -> str:
    return f"```py\n{text}\n```"


def _class_head(found: Any) -> str:
    """The constructor's call, below the nearest base that a user can import."""
    public = [base.name for base in found.mro() if base.name in modularl_td3.__all__]
    oldest = [found, *found.mro()][-1]
    bases = public[:1] or [base.canonical_path for base in oldest.bases]
    head = f"class {found.name}({', '.join(bases)})" if bases else f"class {found.name}"
    if "__init__" not in found.all_members or found.name in RETURNED:
        return head
    call = _call(found.name, list(found.all_members["__init__"].parameters)[1:])
    return f"{head}\n\n{call}" if bases else f"class {call}"


def _function_head(function: Any) -> str:
    parameters = [p for p in function.parameters if p.name not in ("self", "cls")]
    decorator = "@classmethod\n" * ("classmethod" in function.labels)
    return decorator + _call(f"def {function.name}", parameters, f" -> {function.returns}")


def _attribute_head(attribute: Any) -> str:
    return f"{attribute.name}: {attribute.annotation}"


def _value(default: Any) -> Any:
    """Spell out a default that the source takes from a constant or from a setting."""
    wrappers = ("setting", "Usual")
    if isinstance(default, griffe.ExprCall) and default.canonical_name.startswith(wrappers):
        return _value(default.arguments[0])
    if isinstance(default, griffe.ExprName | griffe.ExprAttribute):
        with suppress(KeyError):  # it is another package's
            source = _find(default.canonical_path.removeprefix("modularl_td3."))
            if source.is_attribute:
                return _value(source.value)
    return default


def _call(start: str, parameters: list[Any], end: str = "") -> str:
    words: list[str] = []
    for parameter in parameters:
        is_keyword = parameter.kind is griffe.ParameterKind.keyword_only
        if is_keyword and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = STARS.get(parameter.kind, "")
        default = "" if stars or parameter.default is None else f" = {_value(parameter.default)}"
        words.append(f"{stars}{parameter.name}: {parameter.annotation}{default}")
    if len(line := f"{start}({', '.join(words)}){end}") <= LINE_LENGTH:
        return line
    return "\n".join([f"{start}(", *(f"    {word}," for word in words), f"){end}"])
