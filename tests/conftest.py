import importlib
import os
import secrets

import pytest
import torch
from hypothesis import settings

from modularl_td3 import console
from modularl_td3.capture import Captured

pytest_plugins = ["tests.manual.fixtures"]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

FALLBACKS = "error:.*(runs eagerly|uncompiled)"


def pytest_collection_modifyitems(items):
    """A `cuda` test that fell back to eager code would pass without having built a graph."""
    for item in items:
        if item.get_closest_marker("cuda"):
            item.add_marker(pytest.mark.filterwarnings(FALLBACKS))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_notice_given(monkeypatch):
    monkeypatch.setattr(console, "_notices", set())


@pytest.fixture(autouse=True, scope="session")
def ray_token():
    """Without one, Ray writes a token into the home folder. A process keeps its first for ever."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        yield


@pytest.fixture(autouse=True, scope="session")
def no_wait_for_the_disk():
    """Only a power cut would show the difference. A bad descriptor still fails."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture
def no_compiler(monkeypatch):
    """Captured steps are traced, and their graphs run uncompiled."""
    importlib.import_module("torch._inductor.config")  # it reads CXX once, for all later tests
    monkeypatch.setenv("CXX", "no-such-compiler")


@pytest.fixture
def traces(monkeypatch):
    """The names of the steps that were captured, once for each time. Audits do not count."""
    names, capture = [], Captured._capture
    monkeypatch.setattr(
        Captured, "_capture", lambda self, *rest: names.append(self.name) or capture(self, *rest)
    )
    return names


def pytest_ignore_collect(collection_path):
    """Only the package has doctests. A helper here may import what this machine lacks."""
    is_helper = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    return is_helper or None
