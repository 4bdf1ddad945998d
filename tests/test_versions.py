import re
import tomllib

from packaging.requirements import Requirement
from packaging.version import Version

from tests.recipes.runs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEWEST = PROJECT["optional-dependencies"].pop("newest")
ADMITTED = sum(PROJECT["optional-dependencies"].values(), PROJECT["dependencies"])


def bounds(requirements, operator):
    return {
        requirement.name: Version(bound.version)
        for requirement in map(Requirement, requirements)
        for bound in requirement.specifier
        if bound.operator == operator
    }


def test_make_oldest_installs_every_lower_bound():
    pins = re.findall(r"([\w-]+)==([\d.]+)", (ROOT / "tests" / "oldest.txt").read_text())
    assert {name: Version(version) for name, version in pins} == bounds(ADMITTED, ">=")


def test_libraries_with_private_names_end_at_the_release_that_ci_installs():
    internals = {file.stem for file in ROOT.glob("modularl_td3/internals/*.py")}
    libraries = {"torch", "tensordict"} | internals & {Requirement(one).name for one in ADMITTED}
    newest, limits = bounds(NEWEST, ">="), bounds(ADMITTED, "<")
    assert set(newest) == libraries
    for name, version in newest.items():
        assert limits[name] == Version(f"{version.major}.{version.minor + 1}")
