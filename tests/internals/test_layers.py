"""What we assume of the private names of `nn.Module` and `Tensor`."""

import torch
from torch import nn

from modularl_td3.internals import pytorch as internals


def test_a_layer_runs_on_what_is_written_into_its_registries():
    layer = nn.BatchNorm1d(1, eps=1e-12).eval()
    parameters, buffers = internals.registries(layer)
    parameters["weight"], buffers["running_mean"] = torch.tensor([3.0]), torch.tensor([1.0])
    assert layer(torch.tensor([[5.0]])) == 12


def test_an_override_takes_the_place_of_the_hooks_and_forward():
    layer = nn.Identity()
    layer.register_forward_pre_hook(before := lambda _, inputs: inputs[0] + 1)
    layer.register_forward_hook(after := lambda _, inputs, result: 2 * result)
    with internals.overriding_call([layer], lambda _, run, x: (-x, run(x))):
        assert layer(3) == (-3, 8)
    assert layer(3) == 8
    assert internals.forward_hooks(layer) == [before, after]


def test_a_recurrent_layer_keeps_swapped_weights_in_its_caches_alone():
    gru = nn.GRU(1, 1)
    before = dict(vars(gru))
    internals.registries(gru)[0]["bias_ih_l0"] = torch.zeros(3)
    gru(torch.zeros(1, 1))
    changed = {name for name, value in vars(gru).items() if value is not before[name]}
    assert changed == set(internals.WEIGHT_CACHES)


def test_changes_in_place_are_counted():
    tensor = torch.zeros(2)
    before = internals.times_changed(tensor)
    tensor[0] += 1
    assert internals.times_changed(tensor) > before


def test_gradient_hooks_can_be_listed_and_suspended():
    weight = nn.Parameter(torch.zeros(()))
    weight.register_hook(torch.neg)
    with internals.without_gradient_hooks([weight]):
        assert torch.autograd.grad(2 * weight, weight) == (2,)
    assert torch.autograd.grad(2 * weight, weight) == (-2,)
    weight.register_post_accumulate_grad_hook(print)
    found = [list(hooks.values()) for hooks in internals.gradient_hooks(weight)]
    assert found == [[torch.neg], [print]]


def test_a_backward_pass_knows_whose_gradient_is_wanted():
    weight, other, answers = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(())), []
    total, node = weight + other, torch.autograd.graph.get_gradient_edge(weight).node
    total.register_hook(lambda _: answers.append(internals.gradient_is_wanted(node)))
    total.backward(retain_graph=True)
    for wanted in weight, other:
        total.backward(inputs=[wanted], retain_graph=True)
        torch.autograd.grad(total, wanted, retain_graph=True)
    assert answers == [True, True, True, False, False]


def test_a_module_keeps_its_parts_and_its_mode_under_these_names():
    layer = nn.Sequential(nn.Identity())
    assert vars(layer).keys() >= internals.MODULE_STATE
    assert list(vars(layer)[internals.SUBMODULES].values()) == [layer[0]]


def test_a_vector_is_parted_into_views():
    flat = torch.arange(5.0)
    scalar, matrix = internals.views_like(flat, [torch.empty(()), torch.empty(2, 2)])
    flat.add_(1)
    assert (scalar.tolist(), matrix.tolist()) == (1, [[2, 3], [4, 5]])
