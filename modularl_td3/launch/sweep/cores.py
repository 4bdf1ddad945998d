"""How many runs fit this machine at once."""

import os
import warnings
from collections.abc import Sequence

import psutil

from modularl_td3.recipes.base import Recipe


def usable_cores() -> int:
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else physical
    return min(physical, allowed)


def cores_of(recipe: Recipe) -> int:
    """One thread a run finishes the most runs an hour. The learner waits for its workers."""
    return max(recipe.threads or 1, recipe.workers or 0)


def jobs_here(recipes: Sequence[Recipe], jobs: int | None) -> int:
    """By default, as many as have cores of their own, and one on a GPU."""
    cores, each = usable_cores(), max(map(cores_of, recipes))
    if jobs is None:
        return 1 if any(recipe.device != "cpu" for recipe in recipes) else max(1, cores // each)
    jobs = min(jobs, len(recipes))
    if min(jobs, each) > 1 and jobs * each > cores:
        warnings.warn(
            f"{jobs} runs of {each} threads or workers each will fight over {cores} cores. "
            "Lower jobs, or set threads to 1.",
            stacklevel=1,
        )
    return jobs
