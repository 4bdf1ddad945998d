"""The tables of settings, from the built-in recipes' declarations."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from docgen.markdown import from_help, table
from modularl_td3.cli.flags import shown_value
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.settings.declaration import settings_of
from modularl_td3.settings.values import Setting

GUIDES = {
    "A real plant": "[the plant guide](../plant.md)",
    "Run": "[Runs](../runs.md), [Environments](../environments.md), "
    "[workers and Ray](../distributed.md) and [`init_from`](../warm-start.md)",
    "Networks": "[Networks](../networks.md) and [Cameras](../cameras.md)",
    "Logged data": "[Learning from logged data](../offline.md)",
    "Replay": "[Replay](../replay.md) and [Goals](../goals.md)",
    "Actor and critics": "[exploration](../networks.md#exploration) and "
    "[pruning](../networks.md#pruning)",
}


def tables() -> Iterator[str]:
    # By section, then by name, then by the recipe that has it.
    sections: dict[str, dict[str, dict[str, Setting]]] = defaultdict(lambda: defaultdict(dict))
    for recipe, kind in RECIPES.items():
        for name, setting in settings_of(kind).items():
            sections[setting.section][name][recipe] = setting
    for title, settings in sections.items():
        recipes = [name for name in RECIPES if any(name in uses for uses in settings.values())]
        yield f"## {title}"
        yield f"For {_recipes(recipes)}." + (f" See {GUIDES[title]}." if title in GUIDES else "")
        rows = [_row(uses, recipes) for uses in settings.values()]
        if any(row[-1] for row in rows):
            yield table(["Setting", "Default", "Meaning", "In other recipes"], rows)
        else:
            yield table(["Setting", "Default", "Meaning"], [row[:-1] for row in rows])


def _row(uses: dict[str, Setting], recipes: list[str]) -> list[str]:
    first = next(iter(uses.values()))
    others = defaultdict(list)
    for recipe in recipes:
        if difference := _difference(uses.get(recipe), first):
            others[difference].append(recipe)
    elsewhere = "<br>".join(f"{_listed(names)}: {text}" for text, names in others.items())
    return [f"`{first.name}`", _default(first), _meaning(first), elsewhere]


def _difference(setting: Setting | None, first: Setting) -> str:
    if setting is None:
        return "not a setting"
    if setting.default is None and setting.rule.help != first.rule.help:
        return from_help(setting.rule.help.rpartition("; ")[2])  # how it is derived there
    return "" if _default(setting) == _default(first) else _default(setting) or "unset"


def _default(setting: Setting) -> str:
    if setting.default is None:
        return ""
    text = shown_value(setting.default).removeprefix("modularl_td3:")
    return f"`{text}`" if isinstance(setting.default, str) else text


def _meaning(setting: Setting) -> str:
    rule, text = setting.rule, from_help(setting.rule.help)
    if rule.choices:
        text += f". One of {_listed(rule.choices)}"
    if rule.needs:
        switch, *values = rule.needs
        text += f". Needs `{switch}`"
        text += f" set to {' or '.join(f'`{value}`' for value in values)}" if values else ""
    return f"{text[0].upper()}{text[1:]}."


def _recipes(names: list[str]) -> str:
    others = [name for name in RECIPES if name not in names]
    if len(others) >= len(names):
        return _listed(names)
    return f"every recipe but {_listed(others)}" if others else "every recipe"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
