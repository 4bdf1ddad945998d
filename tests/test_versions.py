import re
import tomllib

from packaging.version import Version

from tests.recipes.runs import ROOT


def test_make_oldest_installs_every_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = repr([project["dependencies"], project["optional-dependencies"]])
    bounds = re.findall(r"([\w-]+)>=([\d.]+)", declared)
    pins = re.findall(r"([\w-]+)==([\d.]+)", (ROOT / "tests" / "oldest.txt").read_text())
    assert {(name, Version(v)) for name, v in pins} == {(name, Version(v)) for name, v in bounds}
