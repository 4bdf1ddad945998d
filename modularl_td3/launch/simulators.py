"""What a run on a simulator such as Isaac Lab, mjlab or ManiSkill settles before it starts."""

from dataclasses import replace
from typing import Any

from torchrl.envs import EnvBase

from modularl_td3.console import console
from modularl_td3.envs.make import EnvSource, make_evaluation_env
from modularl_td3.envs.simulators.adapter import SimulatorEnv
from modularl_td3.errors import InputError
from modularl_td3.recipes.base import Recipe


def simulator_options(recipe: Recipe) -> dict[str, Any]:
    """Return the arguments of `make_env`. Only a recipe with a replay buffer can drop rows."""
    drops = getattr(recipe, "drop_time_outs", False)
    if drops and recipe.workers:
        raise InputError("drop_time_outs is for a simulator in this process. Set workers to 0.")
    return {"drop_time_outs": drops, "action_limit": recipe.action_limit}


def fitted_to_simulator(recipe: Recipe, env: EnvBase, source: EnvSource) -> Recipe:
    """Return the recipe with a simulator's defaults spelt out, or as it is for any other env."""
    if not isinstance(env, SimulatorEnv):
        return recipe
    env.marks_time_outs = False  # replay leaves them out, and a NaN would stop the run
    require_bounded_actions(env)
    if recipe.actor_keys is None and env.actor_keys:
        recipe = replace(recipe, actor_keys=env.actor_keys)
        console.print(f"The actor observes only {', '.join(env.actor_keys)} (see --actor-keys).")
    if recipe.eval_every is None:
        console.print("Evaluation is off, as it takes a second simulator (see --eval-every).")
        return replace(recipe, eval_every=0)
    if recipe.eval_every:
        _require_second_instance(recipe, env, source)
    return recipe


def require_bounded_actions(env: SimulatorEnv) -> None:
    spec = env.full_action_spec["action"]
    if spec.dtype.is_floating_point and not (spec.high - spec.low).isfinite().all():
        raise InputError(
            "The simulator's actions have no bounds, but the actor needs them. Set action_limit "
            "(--action-limit) to the largest useful action, such as 1."
        )


def _require_second_instance(recipe: Recipe, env: SimulatorEnv, source: EnvSource) -> None:
    """Find out now, and not at the first evaluation."""
    fault = f"eval_every is {recipe.eval_every:,}, but evaluation takes a second simulator"
    fix = "Set eval_every to 0, and score the run with `modularl-td3 eval`."
    if env.contract.one_per_process:
        raise InputError(f"{fault}, and Isaac Lab allows one in a process. {fix}")
    try:
        make_evaluation_env(source, num_envs=1, device=env.device, seed=None).close()
    except RuntimeError as error:
        raise InputError(f"{fault}, which cannot be built ({error}). {fix}") from error
