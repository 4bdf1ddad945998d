import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from modularl_td3.internals import pytorch

aten = torch.ops.aten


def names_seen(function):
    seen = []

    def handler(operation, args, kwargs):
        seen.append(pytorch.name(operation))
        return operation(*args, **kwargs)

    with pytorch.intercept(handler):
        function()
    return seen


def test_operations_are_intercepted_until_told_otherwise():
    x = torch.ones(2)

    def function():
        x.add_(1)
        with pytorch.unintercepted():
            x.mul_(2)

    assert names_seen(function) == ["add_"]
    assert x.tolist() == [4, 4]


def test_arguments_come_by_name_with_their_defaults():
    x, y = torch.ones(2), torch.ones(2)
    given = pytorch.arguments(aten.add_.Tensor, (x, y), {})
    assert list(given.items()) == [("self", x), ("other", y), ("alpha", 1)]
    assert list(map(id, pytorch.written(aten.add_.Tensor, given))) == [id(x)]


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_writes_its_statistics_in_training(training):
    mean, variance, operation = torch.zeros(2), torch.ones(2), aten.native_batch_norm.default
    args = (torch.randn(3, 2), None, None, mean, variance, training, 0.1, 1e-5)
    operation(*args)
    assert mean.any() == training
    assert len(pytorch.written(operation, pytorch.arguments(operation, args, {}))) == 2 * training


def test_composite_operations_and_decompositions_are_made_of_others():
    x = torch.ones(2)
    assert pytorch.composite(aten.mul.Tensor) is None
    assert names_seen(lambda: pytorch.composite(aten.square.default)(x)) == ["pow"]
    assert names_seen(lambda: pytorch.composite(torch.ops.prims.neg.default)(x)) == ["neg"]
    (softmax,) = pytorch.decompositions([aten._softmax.default]).values()
    assert "exp" in names_seen(lambda: softmax(x, 0, False))


def test_views_share_an_id_and_empty_tensors_do_not():
    x, first, second = torch.ones(2), torch.empty(0), torch.empty(0)
    assert pytorch.storage_id(x) == pytorch.storage_id(x[1:])
    assert pytorch.storage_id(first) != pytorch.storage_id(second)


def test_lists_are_copied():
    targets = [torch.zeros(2), torch.zeros((), dtype=torch.bool)]
    pytorch.copy_each(targets, [torch.arange(4.0)[1::2], torch.tensor(True)])
    assert [target.tolist() for target in targets] == [[1, 3], True]


def test_the_flags_are_those_that_pytorch_reads(monkeypatch):
    def flags():
        return bool(torch.compiler.is_compiling()), validates()

    def validates():
        try:
            torch.distributions.Normal(0.0, -1.0)
        except ValueError:
            return True
        return False

    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    with pytorch.compiling(), pytorch.without_validation(), ThreadPoolExecutor() as other_thread:
        assert flags() == (True, False)
        assert other_thread.submit(flags).result() == (False, True)
    assert flags() == (False, True)


def test_hooks_are_found():
    weight = nn.Parameter(torch.ones(1))
    weight.register_hook(print)
    weight.register_post_accumulate_grad_hook(print)
    assert [list(getattr(weight, name).values()) for name in pytorch.TENSOR_HOOKS] == [[print]] * 2
    with nn.modules.module.register_module_forward_hook(print):
        assert [hook for hooks in pytorch.global_hooks() for hook in hooks.values()] == [print]


def test_inductor_sets_its_variable_to_its_default(monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    cache_dir()
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == pytorch.default_inductor_cache()
