import sys

import numpy as np
import pytest
import torch

from modularl_td3.datasets.loading import load_transitions
from modularl_td3.errors import InputError
from tests.datasets.logs import arrays, expected, save, summary

FORMATS = pytest.mark.parametrize("name", ["log.npz", "log.h5"])


@FORMATS
@pytest.mark.parametrize("dtype", ["bool", "uint8", ">i4", "float16", ">f8"])
def test_any_type_byte_order_and_letter_case_will_do(tmp_path, name, dtype):
    named = {key.title(): np.asfortranarray(value, ">f4") for key, value in arrays().items()}
    named["Terminals"] = named["Terminals"].astype(dtype)[:, None]
    assert summary(load_transitions(save(tmp_path / name, named))) == expected()


@FORMATS
@pytest.mark.parametrize("separator", "/.")
def test_a_group_is_a_dict_observation(tmp_path, name, separator):
    named = arrays(without=("next_observations", "episode", "step"))
    state = named.pop("observations")
    frames = np.arange(7, dtype=np.uint8).repeat(4).reshape(7, 2, 2)
    for keys, values in {("state",): state, ("camera", "left"): frames}.items():
        named[separator.join(["observations", *keys])] = values
    rows = load_transitions(save(tmp_path / name, named))
    assert rows["next", "state"][:, 0].tolist() == [1, 2, 11, 11, 21]
    assert rows["next", "camera", "left"][:, 1, 1].tolist() == [1, 2, 4, 4, 6]
    assert (rows["camera", "left"].dtype, rows["state"].dtype) == (torch.uint8, torch.float32)


@FORMATS
def test_arrays_under_other_names_are_put_side_by_side(tmp_path, name):
    named = arrays(without=("next_observations", "step", "timeouts"))
    named["x"], named["rest"] = named["observations"][:, 0], named.pop("observations")
    named["run"] = named.pop("episode").astype("S")
    columns = {"observation": ["x", "rest"], "episode": "run"}
    rows = load_transitions(save(tmp_path / name, named), columns=columns)
    assert summary(rows) == expected(has_next=False)
    assert rows["observation"][1].tolist() == [1, 1, 0.5]
    named["rest"][3, 1] = np.nan
    with pytest.raises(InputError, match=r"row 3 .* 'rest\[1\]' is blank"):
        load_transitions(save(tmp_path / name, named), columns=columns)


@FORMATS
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.zeros(6)}, "7 rows of 'observations' but 6 of 'rewards'"),
        ({"rewards": np.zeros(7, complex)}, "must be an array of real numbers"),
        ({"rewards": np.float32(1)}, "one row a step"),
        ({"next_observations": np.zeros((7, 3))}, r"float32\[2\].* next observation .*\[3\]"),
        ({key: value[:0] for key, value in arrays().items()}, "has no values"),
    ],
)
def test_arrays_that_do_not_fit_together_are_named(tmp_path, name, change, message):
    with pytest.raises(InputError, match=message):
        load_transitions(save(tmp_path / name, arrays() | change))


def test_an_entry_cannot_take_the_place_of_the_action(tmp_path):
    path = save(tmp_path / "log.npz", arrays(without=("next_observations",)))
    with pytest.raises(InputError, match="an entry named 'action'"):
        load_transitions(path, columns={"observation": {"action": "observations"}})


@pytest.mark.parametrize("name", ["log.npz", "log.h5", "log.parquet"])
def test_half_a_file_is_named(tmp_path, name):
    path = save(tmp_path / name, arrays())
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"cannot be read as .* Use a whole copy"):
        load_transitions(path)


def test_what_is_no_log_is_named(tmp_path):
    (tmp_path / "log.pkl").touch()
    for source, message in [
        (tmp_path / "log.pkl", "is not named as a log"),
        (tmp_path / "log.npz", "does not exist"),
        (tmp_path, "no Minari data set"),
        ([], "is a list, but must be a path"),
    ]:
        with pytest.raises(InputError, match=message):
            load_transitions(source)


def test_pickles_are_never_opened(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    pickled = np.array([Marker()] * 7)
    unused = save(tmp_path / "unused.npz", arrays() | {"infos": pickled})
    assert summary(load_transitions(unused)) == expected()
    with pytest.raises(InputError, match=r"'observations' in .* holds pickled objects"):
        load_transitions(save(tmp_path / "log.npz", arrays() | {"observations": pickled}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["link", "raw", "virtual"])
def test_hdf5_cannot_reach_other_files(tmp_path, kind):
    h5py = pytest.importorskip("h5py")
    other = str(save(tmp_path / "other.h5", arrays()))
    with h5py.File(save(tmp_path / "log.h5", arrays()), "a") as file:
        del file["rewards"]
        file["rewards"] = h5py.SoftLink("/extra/values")
        if kind == "link":
            file["extra/values"] = h5py.ExternalLink(other, "rewards")
        elif kind == "raw":
            file.create_dataset("extra/values", (7,), "u1", external=[(other, 0, 7)])
        else:
            layout = h5py.VirtualLayout((7,), "f8")
            layout[:] = h5py.VirtualSource(other, "rewards", (7,))
            file.create_virtual_dataset("extra/values", layout)
    with pytest.raises(InputError, match="refers to another file"):
        load_transitions(tmp_path / "log.h5")


def test_an_array_beyond_memory_is_refused_before_it_is_read(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(save(tmp_path / "log.h5", arrays()), "a") as file:
        del file["observations"]
        file.create_dataset("observations", (10**12, 17), "f4", chunks=(100, 17))
    with pytest.raises(InputError, match=r"needs 68,000,000,000,000 bytes"):
        load_transitions(tmp_path / "log.h5")


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    for module, name in [("h5py", "log.h5"), ("pyarrow.parquet", "log.parquet")]:
        (tmp_path / name).touch()
        with monkeypatch.context() as patch, pytest.raises(InputError, match="'data' extra"):
            patch.setitem(sys.modules, module, None)
            load_transitions(tmp_path / name)
