import pytest
import torch

from modularl_td3.errors import InputError
from modularl_td3.policies.policy_file import read_policy, write_policy
from modularl_td3.storage import tensor_file

DESCRIPTION = {"hidden_sizes": [4], "history": None}
WEIGHTS = {"layer.weight": torch.tensor([[1.0, -2.0]])}


@pytest.fixture
def path(tmp_path):
    write_policy(tmp_path / "policy.td3", DESCRIPTION, WEIGHTS)
    return tmp_path / "policy.td3"


def test_round_trip(path):
    description, weights = read_policy(path)
    assert description == DESCRIPTION
    torch.testing.assert_close(weights, WEIGHTS, rtol=0, atol=0)


def test_every_cut_and_every_flipped_byte_is_found(path):
    whole = path.read_bytes()
    for index, byte in enumerate(whole):
        for damaged in (whole[:index], whole[:index] + bytes([byte ^ 2]) + whole[index + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match=r"policy\.td3 .*is damaged"):
                read_policy(path)


def test_foreign_files(path):
    torch.save(WEIGHTS, path)
    with pytest.raises(InputError, match="not a modularl-td3 policy file"):
        read_policy(path)
    tensor_file.write_tree(path, "checkpoint", WEIGHTS)
    with pytest.raises(InputError, match="not a modularl-td3 policy file"):
        read_policy(path)


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        read_policy(tmp_path / "missing")
