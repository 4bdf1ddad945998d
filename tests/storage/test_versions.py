"""Each stored format goes through its migrations, and refuses a later release's files."""

import pytest

from modularl_td3.agents import saving
from modularl_td3.errors import InputError
from modularl_td3.policies.policy_file import read_policy, write_policy
from modularl_td3.storage import versions
from modularl_td3.storage.checkpoints import Checkpoints
from modularl_td3.storage.settings_file import read_settings, write_settings
from tests.recipes.runs import ROOT

# How to write some contents and read them back, and where a migration finds them.
FORMATS = {
    "settings": (write_settings, read_settings, lambda stored: stored),
    "agent": (saving.write, saving.read, lambda stored: stored),
    "policy": (
        lambda path, contents: write_policy(path, contents, {}),
        lambda path: read_policy(path)[0],
        lambda stored: stored["description"],
    ),
    "checkpoint": (
        lambda path, contents: Checkpoints(path).save(contents, 0),
        lambda path: Checkpoints(path).load(),
        lambda stored: stored,
    ),
}


def release(patch, kind, mark):
    """Act as a later release, whose migration leaves a mark."""

    def migrate(stored):
        FORMATS[kind][2](stored)["marks"] += mark
        return stored

    patch.setitem(versions.MIGRATIONS, kind, [*versions.MIGRATIONS[kind], migrate])


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_gets_the_migrations_since_its_version_in_order(kind, tmp_path, monkeypatch):
    write, read, _ = FORMATS[kind]
    for name in "ab":
        write(tmp_path / name, {"marks": ""})
        release(monkeypatch, kind, name)
    write(tmp_path / "c", {"marks": ""})
    assert [read(tmp_path / name)["marks"] for name in "abc"] == ["ab", "b", ""]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_newer_file_is_named(kind, tmp_path, monkeypatch):
    (write, read, _), now = FORMATS[kind], versions.current(kind)
    with monkeypatch.context() as future:
        release(future, kind, "")
        write(tmp_path / "later", {"marks": ""})
    with pytest.raises(InputError, match=f"later.* version {now + 1}, .* than the {now} .*Upgrade"):
        read(tmp_path / "later")


def test_a_first_version_policy_does_not_rest_on_todays_defaults():
    description, _ = read_policy(ROOT / "tests/stored_runs/v1/td3/policy.td3")
    assert description["architecture"]["activation"] == "relu"
