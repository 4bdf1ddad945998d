import pytest
import torch

from modularl_td3 import devices
from modularl_td3.capture.fixed_memory import as_function
from modularl_td3.devices import copy_all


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
