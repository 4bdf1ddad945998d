import math
import struct
import zlib
from datetime import UTC, date, datetime, time

import numpy as np
import pytest
import torch

from modularl_td3.storage import tensor_file, versions
from modularl_td3.storage.tensor_file import read_tree, write_tree


@pytest.fixture
def round_trip(tmp_path):
    def run(tree):
        write_tree(tmp_path / "file", "checkpoint", tree)
        return read_tree(tmp_path / "file", "checkpoint")

    return run


def test_the_dates_of_toml_are_kept(round_trip):
    times = [date(2020, 1, 2), datetime(2020, 1, 2, 3, tzinfo=UTC), time(4, 5, 6, 7)]
    assert round_trip({"time": times}) == {"time": times}


def test_version_1_stays_readable(tmp_path, monkeypatch):
    monkeypatch.setitem(versions.MIGRATIONS, "checkpoint", [])  # this tree is no run's state
    content = (
        b"modularl-td3 checkpoint 1\n"
        b'{"dict": [["w", {"tensor": "float32", "shape": [1, 2]}], '
        b'[0, {"tuple": [null, -Infinity, [true]]}], '
        b'["a", {"array": {"tensor": "int16", "shape": [1]}}], '
        b'["s", {"scalar": {"tensor": "float64", "shape": []}}]]}\n'
    ) + struct.pack("<ffhd", 1.5, -2.0, 7, 0.25)
    (tmp_path / "file").write_bytes(content + struct.pack("<I", zlib.crc32(content)))
    expected = {
        "w": torch.tensor([[1.5, -2.0]]),
        0: (None, -math.inf, [True]),
        "a": np.array([7], np.int16),
        "s": np.float64(0.25),
    }
    assert repr(read_tree(tmp_path / "file", "checkpoint")) == repr(expected)


def test_plain_values_keep_their_types_and_digits(round_trip):
    tree = {
        "numbers": [2**127 + 1, -1, 0.1 + 0.2, 1.0, -0.0, math.inf, math.nan, True],
        "empty": [None, "", {}, [], ()],
        "tensor": {"tuple": "two\nlines ü", ("next", "done"): 1, 3: (1, (2,))},
        "numpy": [np.float64(0.1), np.float32(0.1), np.bool_(True), np.uint64(2**64 - 1)],
        "arrays": [np.arange(6, dtype=np.uint32).reshape(2, 3).T[::-1], np.array(1.0)],
    }
    assert repr(round_trip(tree)) == repr(tree)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int64", "uint32", "bfloat16", "float64", "complex64"]
)
def test_tensors_of_any_type_and_layout(round_trip, monkeypatch, dtype):
    monkeypatch.setattr(tensor_file, "CHUNK_BYTES", 40)
    base = (torch.rand(7, 5, 3) * 50).floor().to(getattr(torch, dtype))
    views = [base, base[2:4], base.permute(2, 0, 1), base[:0], base[1, 1, 1], base[:1, 0, 0]]
    views += [base[0, 0].expand(30, 3), base.conj()]
    torch.testing.assert_close(round_trip(views), views, rtol=0, atol=0)


def test_a_view_is_written_without_its_storage(round_trip, tmp_path):
    rows = torch.randn(100_000, 4, requires_grad=True)[5:15]
    assert torch.equal(round_trip(rows), rows)
    assert (tmp_path / "file").stat().st_size < 300


def test_a_large_tensor_is_copied_a_little_at_a_time(tmp_path):
    large = torch.zeros(2, 3_000_000)
    with torch.profiler.profile(profile_memory=True) as profile:
        write_tree(tmp_path / "file", "checkpoint", large)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < large.nbytes / 5


@pytest.mark.cuda
def test_cuda_tensors_load_on_the_cpu(round_trip):
    tensor = torch.randn(2000, 1000, device="cuda")[:, :700]
    assert torch.equal(round_trip(tensor), tensor.cpu())


def test_objects_are_refused_and_not_pickled(round_trip, tmp_path):
    with pytest.raises(TypeError, match="Linear cannot be saved"):
        round_trip({"module": torch.nn.Linear(1, 1)})
    assert not list(tmp_path.iterdir())
