"""Capturing CUDA graphs. Each fault has a test on mocks, and one on a GPU."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from modularl_td3 import DeviceCollector, make_env, train
from modularl_td3.capture import Captured
from modularl_td3.replay.ring import RingBuffer
from tests.cuda.mocks import Graph, MockCuda, Stream
from tests.learners.test_td3 import make_learner
from tests.recipes.runs import ROOT, TINY_REPLAY, python
from tests.reference_td3 import make_batch

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@pytest.fixture(params=["mocks", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    MockCuda(monkeypatch)
    return "cpu"


@pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")
def test_warm_up_runs_stay_within_a_tape_of_fewer_rows(device):
    policy = TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"]).to(device)
    envs, batches = 131_072, []
    for compile in False, True:
        env = make_env("Pendulum-v1", num_envs=envs, device=device, seed=0)
        collector = DeviceCollector(env, policy, frames_per_batch=envs, compile=compile)
        batches.append(collector.collect(3 * envs))
    assert collector._rollout._tape.length < 3
    torch.testing.assert_close(*(batch.to_dict() for batch in batches), atol=1e-4, rtol=1e-4)


def test_a_generator_of_ones_own_gives_the_eager_noise(device):
    generator = torch.Generator(device).manual_seed(1)
    step = Captured(lambda x: x + torch.rand(4, device=device, generator=generator), name="step")
    zeros = torch.zeros(4, device=device)
    noise = [step(zeros) for _ in range(2)]
    generator.manual_seed(1)
    torch.testing.assert_close(noise, [step.step(zeros) for _ in range(2)])


def test_such_a_generator_is_made_known_to_the_graph(monkeypatch):
    cuda, generator = MockCuda(monkeypatch), torch.Generator().manual_seed(7)
    Captured(lambda x: x + torch.rand(4, generator=generator), name="step")(torch.zeros(4))
    assert [known.initial_seed() for known in cuda.captures[0].generators] == [7]


def test_noise_from_the_cpu_is_not_baked_into_a_graph(monkeypatch):
    MockCuda(monkeypatch, "cuda:0")
    with pytest.raises(ValueError, match="draws random numbers on cpu; draw them on cuda:0"):
        Captured(lambda x: x * torch.rand(()), name="step")(torch.ones(2))


@pytest.mark.cuda
@pytest.mark.filterwarnings("default:.*uncompiled")
def test_noise_from_the_cpu_stays_random():
    step, ones = Captured(lambda x: x * torch.rand(()), name="step"), torch.ones(2, device="cuda")
    with pytest.warns(UserWarning, match="draws random numbers on cpu"):
        assert not torch.equal(step(ones), step(ones))


class TestSecondGpu:
    def test_each_capture_has_a_stream_of_its_own_on_its_device(self, monkeypatch):
        cuda = MockCuda(monkeypatch, "cuda:1")
        for _ in range(2):
            Captured(torch.neg, name="step")(torch.ones(2))
        first, second = (capture.stream for capture in cuda.captures)
        assert first is not second
        assert first.device == second.device == torch.device("cuda:1")

    def test_a_buffer_is_saved_whichever_device_is_current(self):
        buffer = RingBuffer(8)
        buffer.extend(TensorDict(step=torch.arange(3), batch_size=[3]))
        # As `Tensor.__dlpack__` does for any GPU but the current one.
        with mock.patch.object(torch.Tensor, "__dlpack__", side_effect=BufferError):
            saved = buffer.state_dict()["rows"]["step"]
        assert saved.tolist() == [0, 1, 2]
        assert saved.untyped_storage().nbytes() == 3 * 8

    @pytest.mark.cuda
    @two_gpus
    def test_a_run_on_each(self, tmp_path):
        for index in 0, 1:
            settings = TINY_REPLAY | {"compile": True, "device": f"cuda:{index}", "steps": 100}
            run = train("Pendulum-v1", out=tmp_path / str(index), **settings)
            assert next(run.policy.parameters()).device.index == index


class TestGarbage:
    def test_it_is_collected_before_a_capture_and_not_during_it(self, monkeypatch):
        cuda, garbage = MockCuda(monkeypatch), Graph()
        garbage.cycle = garbage
        gc.collect()  # makes it old, so that only a full collection frees it
        captures_when_freed = []
        weakref.finalize(garbage, lambda: captures_when_freed.append(len(cuda.captures)))
        del garbage
        Captured(torch.neg, name="step")(torch.ones(2))
        assert captures_when_freed == [0]
        assert not cuda.captures[0].collecting
        assert gc.isenabled()

    @pytest.mark.warp
    def test_nor_during_warps(self):
        from modularl_td3.envs.mujoco import runtime

        collecting = []
        with mock.patch.object(runtime, "wp"):
            runtime.Graph(lambda: collecting.append(gc.isenabled()), mock.Mock(is_cuda=True))
        assert collecting == [False]
        assert gc.isenabled()

    def test_graphs_of_one_stream_go_together(self, monkeypatch):
        MockCuda(monkeypatch)
        stream, graphs = Stream(None), weakref.WeakSet()
        monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graphs.add(new := Graph()) or new)
        steps = [Captured(torch.neg, name="step") for _ in range(2)]
        assert [step(torch.tensor(1.0)) for step in steps] == [-1, -1]
        for alive in 2, 0:
            steps.pop()
            gc.collect()
            assert len(graphs) == alive

    @pytest.mark.cuda
    def test_a_graph_outlives_others_and_their_collection(self):
        def captured():
            step = Captured(lambda x: x @ x.T, name="step")
            step.cycle = step
            step(ones)
            return step

        ones, thresholds = torch.ones(64, 32_768, device="cuda"), gc.get_threshold()
        kept = captured()
        gc.set_threshold(10)
        try:
            for _ in range(33):  # the streams come round
                captured()
        finally:
            gc.set_threshold(*thresholds)
        gc.collect()
        torch.cuda.empty_cache()
        assert (kept(ones) == 32_768).all()


class TestCpuBuffer:
    def test_the_batch_reaches_the_captured_steps_on_the_learners_device(self):
        learner, seen = make_learner(), set()
        learner._modules.to("meta")

        def step(captured, columns, layout):
            seen.update(column.device.type for column in columns.values())
            return run(captured, columns, layout)

        run = Captured.__call__
        with mock.patch.object(Captured, "__call__", step):
            learner.update(make_batch())
        assert seen == {"meta"}

    @pytest.mark.cuda
    def test_it_replays_graphs(self):
        learner, replay = make_learner(compile=True), torch.cuda.CUDAGraph.replay
        learner._modules.to("cuda")
        for _ in range(4):
            learner.update(make_batch())
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True) as replays:
            replays.side_effect = replay
            for _ in range(2):
                learner.update(make_batch())
        assert replays.call_count == 3  # the critics twice, and the actor


@pytest.mark.processes
def test_a_fallback_warning_fails_a_cuda_test(tmp_path):
    (tmp_path / "test_fallback.py").write_text(
        "import pytest, torch, warnings\n"
        "torch.cuda.is_available = lambda: True\n"
        "torch.manual_seed = lambda seed: None\n"
        "@pytest.mark.parametrize('text', ['It runs eagerly', 'Its graph runs uncompiled', 'Hi'])\n"
        "@pytest.mark.cuda\n"
        "def test(text): warnings.warn(text)\n"
    )
    done = python("-m", "pytest", "-p", "tests.conftest", "-c", ROOT / "pyproject.toml", tmp_path)
    assert "2 failed, 1 passed" in done.stdout
