"""From a Gymnasium id to an environment, with errors that say what to do."""

import importlib
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from modularl_td3 import local_modules
from modularl_td3.envs.arguments import naming_unknown, own_copy
from modularl_td3.errors import InputError, import_extra
from modularl_td3.suggestions import suggest


def find(env_id: str) -> EnvSpec:
    """Look up "Id", or "module:Id" after importing the module that registers it."""
    module, _, name = env_id.rpartition(":")
    imported = _import(module, env_id) if module else None
    if name not in gym.registry and hasattr(imported, function := name.partition("(")[0]):
        raise InputError(f"{env_id!r} is not an id. Write '{module}:{function}()' for a function.")
    if name not in gym.registry:
        # Suggest the newest version only: older ones are often close by, and no longer run.
        by_version = sorted(gym.registry.values(), key=lambda spec: spec.version or 0)
        newest = {(spec.namespace, spec.name): spec.id for spec in by_version}
        raise InputError(
            f"there is no environment {name!r}. {suggest(name, newest.values())} "
            "For one of your own, write 'module:Id' with the module that registers it."
        )
    return gym.registry[name]


def build(spec: EnvSpec, arguments: Mapping[str, Any]) -> gym.Env:
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        return _make_mujoco(spec, arguments)
    return _make(spec, arguments)


def _make_mujoco(spec: EnvSpec, arguments: Mapping[str, Any]) -> gym.Env:
    """MuJoCo would print a notice about half_cheetah.xml, and write it to ./MUJOCO_LOG.TXT."""
    mujoco = import_extra("mujoco", extra="mujoco", purpose=spec.id)
    handler = mujoco.get_mju_user_warning()
    notices: list[str] = []
    mujoco.set_mju_user_warning(notices.append)
    try:
        return _make(spec, arguments)
    finally:
        mujoco.set_mju_user_warning(handler)
        for notice in notices:
            if "settotalmass" not in notice:
                warnings.warn(f"MuJoCo: {notice}", stacklevel=1)


def _make(spec: EnvSpec, arguments: Mapping[str, Any]) -> gym.Env:
    entry = spec.entry_point
    source = getattr(entry, "__module__", None) or str(entry)
    if isinstance(entry, str):  # what a named module registers is named too
        local_modules.allow(entry)
    try:
        creator = load_env_creator(entry) if isinstance(entry, str) else entry
        with naming_unknown(arguments, creator, spec.id):
            return gym.make(spec, **{"disable_env_checker": True, **own_copy(dict(arguments))})
    except InputError:
        raise
    except Exception as error:
        # A fault of the user's own code deserves its traceback.
        is_missing = isinstance(error, ImportError | gym.error.DependencyNotInstalled)
        if not (source.startswith("gymnasium.") and (is_missing or arguments)):
            raise
        given = f" with env_kwargs {dict(arguments)}" if arguments else ""
        raise InputError(f"Gymnasium cannot build {spec.id}{given}: {error}") from error


def _import(module: str, env_id: str) -> ModuleType:
    if not all(part.isidentifier() for part in module.split(".")):
        raise InputError(f"{env_id!r} is not an environment id. Write 'Id' or 'package.module:Id'.")
    local_modules.allow(module)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise InputError(
            f"{env_id!r} names the module {module!r}, which cannot be found. "
            "Install it, or add its folder to PYTHONPATH, and leave out any .py."
        ) from error
