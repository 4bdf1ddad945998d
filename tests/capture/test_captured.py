import copy
import random
import warnings

import pytest
import torch
from torch import nn

from modularl_td3.capture import Captured, captured, recorder
from modularl_td3.capture.cuda import compile_kernels
from modularl_td3.internals import pytorch
from tests.capture.cpu.agreement import trace


class Regression(nn.Module):
    """A step with all that a graph must carry: autograd, noise, statistics and aliased writes."""

    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        self.register_buffer("rate", torch.tensor(0.1))
        self.register_buffer("totals", torch.zeros(2, 2))
        self.scale = 1.0
        self.rows = list(self.totals)

    def forward(self, batch):
        inputs = batch["x"] + 0.1 * torch.randn(batch["x"].shape)
        loss = self.scale * (self.network(inputs) - batch["y"]).square().mean()
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.data.sub_(self.rate * gradient)
        self.rows[1].add_(loss.detach())
        return {"loss": loss.detach(), "total": self.totals.sum(), "rate": self.rate.clone()}


def batch(size=5, device="cpu"):
    x = torch.arange(3.0 * size, device=device).reshape(3, size).T.sin()  # not contiguous
    return {"x": x, "y": x.sum(dim=1, keepdim=True)}


def run(enabled, change=lambda model: None, later_size=5):
    torch.manual_seed(0)
    model = Regression()
    step = Captured(model, name="step", enabled=enabled)
    results = [step(batch()) for _ in range(3)]
    change(model)
    results += [step(batch(later_size)) for _ in range(3)]
    assert step.enabled == enabled
    return results, model.state_dict(), torch.rand(1)


CHANGES = {
    "tensor in place": (lambda model: model.rate.fill_(0.01), False),
    "load_state_dict": (lambda model: model.load_state_dict(Regression().state_dict()), False),
    "same attribute": (lambda model: setattr(model, "scale", float("1")), False),
    "new attribute": (lambda model: setattr(model, "scale", 0.5), True),
    "new buffer": (lambda model: setattr(model, "rate", torch.tensor(0.01)), True),
    "new storage": (lambda model: model.network.double().float(), True),
    "new layer": (lambda model: model.network.__setitem__(2, nn.Linear(8, 1)), True),
    "eval mode": (lambda model: model.eval(), True),
    "frozen layer": (lambda model: model.network[0].requires_grad_(False), True),
    "hook": (lambda model: model.network.register_forward_hook(lambda m, i, o: 2 * o), True),
}


@pytest.mark.usefixtures("no_compiler")
class TestTraced:
    @pytest.mark.parametrize("change", CHANGES)
    def test_agrees_with_eager_across_a_change(self, change, traces):
        change, captures_again = CHANGES[change]
        torch.testing.assert_close(run(True, change), run(False, change))
        assert len(traces) == 1 + captures_again

    def test_another_shape_is_captured_anew(self):
        torch.testing.assert_close(run(True, later_size=7), run(False, later_size=7))

    def test_returning_to_earlier_settings_reuses_their_graph(self, traces):
        model = Regression()
        step = Captured(model, name="step")
        for mode in (True, False, True, False):
            model.train(mode)
            step(batch())
        assert len(traces) == 2

    def test_results_are_fresh_and_noise_varies(self):
        state = torch.zeros(2)
        step = Captured(lambda: state.add_(torch.rand(2)), name="step")
        first, second = step(), step()
        assert (second > first).all()
        assert not torch.allclose(second, 2 * first)

    def test_own_generator_is_not_advanced_by_tracing(self):
        generator = torch.Generator().manual_seed(1)
        step = Captured(lambda: torch.rand(3, generator=generator), name="step")
        assert torch.equal(step(), torch.rand(3, generator=torch.Generator().manual_seed(1)))

    def test_state_may_be_allocated_by_the_first_call(self):
        holder = nn.Module()

        def count(x):
            if not hasattr(holder, "total"):
                holder.total = torch.zeros_like(x)
            return holder.total.add_(x).clone()

        step = Captured(count, name="step")
        assert [step(torch.ones(())).item() for _ in range(4)] == [1, 2, 3, 4]
        assert step.enabled

    def test_a_tensor_from_a_list_starts_afresh_in_each_call(self):
        step = Captured(lambda x: torch.tensor([1.0, 2.0]).add_(x), name="step")
        assert [step(torch.ones(2)).tolist() for _ in range(3)] == [[2, 3]] * 3
        assert step.enabled

    def test_a_result_passed_on_through_data_is_never_frozen(self):
        def double(x):
            holder = torch.empty(1)
            holder.data = 2 * x
            return holder + 0

        step = Captured(double, name="step")
        with pytest.warns(UserWarning, match="runs eagerly"):
            assert [step(torch.tensor([x])).item() for x in (1.0, 2.0)] == [2, 4]

    def test_a_copy_works_on_its_own_tensors(self):
        model = nn.BatchNorm1d(3)
        step = Captured(model, name="step")
        step(torch.randn(4, 3))
        twin = copy.deepcopy(step)
        twin(torch.randn(4, 3))
        assert (model.num_batches_tracked, twin.step.num_batches_tracked) == (1, 2)

    def test_says_that_there_is_no_compiler(self):
        with pytest.warns(UserWarning, match="no C.. compiler"):
            Captured(torch.neg, name="step")(torch.ones(1))

    def test_endless_variants_stop_being_captured(self, monkeypatch):
        monkeypatch.setattr(captured, "MOST_VARIANTS", 2)
        step = Captured(torch.sum, name="step")
        with pytest.warns(UserWarning, match="keep changing"):
            assert [step(torch.ones(n)).item() for n in range(1, 5)] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "absolute",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.sign().item(),
        lambda x: x.new_tensor([abs(x.tolist()[0])]),
        lambda x: torch.from_numpy(abs(x.numpy())),
        lambda x: x[x > 0].sum() - x[x < 0].sum(),
        lambda x: x if torch.equal(x, x.abs()) else -x,
    ],
)
def test_a_branch_on_values_is_never_frozen(absolute):
    step = Captured(absolute, name="step")
    with pytest.warns(UserWarning, match=r"runs eagerly.*test_captured.py:\d+"):
        assert step(torch.tensor([2.0])) == 2
    assert step(torch.tensor([-3.0])) == 3


