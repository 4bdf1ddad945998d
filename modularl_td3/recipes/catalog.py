"""The built-in recipes, and finding any recipe by its name."""

import pkgutil
from typing import Any

from modularl_td3.errors import InputError
from modularl_td3.recipes.base import Recipe
from modularl_td3.settings.import_names import import_named, short_name
from modularl_td3.suggestions import suggest

RECIPES: dict[str, type[Recipe]] = {
    name: pkgutil.resolve_name(f"{__package__}.{home}")
    for name, home in [
        ("td3", "td3:TD3Recipe"),
        ("td3-modern", "td3_modern:TD3ModernRecipe"),
        ("td3-cross", "td3_cross:TD3CrossRecipe"),
        ("td3-dense", "td3_dense:TD3DenseRecipe"),
        ("td3-memories", "td3_memories:TD3MemoriesRecipe"),
        ("td3-bc", "td3_bc:TD3BCRecipe"),
        ("rebrac", "rebrac:ReBRACRecipe"),
        ("fast-td3", "fast_td3:FastTD3Recipe"),
        ("td7", "td7:TD7Recipe"),
        ("ddpg", "ddpg:DDPGRecipe"),
        ("dqn", "dqn:DQNRecipe"),
        ("ppo-transformer", "ppo:PPORecipe"),
    ]
}


def find_recipe(given: Any) -> tuple[str, type[Recipe]]:
    """Take a built-in recipe's name, module:Name or a class. Return the name and the class."""
    kind = given
    if isinstance(given, str):
        kind = import_named("recipe", given) if ":" in given else RECIPES.get(given)
    if not (isinstance(kind, type) and issubclass(kind, Recipe)):
        shown = (
            f"an instance of {type(given).__name__}" if isinstance(given, Recipe) else repr(given)
        )
        raise InputError(
            f"recipe is {shown}, but must be one of {', '.join(RECIPES)}, or a subclass of Recipe: "
            f"the class or module:Name. {suggest(given, RECIPES) if kind is None and given else ''}"
        )
    built_in = (name for name, known in RECIPES.items() if known is kind)
    return next(built_in, short_name(given)), kind
