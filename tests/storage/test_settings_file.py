import tomllib

import pytest

from modularl_td3.errors import InputError
from modularl_td3.storage import versions
from modularl_td3.storage.settings_file import read_settings, write_settings


def test_round_trip(tmp_path):
    path = tmp_path / "settings.toml"
    plain = {"env": "Pendel-ü", "lr": 3e-4, "compile": False}
    write_settings(path, {**plain, "hidden_sizes": (64, 32), "logger": None})
    assert tomllib.loads(path.read_text("utf-8"))["format_version"] == versions.current("settings")
    assert read_settings(path) == {**plain, "hidden_sizes": [64, 32]}


def test_a_table_keeps_its_keys_and_types(tmp_path):
    table = {"a-b": 1, "a_b": 1.0, "x.y": True, "format_version": [0.5, "2"], "prefill": {"é ": {}}}
    write_settings(tmp_path / "settings.toml", {"env_kwargs": table, "seed": 3})
    settings = read_settings(tmp_path / "settings.toml")
    assert repr(settings) == repr({"seed": 3, "env_kwargs": table})


@pytest.mark.parametrize("value", [None, [None], object(), {1: 2}])
def test_what_a_table_cannot_hold_is_named_and_not_dropped(tmp_path, value):
    with pytest.raises(InputError, match=r"env_kwargs\.goal is .* cannot hold"):
        write_settings(tmp_path / "settings.toml", {"env_kwargs": {"goal": value}})


def test_an_untidy_file_reads_as_a_clean_one(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_bytes(b"\xef\xbb\xbfbatch-size = 64\r\nsteps = 1e6\r\nbuffer_size = 1_000")
    assert read_settings(path) == {"batch_size": 64, "steps": 1e6, "buffer_size": 1000}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"batch-size = 1\nbatch_size = 1", "both 'batch-size' and 'batch_size'"),
        (b"seed = 1\nrecipe = td3\n", "not valid TOML.*line 2"),
        (b"seed = 1\ngamma =", "not valid TOML.*line 2"),
        (b"seed = 1\n# caf\xe9", r"not UTF-8 text \(line 2\)"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
        (b"format_version = 99", "version 99.*newer"),
        (b"format_version = true", "format version True"),
        (b"format_version = 0", "format version 0"),
    ],
)
def test_bad_files_are_named(tmp_path, content, message):
    path = tmp_path / "settings.toml"
    path.write_bytes(content)
    with pytest.raises(InputError, match=rf"settings\.toml .*{message}"):
        read_settings(path)


@pytest.mark.parametrize("name", ["missing.toml", "."])
def test_unreadable_paths(tmp_path, name):
    with pytest.raises(InputError, match="cannot be read"):
        read_settings(tmp_path / name)


def test_paths_are_found_beside_the_file(tmp_path):
    (tmp_path / "earlier").mkdir()
    (tmp_path / "run.toml").write_text('init_from = "earlier"\ndataset = "mujoco/hopper/simple-v0"')
    expected = {"init_from": str(tmp_path / "earlier"), "dataset": "mujoco/hopper/simple-v0"}
    assert read_settings(tmp_path / "run.toml") == expected
