"""The arguments of each command, and what `--help` says of them."""

from argparse import SUPPRESS, ArgumentParser
from typing import Any

from modularl_td3.bench.cases import CONTENDERS, STAGES
from modularl_td3.cli.flags import add_flag, add_settings
from modularl_td3.cli.readers import ReadByEnv, ReadGrid, ReadNumbers, number
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from modularl_td3.settings.declaration import settings_of

SETTINGS = settings_of(OffPolicyRecipe)
COUNT: dict[str, Any] = {"type": number, "metavar": "N"}
COUNTS: dict[str, Any] = {"nargs": "+", "action": ReadNumbers, "metavar": "N"}


def train(parser: ArgumentParser, recipe: Any) -> None:
    parser.usage = "%(prog)s ENV [--recipe R] [--out DIR] [--config FILE] [--SETTING VALUE ...]"
    parser.add_argument("--out", metavar="DIR", help="the run's folder [a new one under runs/]")
    add_settings(parser, recipe, {})


def sweep(parser: ArgumentParser, recipe: Any) -> None:
    parser.usage = "%(prog)s ENV ... --seeds N ... [--grid NAME=A,B ...] [--SETTING VALUE ...]"
    add = parser.add_argument
    add("--seeds", required=True, help="the seeds to train each combination with", **COUNTS)
    add(
        "--grid",
        nargs="+",
        action=ReadGrid,
        metavar="NAME=A,B",
        help="settings and the values to try, in every combination, such as tau=0.005,0.02 "
        "env_kwargs.g=8,12 'hidden_sizes=[64,64],[256,256]'",
    )
    add("--jobs", help="runs to train at once [as many as there are cores for]", **COUNT)
    add(
        "--out",
        metavar="DIR",
        help="the sweep's folder; the same command again finishes the runs that it lacks "
        "[one under runs/]",
    )
    on_ray = "train each run as a Ray task: a cluster's HOST:PORT, or local to start one"
    add_settings(parser, recipe, {"seed": SUPPRESS, "ray_address": on_ray}, envs="*")


def resume(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="DIR", help="the run's folder")
    add("--steps", help="a new total of steps, those so far included [the run's]", **COUNT)
    add(
        "--checkpoint",
        type=number,
        metavar="STEP",
        help="the step of the checkpoint to continue from [the latest]",
    )
    add("--device", metavar="NAME", help="where to continue: cpu, cuda or cuda:N [the run's]")
    add("--callback", metavar="MODULE:NAME", help="the callback to go on with, if the run had one")
    add("--no-callback", dest="callback", action="store_const", const=None, help="go on without it")
    add("--quiet", action="store_true", help=SETTINGS["quiet"].rule.help)


def evaluate(parser: ArgumentParser) -> None:
    _policy(parser)
    add = parser.add_argument
    add(
        "--env",
        metavar="ENV",
        help="the environment to evaluate on [the run's, with its env_kwargs]",
    )
    add_flag(
        parser,
        SETTINGS["env_kwargs"],
        "arguments for the environment, such as g=12; without --env, added to the run's",
    )
    add("--episodes", help="episodes to play [the run's eval_episodes]", **COUNT)
    add("--num-envs", help="most envs to step at once [as in training]", **COUNT)
    add("--seed", help="seed of the episodes [0]", **COUNT)
    add(
        "--device",
        metavar="NAME",
        help="where a simulator or tensor env runs; Gymnasium's stay on the CPU [cpu]",
    )
    add("--json", dest="as_json", action="store_true", help="print the returns as JSON")
    add("--video", metavar="FILE", help="record the first episode to a .mp4 or .gif file")
    add("--dataset", metavar="LOG", help="estimate the return from this log, with no environment")
    add_flag(parser, SETTINGS["dataset_columns"], "the log's columns, as for train [the run's]")
    add_flag(parser, SETTINGS["dataset_options"], "further arguments for reading it [the run's]")
    add("--gamma", type=number, metavar="X", help="the discount of that estimate [the run's]")


def export(parser: ArgumentParser) -> None:
    _policy(parser)
    parser.add_argument(
        "file", metavar="FILE", help="the file to write: .pt2 for torch.export, .onnx, or .h for C"
    )


def report(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="DIR", help="a run's folder, or one with runs below it")
    add("--out", metavar="FILE", help="the plot to write: .png, .svg, .pdf or .jpg [report.png]")
    add("--table", metavar="FILE", help="also write the table to a .csv or .md file")
    add("--labels", nargs="+", metavar="NAME", help="a name for each DIR, in the table and plot")
    add("--metric", metavar="COLUMN", help="the column of metrics.csv to compare [the return]")
    add("--lowest", action="store_true", help="count a lower value of the metric as better")
    add("--last", help="score a run by the mean of its last N values [1]", **COUNT)
    add("--baseline", metavar="NAME", help="the table's row to compare the others with [the first]")
    add("--ignore", nargs="+", metavar="NAME", help="pool runs that differ in these settings")
    add(
        "--reference",
        nargs="+",
        action=ReadByEnv,
        metavar="ENV=SCORE",
        help="for each task, the score that is normalised to 1, or ENV=POOR,GOOD for 0 and 1 "
        "[its worst and its best seed]",
    )
    add("--x", choices=("steps", "seconds"), help="the plot's x axis [steps]")


def bench(parser: ArgumentParser) -> None:
    parser.epilog = "Without an ENV it measures Pendulum-v1, CartPole-v1 and HalfCheetah-v5."
    add = parser.add_argument
    add("named", nargs="?", metavar="ENV", help="the environment, named as for train")
    add("--env", metavar="ENV", help="another way to give ENV")
    add("--num-envs", help="the numbers of parallel envs to measure [1 64 1024]", **COUNTS)
    for name in ("env_kwargs", "device", "action_limit", "drop_time_outs"):
        add_flag(parser, SETTINGS[name])
    some: dict[str, Any] = {"nargs": "+", "metavar": "NAME"}
    add("--measure", choices=STAGES, help=f"what to time: {', '.join(STAGES)} [all]", **some)
    ways = ", ".join(f"{name} ({contender.title})" for name, contender in CONTENDERS.items())
    add("--contenders", choices=tuple(CONTENDERS), help=f"what to compare: {ways} [all]", **some)
    add("--quick", action="store_true", help="time short rounds, and skip the slow cases")
    add("--out", metavar="DIR", help="the folder for the report, its JSON and its plot [bench]")


def _policy(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a run's folder, a policy file, or Stable-Baselines3's .zip")
    add_flag(parser, SETTINGS["vec_normalize"], SETTINGS["vec_normalize"].rule.help)
    add("--best", action="store_true", help="take the run's best-scoring policy, not its latest")
