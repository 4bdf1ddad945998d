"""The one way in which a setting is found to have no effect, and is refused."""

from collections.abc import Mapping
from numbers import Real

from modularl_td3.errors import InputError
from modularl_td3.recipes.base import Recipe, Unused
from modularl_td3.settings.declaration import settings_of


def unused_settings(recipe: Recipe) -> dict[str, Unused]:
    """Return those that the recipe's `unused` names, and those whose `needs` are not met."""
    known, declared = settings_of(type(recipe)), recipe.unused()

    def why(name: str) -> Unused | None:
        if name in declared:
            return declared[name]
        sides = split_into(type(recipe), name)
        if sides and all(getattr(recipe, side) is not None for side in sides):
            return Unused(None, sides[0], "left out")
        if not (needs := known[name].rule.needs):
            return None
        switch, *values = needs
        if above := why(switch):
            return above._replace(value=None)
        value = getattr(recipe, switch)
        is_on = value if isinstance(value, Real) else value is not None  # it may be a DataFrame
        if value in values if values else is_on:
            return None
        on = " or ".join(values) or {bool: "true", str: "given"}.get(known[switch].kind, "above 0")
        return Unused(False if known[name].kind is bool else None, switch, on)

    return {name: reason for name in known if (reason := why(name))}


def split_into(kind: type[Recipe], name: str) -> list[str]:
    """Return the settings that each replace this one for one side, as `actor_lr` does `lr`."""
    return [other for other, known in settings_of(kind).items() if known.rule.splits == name]


def refuse_unused(
    recipe: Recipe, unused: Mapping[str, Unused], ranks: Mapping[str, int] | None = None
) -> None:
    """Refuse a setting that was given, unless a later layer of settings has switched it off.

    `ranks` has the layer that gave each, from 1 on. Without it, any but a default counts as given.
    """
    known = settings_of(type(recipe))
    for name, (value, switch, on) in unused.items():
        if ranks is None:
            is_given = getattr(recipe, name) != known[name].default
        else:
            is_given = ranks.get(name, 0) >= max(1, ranks.get(switch, 0))
        if is_given and (value is None or getattr(recipe, name) != value):
            raise InputError(
                f"{name} has no effect unless {switch} is {on}. "
                f"Change {switch}, or leave {name} out."
            )
