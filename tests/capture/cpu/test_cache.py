import os
import shutil
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from modularl_td3.capture import Captured
from modularl_td3.capture.cpu import cache, compiler


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    return tmp_path / "modularl_td3"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        return run(), cache.cache_directory()


@pytest.fixture
def warm(built, folder):
    """A copy, since this process has the original's files mapped."""
    return shutil.copytree(built[1], folder)


def run(function=torch.tanh):
    x = torch.linspace(-1, 1, 400).reshape(20, 20)
    result = Captured(lambda x: function(x @ x), name="step")(x)
    torch.testing.assert_close(result, function(x @ x))
    return result


def notices(*functions):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for function in functions:
            run(function)
    return [str(warning.message) for warning in caught]


def refuse(*args, **kwargs):
    raise PermissionError(13, "Permission denied")


@pytest.mark.compiles
@pytest.mark.filterwarnings("error::UserWarning")
class TestCache:
    def test_a_warm_one_compiles_nothing_and_gives_the_same_bits(self, built, warm, capsys):
        assert torch.equal(run(), built[0])
        assert "Compiling" not in capsys.readouterr().err

    @pytest.mark.parametrize(
        "damage",
        [lambda data: data[: len(data) // 2], lambda data: data[:4096] + bytes(4096) + data[8192:]],
    )
    def test_a_damaged_file_is_built_again(self, damage, built, warm, capsys):
        whole = {file: file.read_bytes() for file in warm.iterdir()}
        for file, data in whole.items():
            file.write_bytes(damage(data))
        assert torch.equal(run(), built[0])
        assert "Compiling the step: done" in capsys.readouterr().err
        assert {file: file.read_bytes() for file in warm.iterdir()} == whole

    def test_a_read_only_one_is_used_and_named_once_if_it_lacks_a_step(self, warm, monkeypatch):
        make = tempfile.mkdtemp  # permissions would not bind a test that runs as root
        monkeypatch.setattr(tempfile, "mkdtemp", lambda s, p, d: refuse() if d else make(s, p, d))
        monkeypatch.setattr(os, "utime", refuse)
        files = set(warm.iterdir())
        assert notices(torch.tanh) == []
        (notice,) = notices(torch.sin, torch.cos)
        assert f"Cannot write to the cache {warm} (Permission denied)" in notice
        assert set(warm.iterdir()) == files

    def test_two_that_start_together_build_once(self, folder, tmp_path):
        script = tmp_path / "counting"
        real = compiler.find_compiler()
        script.write_text(f'#!/bin/sh\necho >> "{tmp_path}/builds"; exec "$@"\n')
        script.chmod(0o755)
        counting = replace(real, command=(str(script), *real.command))
        sources = [compiler.Source('extern "C" int seven() { return 7; }', ())]
        with ThreadPoolExecutor() as pool:
            loads = [pool.submit(cache.load_libraries, sources, counting, "Job") for _ in range(2)]
        assert [load.result()[0].seven() for load in loads] == [7, 7]
        assert (tmp_path / "builds").read_text() == "\n"
        assert [file.suffix for file in folder.iterdir()] == [".so"]

    def test_what_was_used_longest_ago_makes_room(self, warm, monkeypatch):
        in_use = set(warm.iterdir())
        old, recent, foreign = (
            warm / name for name in ("a" * 32 + ".pt2", "b" * 32 + ".so", "mine")
        )
        abandoned = warm / "building-1"
        abandoned.mkdir()
        for file in (old, recent, foreign):
            file.write_bytes(bytes(2**20))
        for age, file in enumerate([*in_use, foreign, abandoned, old, recent]):
            os.utime(file, (age, age))
        monkeypatch.setattr(cache, "MOST_BYTES", 3 * 2**19)
        run()
        run(torch.sin)
        assert in_use | {recent, foreign} < set(warm.iterdir())
        assert not old.exists() and not abandoned.exists()


def test_a_missing_compiler_is_named_once(no_compiler):
    (notice,) = notices(torch.sin) + notices(torch.cos)
    assert "Found no C++ compiler (no-such-compiler" in notice


def test_a_failing_compilers_first_error_is_shown_once(folder, tmp_path, monkeypatch):
    script = tmp_path / "broken compiler"
    script.write_text(
        "#!/bin/sh\necho 'In a file:'; echo 'error: one'; echo 'error: two'; exit 1\n"
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    (notice,) = notices(torch.sin, torch.cos)
    assert "broken compiler failed (error: one), so" in notice
    assert not list(folder.iterdir())


@pytest.mark.compiles
def test_the_compiler_may_be_a_command_with_arguments(folder, monkeypatch):
    monkeypatch.setenv("CXX", f"env {compiler.find_compiler().command[0]}")
    assert notices(torch.tanh) == []
    assert len(list(folder.glob("*.so"))) == 2
