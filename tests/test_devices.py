import pytest
import torch

from modularl_td3 import devices
from modularl_td3.capture.fixed_memory import as_function
from modularl_td3.devices import copy_all, resolve_device
from modularl_td3.errors import InputError


@pytest.mark.parametrize("accelerator", [False, True])
def test_mixed_dtypes_and_strides_are_all_copied(accelerator, monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda device: accelerator)
    sources = [torch.rand(2, 3).T, torch.tensor([True]), torch.tensor(2**53 + 1), torch.rand(4)]
    targets = [torch.zeros(source.shape, dtype=source.dtype) for source in sources]
    copy_all(targets, sources)
    assert all(map(torch.equal, targets, sources))


def test_a_later_launch_leaves_earlier_results_alone():
    given, doubled = torch.zeros(2), torch.zeros(2)
    double = as_function(lambda: torch.mul(given, 2, out=doubled), [given], [doubled])
    results = [double([torch.tensor(values)])[0] for values in ([1.0, 2.0], [3.0, 4.0])]
    assert [result.tolist() for result in results] == [[2, 4], [6, 8]]


def test_an_old_driver_is_named_with_the_one_that_is_needed(monkeypatch):
    def too_old(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "empty", too_old)
    with pytest.raises(InputError, match=r"found version 12020.*CUDA 13\.0.*driver 580 or later"):
        resolve_device("cuda")
