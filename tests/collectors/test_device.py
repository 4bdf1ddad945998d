"""`DeviceCollector` on every kind of env, with TorchRL's `Collector` as the reference."""

import traceback
from functools import partial

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, StepCounter, TransformedEnv, exploration_type

from modularl_td3.collectors.device import DeviceCollector
from modularl_td3.collectors.rollouts import tape
from modularl_td3.envs.make import CLASSIC_TASKS, make_env
from modularl_td3.errors import InputError
from modularl_td3.storage.tensor_file import read_tree, write_tree
from tests.device_check import StaysOnDevice
from tests.envs.toys import Counter, Slider, meta_env, no_host_syncs

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly", "ignore:.*compiler")


class UntraceableSlider(Slider):
    traceable = False  # as the MuJoCo Warp tasks


def gymnasium_slope():
    return gym.make("MountainCarContinuous-v0", max_episode_steps=4)


SOURCES = {
    "tensor": Slider,
    "untraceable": UntraceableSlider,
    "gymnasium": gymnasium_slope,
    "torchrl": lambda: TransformedEnv(Slider(3), StepCounter()),
}
SAVABLE = ["tensor", "untraceable", "gymnasium"]


class Noisy(nn.Linear):
    def forward(self, observation):
        action = super().forward(observation)
        return action + torch.randn_like(action)


class StepsSinceReset(nn.Module):
    """A recurrent policy in TorchRL's convention."""

    in_keys = ("observation", "steps")
    out_keys = ("action", ("next", "steps"))

    def forward(self, tensordict):
        nothing = torch.zeros_like(tensordict["observation"][:, :1])
        steps = tensordict.get("steps", nothing)
        return tensordict.update({"action": steps / 10, ("next", "steps"): steps + 1})


def linear_policy(env, kind=nn.Linear):
    torch.manual_seed(0)
    module = kind(env.observation_spec["observation"].shape[-1], 1).to(env.device)
    if env.action_spec.dtype == torch.int64:
        return lambda td: td.set("action", (module(td["observation"])[:, 0] > 0).long())
    return TensorDictModule(module, ["observation"], ["action"])


def collector_on(kind, *, policy=linear_policy, seed=0, collector=DeviceCollector, **options):
    env = make_env(SOURCES[kind], num_envs=3, seed=seed)
    if collector is DeviceCollector:
        options.setdefault("compile", False)
    return collector(env, policy(env), **{"frames_per_batch": 18, **options})


