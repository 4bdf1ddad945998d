"""The private names of Gymnasium that we rely on."""

from gymnasium.wrappers import TimeLimit


def elapsed_steps(limit: TimeLimit) -> int | None:
    return limit._elapsed_steps


def set_elapsed_steps(limit: TimeLimit, steps: int | None) -> None:
    limit._elapsed_steps = steps  # type: ignore[assignment]
