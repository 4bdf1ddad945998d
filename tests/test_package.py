"""The public names and the examples."""

import re
import runpy

import pytest

import modularl_td3
from tests.recipes.runs import ROOT, python


def test_every_public_name_resolves_and_is_in_the_manual():
    manual = (ROOT / "docs" / "reference" / "names.md").read_text()
    for name in modularl_td3.__all__:
        assert getattr(modularl_td3, name).__name__ == name
        assert f"`{name}" in manual


def test_importing_the_loss_brings_no_tools_along():
    """TorchRL itself imports Ray and MuJoCo if they are installed."""
    done = python(
        "-c",
        "import sys, torchrl.objectives; before = set(sys.modules);"
        "from modularl_td3 import TD3Loss; print(*set(sys.modules) - before)",
    )
    added = {name.removeprefix("modularl_td3.").split(".")[0] for name in done.stdout.split()}
    assert added <= {
        "modularl_td3",
        "objectives",
        "modules",
        "checks",
        "columns",
        "defaults",
        "devices",
        "errors",
        "importing",
        "requirements",
        "suggestions",
        "internals",
    }
    assert "objectives" in added


def test_the_example_task_is_solved_by_its_controller(capsys):
    runpy.run_path(ROOT / "examples" / "custom_task.py", run_name="__main__")
    assert capsys.readouterr().out == "100% of the pucks reached the goal\n"


def example(name):
    return runpy.run_path(ROOT / "examples" / f"{name}.py")["main"]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")
@pytest.mark.parametrize("name", ["custom_trainer", "collector_pipeline", "torchrl_trainer"])
def test_an_example_trainer_learns_pendulum(name):
    assert example(name)() > -250


PROGRAM = """
import modularl_td3 as td3
td3.train("Pendulum-v1", gamma=0.9, hidden_sizes=[64], recurrent="gru", my_own=1).evaluate(1)
td3.train("Pendulum-v1", gamma="high")
td3.resume("run", steps="many")
td3.TD3Los
td3.sweep("Pendulum-v1", seeds=[0], replay="prioritised")
"""


@pytest.mark.slow  # mypy reads all of PyTorch
def test_a_type_checker_flags_wrong_names_and_values(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    said = python("-m", "mypy", tmp_path / "program.py").stdout
    assert re.findall(r"program.py:(\d): error", said) == ["4", "5", "6", "7"]
