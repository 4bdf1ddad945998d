import runpy
from pathlib import Path


def test_the_example_task_is_solved_by_its_controller(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / "custom_task.py", run_name="__main__")
    assert capsys.readouterr().out == "100% of the pucks reached the goal\n"
