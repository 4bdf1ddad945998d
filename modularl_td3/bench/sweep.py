"""From the command's arguments to its report."""

from collections.abc import Sequence
from dataclasses import replace

from modularl_td3.bench import results as reporting
from modularl_td3.bench.cases import COLLECTION, CONTENDERS, STAGES, TRAINING, Results, Task
from modularl_td3.bench.harness import Report
from modularl_td3.bench.race import FULL, QUICK, Process, race
from modularl_td3.bench.survey import Survey, obstacle, plan, survey
from modularl_td3.console import console
from modularl_td3.devices import resolve_device
from modularl_td3.errors import InputError, RunError
from modularl_td3.paths import user_path

COUNTS = (1, 64, 1024)
LEGEND = (
    "Steps per second, as median (lowest–highest); then peak memory beyond the imports, or on a "
    "GPU as PyTorch reserved it. Stepping is uncompiled, with random actions. Collection runs a "
    "linear policy: TorchRL's Collector on this package's envs, on SerialEnv and on ParallelEnv, "
    "and for Gymnasium a loop that stores nothing. Training is fast-td3, which makes two updates "
    "for each step of all envs, so that more envs learn less from a step; or for discrete actions "
    "dqn."
)


def sweep(
    task: Task,
    *,
    num_envs: Sequence[int] = (),
    measure: Sequence[str] = STAGES,
    contenders: Sequence[str] = tuple(CONTENDERS),
    quick: bool = False,
    out: str = "bench",
) -> None:
    """Measure a task, or with an empty name this package's own, and print and write the report."""
    if not any(stage in CONTENDERS[name].stages for name in contenders for stage in measure):
        raise InputError(f"{', '.join(contenders)} has no {', '.join(measure)}. Choose another.")
    task = replace(task, device=str(resolve_device(task.device)))
    sizes = {task.env: ()} if task.env else _own_tasks(task.device, quick)
    surveys = {}
    for env in sizes:
        with Process((QUICK if quick else FULL).patience) as process:
            surveys[env] = process.call(survey, replace(task, env=env))
    try:
        report = Report("vector_envs", user_path(out), device=task.device)
    except OSError as error:
        raise InputError(f"out is {out}, which cannot be made ({error.strerror}).") from error

    report.text(LEGEND)
    by_env: dict[str, Results] = {}
    closing: list[str] = []
    for env, found in surveys.items():
        counts = num_envs or sizes[env] or (COUNTS if found.size == 1 else (found.size,))
        recipe = "dqn" if found.discrete else "fast-td3"
        results: Results = {}
        for count in sorted(set(counts)):
            for stage in (stage for stage in STAGES if stage in measure):
                console.print(f"Measuring {stage} of {count:,} × {env}")
                where = (replace(task, env=env), found, stage, count)
                results |= _measure(*where, contenders, recipe, quick, results)
        by_env[env] = results
        reporting.tabulate(report, env, results)
        reporting.explain_skips(report, results)
        reporting.compare(report, results)
        closing += filter(None, [reporting.advice(results, recipe)])
    _write(report, by_env, closing)


def _own_tasks(device: str, quick: bool) -> dict[str, tuple[int, ...]]:
    if quick:
        return {"Pendulum-v1": (4096,), "HalfCheetah-v5": (64,)}
    counts = (1, 64, 4096, 65536)
    cheetahs = counts[: 2 if device == "cpu" else 3]
    return {"Pendulum-v1": counts, "CartPole-v1": counts[2:], "HalfCheetah-v5": cheetahs}


def _measure(
    task: Task,
    found: Survey,
    stage: str,
    num_envs: int,
    contenders: Sequence[str],
    recipe: str,
    quick: bool,
    earlier: Results,
) -> Results:
    names = [name for name, one in CONTENDERS.items() if name in contenders and stage in one.stages]
    cases = [plan(task, found, stage, name, num_envs, quick) for name in names]
    skipped: Results = {case: why for case in cases if (why := obstacle(case, found, quick))}
    if quick and stage == TRAINING and (best := reporting.quickest(earlier, COLLECTION, num_envs)):
        slower = [case for case in cases if case.contender != best.contender]
        skipped = dict.fromkeys(slower, "--quick trains only what collected quickest") | skipped
    running = [case for case in cases if case not in skipped]
    return skipped | race(running, recipe, QUICK if quick else FULL)


def _write(report: Report, by_env: dict[str, Results], closing: list[str]) -> None:
    records = [
        vars(case.task)
        | {name: value for name, value in case._asdict().items() if name != "task"}
        | {"env_kwargs": repr(case.task.env_kwargs)}
        | ({"skipped": result} if isinstance(result, str) else result._asdict())
        for results in by_env.values()
        for case, result in results.items()
    ]
    report.finish(closing=closing, cases=records)
    if all("skipped" in record for record in records):
        raise RunError("Nothing could be measured. The reasons are listed above.")
    reporting.plot(by_env, report.path.with_suffix(".png"))