def assert_same(batch, expected, tolerance=0.0):
    ours, theirs = (td.cpu().to_dict() for td in (batch, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def assert_agrees_with_torchrl(kind, *, compile):
    ours = collector_on(kind, total_frames=54, compile=compile)
    theirs = collector_on(kind, total_frames=54, collector=Collector)
    batches = list(ours)  # so that a later batch would show if it changed an earlier one
    for batch, expected in zip(batches, theirs, strict=True):
        assert batch["next", "done"].any()
        assert batch.names == batch["next"].names == expected.names
        assert batch.view(-1).shape == (18,)
        assert_same(batch, expected, tolerance=1e-6)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("kind", SOURCES)
def test_batches_agree_with_torchrls_collector(kind, compile, no_compiler):
    assert_agrees_with_torchrl(kind, compile=compile)


@pytest.mark.compiles
def test_a_compiled_rollout_equals_the_eager_one():
    def batches(compile):
        collector = collector_on(
            "tensor", policy=partial(linear_policy, kind=Noisy), compile=compile
        )
        first = collector.collect(30)
        collector.policy.module.bias.data += 0.5
        return torch.cat([first, collector.collect(9)], dim=1)

    assert_same(batches(compile=True), batches(compile=False), tolerance=1e-5)


@pytest.mark.parametrize("kind", SOURCES)
def test_the_size_of_a_batch_changes_nothing(kind, monkeypatch):
    monkeypatch.setattr(tape, "TAPE_STEPS", 4)
    noisy = partial(linear_policy, kind=Noisy)
    whole = collector_on(kind, policy=noisy).collect(30)
    collector = collector_on(kind, policy=noisy)
    assert_same(torch.cat([collector.collect(frames) for frames in (3, 3, 12, 12)], dim=1), whole)


def test_large_batches_are_the_same_and_can_be_shared_and_saved(monkeypatch, tmp_path):
    expected = collector_on("tensor").collect(30)
    monkeypatch.setattr(tape, "TAPE_BYTES", 1)
    monkeypatch.setattr(tape, "HUGE_PAGES_FROM", 1)
    batch = collector_on("tensor").collect(30)
    torch.save(batch.to_dict(), tmp_path / "batch.pt")
    assert_same(TensorDict(torch.load(tmp_path / "batch.pt")), expected)
    assert_same(batch.share_memory_(), expected)


def test_iteration_stops_at_the_first_whole_step_past_total_frames():
    assert [batch.numel() for batch in collector_on("tensor", total_frames=40)] == [18, 18, 6]


@pytest.mark.parametrize("kind", ["tensor", "gymnasium"])
def test_a_captured_policy_follows_its_weights(kind, no_compiler):
    collector = collector_on(kind, compile=True)
    collector.collect(6)
    weights = TensorDict.from_module(collector.policy).data.clone().zero_()
    collector.update_policy_weights_(weights)
    assert not collector.collect(6)["action"].any()
    collector.policy.module.bias = nn.Parameter(torch.full((1,), 0.25))
    assert collector.collect(6)["action"].eq(0.25).all()


def test_the_policy_explores_in_eval_mode_and_keeps_its_other_outputs():
    class Probe(nn.Module):
        def forward(self, observation):
            assert not (self.training or torch.is_grad_enabled())
            assert exploration_type() == ExplorationType.RANDOM
            return observation / 10, 2 * observation

    policy = TensorDictModule(Probe(), ["observation"], ["action", ("extra", "doubled")])
    batch = collector_on("tensor", policy=lambda _: policy).collect(18)
    assert torch.equal(batch["extra", "doubled"], 2 * batch["observation"])
    assert policy.module.training


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("kind", SAVABLE)
def test_a_recurrent_policy_forgets_at_the_start_of_an_episode(kind, compile, no_compiler):
    collector = collector_on(kind, policy=lambda _: StepsSinceReset(), compile=compile)
    batch = torch.cat([collector.collect(18), collector.collect(18)], dim=1)
    steps = batch["steps"]
    assert torch.equal(steps == 0, batch["is_init"])
    assert torch.equal(steps[:, 1:], (steps[:, :-1] + 1) * ~batch["next", "done"][:, :-1])


@pytest.mark.parametrize("kind", SOURCES)
def test_a_partial_reset_starts_new_episodes_in_those_rows(kind):
    collector = collector_on(kind, policy=lambda _: lambda td: td.set("action", torch.zeros(3, 1)))
    before = collector.collect(3)[:, 0]
    collector.reset([1])
    after = collector.collect(3)[:, 0]
    kept = (after["observation"] == before["next", "observation"]).all(-1)
    assert kept.tolist() == [True, False, True]
    assert after["is_init"][:, 0].tolist() == [False, True, False]
    assert after["collector", "traj_ids"].tolist() == [0, 3, 2]


@pytest.mark.parametrize("policy", [linear_policy, lambda _: StepsSinceReset()])
@pytest.mark.parametrize("kind", SAVABLE)
def test_a_saved_state_continues_bit_for_bit(kind, policy, tmp_path, no_compiler):
    collector = collector_on(kind, policy=policy, compile=True)
    collector.collect(15)
    write_tree(tmp_path / "state", "checkpoint", collector.state_dict())
    expected = collector.collect(30)
    collector.load_state_dict(read_tree(tmp_path / "state", "checkpoint"))  # under a captured graph
    assert_same(collector.collect(30), expected)
    fresh = collector_on(kind, policy=policy, seed=1)
    fresh.load_state_dict(read_tree(tmp_path / "state", "checkpoint"))
    assert fresh.restorable
    assert_same(fresh.collect(30), expected)


def test_an_env_that_cannot_be_saved_is_reset():
    env = make_env(partial(Counter, 9))
    collector = DeviceCollector(env, linear_policy(env), frames_per_batch=3, compile=False)
    collector.next()
    assert not collector.restorable
    collector.load_state_dict(collector.state_dict())
    batch = collector.next()[0]
    assert batch["observation"][:, 0].tolist() == [0, 1, 2]
    assert batch["collector", "traj_ids"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("env_id", CLASSIC_TASKS)
def test_collection_stays_on_the_device(env_id):
    env = meta_env(env_id, num_envs=4)
    collector = DeviceCollector(env, linear_policy(env, Noisy), frames_per_batch=8, compile=False)
    with StaysOnDevice():
        batch = collector.collect(8)
    assert all(value.is_meta for value in batch.values(True, True))


@pytest.mark.parametrize(("base", "method"), [(Counter, "step"), (Slider, "transition")])
def test_an_exception_in_the_env_keeps_its_traceback(base, method, no_compiler):
    def faulty_step(*_):
        raise ZeroDivisionError

    env = make_env(type("Faulty", (base,), {method: faulty_step}))
    with pytest.raises(ZeroDivisionError) as caught:
        DeviceCollector(env, linear_policy(env), frames_per_batch=2).next()
    assert traceback.extract_tb(caught.tb)[-1].name == "faulty_step"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames_per_batch": 10}, "frames_per_batch is 10, but .* multiple of the 3"),
        ({"total_frames": 0}, "total_frames is 0"),
        ({"policy": lambda _: None}, "policy is None"),
        ({"policy": lambda _: lambda td: td}, r"an 'action' of shape \[3, 1\]"),
        ({"policy": lambda _: lambda td: td.set("action", torch.zeros(3))}, r"wrote .*\[3\]"),
        ({"policy": lambda _: lambda td: td.set("action", td["is_init"] + 0)}, "wrote .*int64"),
        ({"policy": lambda _: nn.Linear(1, 1)}, "Wrap it in tensordict.nn.TensorDictModule"),
    ],
)
def test_bad_input_names_its_fix(options, message):
    with pytest.raises(InputError, match=message):
        collector_on(**{"kind": "tensor", **options}).next()


def test_a_state_of_another_size_is_refused():
    env = Slider(2)
    other = DeviceCollector(env, linear_policy(env), frames_per_batch=2)
    with pytest.raises(InputError, match="of 2 environments, but this one has 3"):
        collector_on("tensor").load_state_dict(other.state_dict())


def many_envs(env_id, device, kind=Noisy, backend="auto"):
    env = make_env(env_id, num_envs=64, device=device, backend=backend, seed=0)
    return DeviceCollector(
        env, linear_policy(env, kind), frames_per_batch=640, compile=device == "cuda"
    )


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["batched", "gymnasium"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "MountainCarContinuous-v0", "Pendulum-v1"])
def test_cuda_collects_what_the_cpu_does(env_id, backend):
    cpu, gpu = (many_envs(env_id, device, nn.Linear, backend) for device in ("cpu", "cuda"))
    for _ in range(3):  # few steps, since the pendulum amplifies rounding errors
        batch = gpu.collect(5 * 64)
        assert all(value.is_cuda for value in batch.values(True, True))
        assert_same(batch, cpu.collect(5 * 64), tolerance=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_cuda_collection_never_waits_for_the_device(env_id):
    collector = many_envs(env_id, "cuda")
    collector.collect(640)  # compiling does wait
    with no_host_syncs():
        batch = collector.collect(300 * 64)
    assert batch["next", "done"].any()


@pytest.mark.cuda
def test_cuda_noise_and_resets_vary_between_graph_replays():
    collector = many_envs("Pendulum-v1", "cuda")
    collector.policy.module.requires_grad_(False).weight.zero_()
    batch = collector.collect(401 * 64)
    assert batch["action"].std(dim=1).min() > 0.8  # in time, for each env
    starts = batch["observation"][batch["is_init"][..., 0]]
    assert len(starts.unique(dim=0)) == 3 * 64
