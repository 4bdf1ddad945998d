"""How a simulator ends its episodes, read from its public attributes. None is imported."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from gymnasium.vector import AutoresetMode
from torch import Tensor


@dataclass(frozen=True)
class Contract:
    """By default: it resets within the step, and its first episode shows what it reports."""

    resets_itself: bool = True
    reports_finals: bool | None = None  # in the step's info
    how_to_report: str = "Return it as info['final_obs'], laid out like the observation"
    # The arguments of a `reset` that takes only the rows of an [N] mask.
    choose_rows: Callable[[Tensor], dict[str, Any]] | None = None
    may_ignore_rows: bool = False
    finite_horizon: bool = False  # a time-out ends the task, so nothing is bootstrapped from it
    one_per_process: bool = False
    never_terminal: bool = False  # it flags a success or a failure, where rewards would go on


def read_contract(simulator: Any) -> Contract:
    cfg = attribute(simulator, "cfg")
    finite_horizon = bool(getattr(cfg, "is_finite_horizon", False))
    return replace(_resets_of(simulator, cfg), finite_horizon=finite_horizon)


def attribute(simulator: Any, name: str) -> Any:
    """Return the outermost wrapper's value or None, since Gymnasium's pass none on."""
    values = (getattr(layer, name, None) for layer in _layers(simulator))
    return next((value for value in values if value is not None), None)


def unwrapped(simulator: Any) -> Any:
    return getattr(simulator, "unwrapped", simulator)


def _resets_of(simulator: Any, cfg: Any) -> Contract:
    if hasattr(attribute(simulator, "sim"), "clear_instance"):  # Isaac Lab's SimulationContext
        return Contract(
            reports_finals=getattr(cfg, "compute_final_obs", False) or _wrapped(simulator),
            how_to_report="Set cfg.compute_final_obs = True, if your Isaac Lab has it",
            one_per_process=True,
        )
    if hasattr(cfg, "auto_reset"):  # mjlab
        return Contract(
            resets_itself=cfg.auto_reset,
            reports_finals=_wrapped(simulator),
            how_to_report="Set cfg.auto_reset = False",
            choose_rows=lambda mask: {"env_ids": mask.nonzero()[:, 0]},
        )
    if attribute(simulator, "reconfiguration_freq") is not None:  # ManiSkill
        return Contract(
            resets_itself=bool(attribute(simulator, "auto_reset")),  # of ManiSkillVectorEnv
            reports_finals=True,
            never_terminal=True,  # as its own SAC takes it
            choose_rows=lambda mask: {"options": {"env_idx": mask.nonzero()[:, 0]}},
        )
    mode = (attribute(simulator, "metadata") or {}).get("autoreset_mode")
    if mode is None or AutoresetMode(mode) == AutoresetMode.SAME_STEP:
        return Contract()
    return Contract(
        resets_itself=False,
        choose_rows=lambda mask: {"options": {"reset_mask": mask.clone()}},
        may_ignore_rows=True,
    )


def _wrapped(simulator: Any) -> bool | None:
    """Gymnasium's wrappers add no final observation. A user's may, which time will tell."""
    core = unwrapped(simulator)
    homes = [type(layer).__module__ for layer in _layers(simulator) if layer is not core]
    return False if all(home.startswith("gymnasium.") for home in homes) else None


def _layers(simulator: Any) -> Iterator[Any]:
    layer = simulator
    while layer is not None:
        yield layer
        layer = getattr(layer, "__dict__", {}).get("env")
    yield unwrapped(simulator)
