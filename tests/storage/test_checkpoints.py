import os
import random
import shutil

import numpy as np
import pytest
import torch
from torchrl.checkpoint import Checkpoint, GlobalRNGState

from modularl_td3.errors import InputError, RunError
from modularl_td3.storage import checkpoints as module
from modularl_td3.storage.checkpoints import Checkpoints
from tests.storage.full_disk import full_disk


def state(tag):
    return {"tag": tag, "replay": torch.arange(1000.0)}


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path / "run" / "checkpoints")
    for step in (50, 100, 200):
        checkpoints.save(state(step), step)
    return Checkpoints(checkpoints.directory)


def latest_path(checkpoints):
    return max(checkpoints.directory.iterdir())


def test_the_last_two_are_kept_as_torchrl_checkpoints(checkpoints):
    assert checkpoints.steps() == [100, 200]
    assert [Checkpoint.is_checkpoint(path) for path in checkpoints.directory.iterdir()] == [1, 1]
    torch.testing.assert_close(checkpoints.load(), state(200), rtol=0, atol=0)
    assert checkpoints.load(100)["tag"] == 100


def test_a_moved_directory_loads(checkpoints, tmp_path):
    assert Checkpoints(checkpoints.directory.rename(tmp_path / "moved")).load()["tag"] == 200


def test_asking_for_what_is_not_there(checkpoints, tmp_path):
    with pytest.raises(InputError, match="Choose 100 or 200"):
        checkpoints.load(50)
    assert Checkpoints(tmp_path / "new").steps() == []
    with pytest.raises(InputError, match="holds no checkpoint"):
        Checkpoints(tmp_path / "new").load()


@pytest.mark.parametrize(("step", "kept"), [(200, [100, 200]), (150, [100, 150]), (0, [0])])
def test_a_step_that_is_no_higher_becomes_the_latest(checkpoints, step, kept):
    checkpoints.save(state(-1), step)
    assert checkpoints.steps() == kept
    assert checkpoints.load()["tag"] == -1
    assert len(list(checkpoints.directory.iterdir())) == len(kept)


def test_the_checkpoint_resumed_from_outlives_the_one_passed_over(checkpoints):
    checkpoints.load(100)
    checkpoints.save(state(300), 300)
    assert checkpoints.steps() == [100, 300]
    checkpoints.save(state(400), 400)
    assert checkpoints.steps() == [300, 400]


def test_global_random_state_round_trips(checkpoints):
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    checkpoints.save(GlobalRNGState().state_dict(), 300)
    expected = draw()
    GlobalRNGState().load_state_dict(checkpoints.load())
    assert draw() == expected


@pytest.mark.parametrize("name", ["manifest.json", "manifest.crc32", "state.td3"])
@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
def test_damage_is_named_and_the_one_before_is_offered(checkpoints, name, damage):
    (path,) = latest_path(checkpoints).rglob(name)
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle] ^= 1
    path.write_bytes(content[:middle] if damage == "cut" else content)
    if damage == "remove":
        path.unlink()
    offer = r"step 200 .* is damaged.*`modularl-td3 resume \S+/run --checkpoint 100`"
    with pytest.raises(InputError, match=offer):
        checkpoints.load()
    assert checkpoints.load(100)["tag"] == 100


def test_the_oldest_has_nothing_to_offer(checkpoints):
    (min(checkpoints.directory.iterdir()) / "manifest.json").unlink()
    with pytest.raises(InputError, match="no checkpoint before it"):
        checkpoints.load(100)


def test_a_newer_format_is_named(checkpoints, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(module._StateAdapter, "format_version", 99)
        checkpoints.save(state(300), 300)
    with pytest.raises(InputError, match=r"version 99, which is newer.*Upgrade.*--checkpoint 200"):
        checkpoints.load()


def test_a_full_disk_changes_nothing(checkpoints):
    before = sorted(checkpoints.directory.rglob("*"))
    with pytest.raises(RunError, match="free space"), full_disk(2000):
        checkpoints.save(state(300), 300)
    assert sorted(checkpoints.directory.rglob("*")) == before
    assert checkpoints.load()["tag"] == 200


@pytest.mark.parametrize("step", [150, 200, 300])
def test_a_kill_between_any_two_operations_is_survived(checkpoints, tmp_path, monkeypatch, step):
    """A copy taken before each file operation is what a kill at that moment would leave."""
    remains = []

    def after_a_copy(operation):
        def run(*args, **kwargs):
            remains.append(shutil.copytree(checkpoints.directory, tmp_path / str(len(remains))))
            return operation(*args, **kwargs)

        return run

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        checkpoints.save(state(-1), step)

    latest = []
    for survivor in map(Checkpoints, remains):
        latest.append([survivor.load(step)["tag"] for step in survivor.steps()][-1])
        survivor.save(state(400), 400)
        assert len(list(survivor.directory.iterdir())) == 2
    assert set(latest) == {200, -1}
    assert latest == sorted(latest, reverse=True)