def test_python_randomness_is_never_frozen():
    step = Captured(lambda: torch.tensor(random.random()), name="step")
    with pytest.warns(UserWarning, match="random numbers"):
        assert step() != step()


@pytest.mark.parametrize("start", [0, torch.tensor(0)])
def test_state_that_is_rebound_is_never_frozen(start):
    holder = nn.Module()
    holder.count = start

    def count():
        holder.count = holder.count + 1
        return torch.as_tensor(holder.count)

    step = Captured(count, name="step")
    with pytest.warns(UserWarning, match="on every call"):
        assert [step().item() for _ in range(4)] == [1, 2, 3, 4]


def test_an_error_in_the_step_is_raised_and_changes_nothing():
    state = torch.zeros(1)

    def fail():
        state.add_(1)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        Captured(fail, name="step")()
    assert state == 0


@pytest.mark.compiles
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("change", ["tensor in place", "new storage", "eval mode"])
def test_compiled_agrees_with_eager(change):
    change, _ = CHANGES[change]
    torch.testing.assert_close(run(True, change), run(False, change))


@pytest.mark.compiles
def test_the_kernels_of_the_cuda_path_run_and_can_be_undone():
    state = torch.ones(3)
    traced = trace(lambda x: [state.mul_(x).sum()], [torch.tensor(2.0)])
    step = compile_kernels(traced)
    assert [step()[0].item() for _ in range(2)] == [6, 12]
    traced.undo()
    assert state.tolist() == [1, 1, 1]


@pytest.mark.cuda
def test_cuda_graph_replays_draw_new_noise_and_start_from_untouched_state():
    state = torch.zeros(4, device="cuda")
    step = Captured(lambda x: state.add_(x) + torch.rand_like(x), name="step")
    with warnings.catch_warnings(action="error", category=UserWarning):
        first, second = (step(torch.full_like(state, value)) for value in (1, 2))
    assert state.tolist() == [3] * 4
    assert not torch.allclose(first - 1, second - 3, atol=1e-3)


@pytest.mark.usefixtures("no_compiler")
class TestAsIfCompiling:
    def test_a_distribution_is_captured_and_validates_again_afterwards(self, monkeypatch):
        monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

        def density(scale):
            value = torch.distributions.Normal(0 * scale, scale).log_prob(0 * scale).exp()
            return value * bool(torch.compiler.is_compiling())

        step = Captured(density, name="step")
        assert step(torch.tensor(2.0)).item() == pytest.approx(0.19947, abs=1e-5)
        assert step.variants
        assert torch.compiler.is_compiling() is False
        with pytest.raises(ValueError, match="scale"):
            density(torch.tensor(-1.0))

    def test_a_step_that_refuses_compilers_runs_eagerly_and_once(self):
        state = torch.zeros(())

        def refuse():
            state.add_(1)
            if torch.compiler.is_compiling():
                raise RuntimeError("not under a compiler")

        with pytest.warns(UserWarning, match="is true.*not under a compiler.*test_captured.py"):
            Captured(refuse, name="step")()
        assert state == 1

    @pytest.mark.parametrize("name", ["compiling", "arguments", "composite", "storage_id"])
    def test_a_fault_of_the_capture_is_reported_as_ours(self, name, monkeypatch):
        monkeypatch.setattr(pytorch, name, None)  # as if PyTorch had dropped what it stands for
        monkeypatch.setattr(recorder, "storage_id", pytorch.storage_id)
        state = torch.zeros(())
        with pytest.warns(UserWarning, match="modularl_td3 failed to capture it.*fault is ours"):
            Captured(lambda: state.add_(1), name="step")()
        assert state == 1

    def test_a_captured_step_inside_another_joins_its_graph(self):
        state = torch.zeros(())
        inner = Captured(lambda: state.add_(1), name="inner")
        outer = Captured(lambda: 2 * inner(), name="outer")
        assert [inner().item(), outer().item(), outer().item()] == [1, 4, 6]
        assert outer.enabled
