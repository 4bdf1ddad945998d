"""The settings for learning from logged transitions, alone or beside collected ones."""

from typing import Any

from modularl_td3.recipes.base import Recipe, Unused
from modularl_td3.settings.declaration import setting

HELD_OUT = 0.05

# What each setting of a run or its replay amounts to then. None: it does not matter.
WITHOUT_COLLECTING = {
    "num_envs": 1,
    "workers": 0,
    "ray_address": None,
    "backend": None,
    "buffer_size": None,
    "prefill": None,
    "warmup_steps": 0,
    "updates_per_step": 1,
    "update_every": 1,
    "recent_updates_per_step": 0,
    "success_updates_per_step": 0,
}
WITHOUT_AN_ENV = {
    "eval_every": 0,
    "eval_episodes": None,
    "stop_at_return": None,
    "env_kwargs": None,
    "action_limit": None,
}


class LoggedDataRecipe(Recipe, section="Logged data"):
    dataset: str | None = setting(
        None,
        "logged transitions to learn from: a .npz, HDF5, CSV or Parquet file, or a Minari data set",
    )
    dataset_columns: dict[str, Any] | None = setting(
        None,
        "the data set's columns for the observation, action, reward and so on; if unset, found by "
        "their usual names",
        needs=("dataset",),
    )
    dataset_options: dict[str, Any] | None = setting(
        None, "further arguments of load_transitions, such as clip_actions", needs=("dataset",)
    )
    offline: bool = setting(
        False,
        "learn from the data set alone and collect nothing, so that steps counts updates; always "
        "on without an env",
    )
    held_out: float | None = setting(
        None,
        "fraction of the episodes kept out of offline training, to measure errors on; if unset, "
        "0.05 without an env and 0 with one",
        most=0.5,
        needs=("offline",),
    )

    def derived(self, num_envs: int) -> dict[str, Any]:
        return super().derived(num_envs) | {"held_out": HELD_OUT if self.env is None else 0.0}

    def unused(self) -> dict[str, Unused]:
        if not self.offline:
            return super().unused()
        unused = {name: Unused(to, "offline", "false") for name, to in WITHOUT_COLLECTING.items()}
        if self.eval_every == 0:
            unused["stop_at_return"] = Unused(None, "eval_every", "above 0")
        if self.env is None:
            unused |= {name: Unused(to, "env", "given") for name, to in WITHOUT_AN_ENV.items()}
        return super().unused() | {name: why for name, why in unused.items() if name in vars(self)}


def is_offline(recipe: Recipe) -> bool:
    return isinstance(recipe, LoggedDataRecipe) and recipe.offline
