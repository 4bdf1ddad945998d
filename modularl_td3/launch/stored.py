"""A run's settings as its folder holds them, and what is rebuilt from them."""

import re
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

from modularl_td3.defaults import Usual
from modularl_td3.errors import InputError
from modularl_td3.launch.resolve import Values, applied, defaults_of, given_parts
from modularl_td3.paths import user_path
from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.catalog import RECIPES, find_recipe
from modularl_td3.settings.declaration import settings_of
from modularl_td3.settings.fingerprints import DIGEST, recorded, recorded_table
from modularl_td3.settings.import_names import import_named, is_literal, short_name
from modularl_td3.storage.folder import RunFolder

# What a run may change when it is resumed. All else is baked into its checkpoint.
ADJUSTABLE = {
    *("steps", "compile", "threads", "ray_address", "logger", "quiet", "stop_at_return"),
    *("device", "bf16", "tf32"),
    *("log_every", "eval_every", "eval_envs", "eval_episodes", "checkpoint_every"),
}
# These take other names too, so that parentheses mark a function.
NAMED_FUNCTIONS = ("env", "success_predicate", "controller")
PATHS = ("dataset", "init_from", "vec_normalize")  # unlike prefill, which is copied into the folder


def saved_settings(recipe: Recipe) -> Values:
    """Every value is spelt out, so that later changes of a preset cannot alter the run."""
    known = settings_of(type(recipe))
    is_users = recipe.recipe not in RECIPES or given_parts(recipe)
    saved: Values = {}
    for name, value in applied(recipe).items():
        if name == "quiet":  # it belongs to the call, not to the run
            continue
        if known[name].is_part:
            saved[name] = short_name(value if isinstance(value, str) else recorded(value))
        elif known[name].kind is dict:
            saved |= {name: _storable_table(value)} if value else {}
        elif name == "dataset" and not isinstance(value, str):
            saved[name] = f"<{type(value).__name__}>"  # inputs.toml has its checksum
        elif name in PATHS and (path := user_path(value)).exists():
            saved[name] = str(path.absolute())  # or else it is a Minari data set's id
        elif isinstance(value, Usual) and is_users:
            continue  # a loss may declare its own
        elif name != "logger" or isinstance(value, str):
            saved[name] = recorded(value) if callable(value) else value
    if recipe.recipe.startswith("<"):
        saved["recipe"] = recorded(type(recipe))
    return portable(saved) | {"preset": False}


def portable(saved: Values) -> Values:
    """The folder has its own copy of the transitions, and may move."""
    return saved | ({"prefill": RunFolder("").prefill.name} if "prefill" in saved else {})


def require_same(then: Values, now: Values, recipe: Recipe, folder: RunFolder) -> None:
    """Refuse an edited settings file. A setting that is younger than the run has its default."""
    defaults = defaults_of(type(recipe))
    for name in sorted((then.keys() | now.keys()) - ADJUSTABLE - {"prefill", *PATHS}):
        value, current = (_comparable(v.get(name, defaults.get(name))) for v in (then, now))
        if repr(current) != repr(value) and current != value:  # NaN is not itself
            raise InputError(
                f"{name} is now {current!r}, but the run was trained with {value!r}. Put that "
                f"back, or start a new run with --config {folder.settings}, and with "
                f"--init-from {folder.path} to keep its networks."
            )


def require_standing_in(objects: Values, saved: Values, recipe: Recipe) -> None:
    """An object that is passed to `resume` takes the place of a name that cannot be imported."""
    known, now = settings_of(type(recipe)), saved_settings(recipe)
    for name in objects:
        is_function = name in NAMED_FUNCTIONS
        if known[name].rule.takes_objects and not is_function:
            continue
        if not (name == "recipe" or is_function or known[name].is_part or known[name].kind is dict):
            raise InputError(
                f"{name} is not an argument of resume. A resumed run takes its settings from its "
                "settings.toml."
            )
        then, given = saved.get(name), now.get(name)
        if not _may_replace(name, then, given):
            raise InputError(
                f"{name} is {given or 'the default'}, but the run was trained with "
                f"{then or 'the default'}. Leave {name} out, or start a new run from this one's "
                "networks with init_from."
            )


def saved_actor(saved: Values, policy: Path) -> Any:
    """Import the function that a policy file needs, if it needs one, and nothing else."""
    from modularl_td3.policies.policy_file import read_policy

    if read_policy(policy)[0]["kind"] != "custom":
        return None
    actor = saved.get("actor") or find_recipe(saved.get("recipe", Recipe.recipe))[1].actor
    return import_named("actor", actor) if isinstance(actor, str) else actor


def _may_replace(name: str, stored: Any, given: Any) -> bool:
    if name == "env_kwargs" and re.search(DIGEST, str(stored)):  # its plain entries must agree
        return re.sub(DIGEST, "", stored) == re.sub(DIGEST, "", str(given))
    if stored == given or str(stored).startswith("<"):
        return True
    if not re.match(r"[\w.]+:", str(stored)):  # a table, a built-in recipe or the recipe's own part
        return False
    if name in NAMED_FUNCTIONS and not stored.endswith(")"):  # module:Id
        return False
    try:  # it may have several names
        return short_name(import_named(name, stored)) == short_name(str(given))
    except InputError:  # as in a script's __main__
        return True


def _storable_table(table: Values) -> Values | str:
    """TOML has no None and no tuples, so a table with them is stored as a Python literal."""
    if _is_toml(table):
        return table
    return repr(table) if is_literal(table) else recorded_table(table)


def _is_toml(value: Any) -> bool:
    if type(value) is dict:
        return all(type(name) is str and _is_toml(item) for name, item in value.items())
    if type(value) is list:
        return all(map(_is_toml, value))
    return type(value) in (bool, int, float, str, date, datetime, time)


def _comparable(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
