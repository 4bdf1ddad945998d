import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from modularl_td3 import InputError, make_env, requirements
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


def test_a_release_that_a_simulator_has_pinned_is_named(monkeypatch):
    pinned = {"torch": "2.7.0+cu128", "mujoco-warp": "3.11.0"}
    monkeypatch.setattr(requirements.metadata, "version", lambda name: pinned.get(name, "99.0"))
    with (
        pytest.raises(InputError, match=r"torch 2\.7\.0\+cu128 is installed, but this needs 2\.11"),
        requirements.blaming_old_releases(),
    ):
        raise ImportError("cannot import name")
    with pytest.raises(InputError, match=r"mujoco-warp 3\.11\.0 is installed"):
        make_env("Hopper-v5", backend="batched")
