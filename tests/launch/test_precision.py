from unittest import mock

import pytest
import torch

from modularl_td3.launch import assembly
from modularl_td3.launch.precision import tf32_allowed
from modularl_td3.launch.resolve import resolve

MATMUL = torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def put_back():
    mkldnn = torch.backends.mkldnn.matmul
    before = MATMUL.fp32_precision, mkldnn.fp32_precision
    yield
    torch.set_float32_matmul_precision("highest")
    MATMUL.fp32_precision, mkldnn.fp32_precision = before


@pytest.mark.parametrize("chosen", [None, "highest", "high", "medium"])
def test_the_users_precision_comes_back_after_an_error(chosen):
    def precisions():
        on_cpu = torch.backends.mkldnn.matmul.fp32_precision
        return on_cpu, MATMUL.fp32_precision, torch.get_float32_matmul_precision()

    if chosen:
        torch.set_float32_matmul_precision(chosen)
    before, within = precisions(), []
    with pytest.raises(KeyboardInterrupt), tf32_allowed():
        within += [*precisions()[:2], MATMUL.allow_tf32]
        raise KeyboardInterrupt
    assert within == [before[0], "tf32", True]
    assert precisions() == before


@pytest.mark.parametrize(
    ("given", "allowed"),
    [({"device": "cuda"}, True), ({"device": "cuda", "tf32": False}, False), ({}, False)],
)
def test_a_run_on_cuda_allows_it_from_before_its_networks_are_built(given, allowed):
    """Without a GPU, the run can go no further than that."""
    seen, task = [], mock.Mock(device=torch.device(given.get("device", "cpu")))

    def stop(*_):
        seen.append(MATMUL.allow_tf32)
        raise InterruptedError

    with (
        mock.patch.object(assembly, "describe", return_value=(task, None)),
        mock.patch.object(assembly, "freeze", lambda recipe, _: (recipe, None)),
        mock.patch.object(assembly, "build", stop),
        pytest.raises(InterruptedError),
        assembly.assembled(resolve({"env": "Pendulum-v1"} | given)),
    ):
        pass
    assert seen == [allowed]
    assert not MATMUL.allow_tf32
