import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from modularl_td3.errors import InputError, RunError
from modularl_td3.storage.atomic import atomic_write
from modularl_td3.storage.folder import RunFolder, default_path
from tests.storage.full_disk import full_disk

HOLD_THE_LOCK = """
import sys
from modularl_td3.storage.folder import RunFolder
with RunFolder.open(sys.argv[1]):
    print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def run(tmp_path):
    with RunFolder.create(tmp_path / "my run") as folder:
        folder.settings.write_text("seed = 0")
    return folder


def test_a_run_is_never_overwritten(run):
    with pytest.raises(InputError, match=r"modularl-td3 resume '.*my run'.*another --out"):
        RunFolder.create(run.path)


def test_other_files_are_refused_and_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(InputError, match="not empty"):
        RunFolder.create(tmp_path)
    with pytest.raises(InputError, match="cannot be created"):
        RunFolder.create(tmp_path / "thesis.tex")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_one_of_many_simultaneous_claims_wins(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        claims = [pool.submit(RunFolder.create, tmp_path / "run") for _ in range(8)]
    errors = [claim.exception() for claim in claims if claim.exception()]
    assert [type(error) for error in errors] == [InputError] * 7


def test_what_a_kill_at_the_start_leaves_is_cleared(tmp_path):
    with RunFolder.create(tmp_path):
        leftover = tmp_path / ".0123.td3-partial"
        leftover.touch()
    with RunFolder.create(tmp_path):
        assert not leftover.exists()


@pytest.mark.parametrize(("name", "reason"), [(".", "no settings.toml"), ("no", "not a folder")])
def test_open_needs_a_run(tmp_path, name, reason):
    with pytest.raises(InputError, match=reason):
        RunFolder.open(tmp_path / name)


def test_the_lock_excludes_a_second_process_and_dies_with_the_first(run):
    command = [sys.executable, "-c", HOLD_THE_LOCK, run.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"locked\n"
        folder = RunFolder.open(run.path)  # reading needs no lock
        with pytest.raises(InputError, match="Another process"), folder:
            pass
        holder.kill()
    with folder:
        pass


def test_a_moved_run_opens(run, tmp_path):
    with RunFolder.open(run.path.rename(tmp_path / "moved")) as moved:
        assert moved.settings.read_text() == "seed = 0"


def test_default_paths_are_fresh_and_plain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [default_path("lab:arms/Reach-v0", "td3", 1) for _ in range(2)]
    name = "runs/lab-arms-Reach-v0-td3-seed1"
    assert [path.as_posix() for path in paths] == [name, f"{name}-2"]
    with RunFolder.create(paths[0]):
        pass


def test_a_full_disk_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"earlier")
    with pytest.raises(RunError, match="free space"), full_disk(10), atomic_write(path) as file:
        file.write(bytes(100))
    assert path.read_bytes() == b"earlier"
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_folder_is_a_run_error(tmp_path):
    with pytest.raises(RunError, match="cannot be written"), atomic_write(tmp_path / "no" / "file"):
        pass


def test_folders_settings_progress_and_reports_need_no_torch():
    program = (
        "import sys, modularl_td3.reports.report\n"
        "assert not {'torch', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
