"""Resets, snapshots and fault reports of the MuJoCo Warp tasks."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import check_env_specs

from modularl_td3.collectors.device import DeviceCollector
from modularl_td3.envs.make import make_env
from modularl_td3.envs.mujoco import TASKS, make_task
from modularl_td3.errors import InputError, RunError
from modularl_td3.storage.tensor_file import read_tree, write_tree
from tests.envs.toys import no_host_syncs, play, rows, started

pytest.importorskip("mujoco_warp")
pytestmark = pytest.mark.warp


def random_actions(env, steps):
    generator = torch.Generator().manual_seed(steps)
    unit = 2 * torch.rand(steps, *env.action_spec.shape, generator=generator) - 1
    return unit.to(env.device) * env.action_spec.space.high


@pytest.mark.parametrize("env_id", TASKS)
def test_a_masked_reset_leaves_the_other_worlds_alone(env_id):
    calm, disturbed = started(env_id), started(env_id)
    for action in random_actions(calm, 30):
        expected, outcome = calm.advance(action), disturbed.advance(action)
        observation = disturbed.restart(rows(0, 1, 0))["observation"]
        assert torch.equal(outcome.reward[::2], expected.reward[::2])
        assert torch.equal(observation[::2], expected.observation["observation"][::2])
        assert not torch.equal(observation[1], outcome.observation["observation"][1])


@pytest.mark.parametrize("env_id", ["HalfCheetah-v5", "Humanoid-v5"])
def test_episodes_depend_on_the_seed_alone(env_id):
    used = started(env_id, seed=5)
    actions = random_actions(used, 25)
    other_seed = play(used, actions)
    used.set_seed(0)
    used.reset()
    expected = play(started(env_id, seed=0), actions)
    assert torch.equal(play(used, actions), expected)
    assert not torch.equal(other_seed, expected)


def test_each_world_is_truncated_1000_steps_after_its_own_reset():
    env = started("HalfCheetah-v5", num_envs=2)
    ends = []
    for step in range(1, 1004):
        outcome = env.advance(torch.zeros(2, 6))
        ends += [(step, world) for world in outcome.truncated[:, 0].nonzero()[:, 0].tolist()]
        assert not outcome.terminated.any()
        env.restart(outcome.truncated | rows(0, step == 2))
    assert ends == [(1000, 0), (1002, 1)]


def test_later_steps_change_no_tensor_that_was_handed_out():
    env = started("Ant-v5")
    observation, *signals = env.advance(torch.ones(3, 8))
    tensors = [*observation.values(), *signals, *env.restart(rows(0, 0, 0)).values()]
    copies = [tensor.clone() for tensor in tensors]
    env.restart(rows(1, 1, 1))
    play(env, random_actions(env, 2))
    assert all(map(torch.equal, tensors, copies))


def push(tensordict):
    return tensordict.set("action", torch.sin(1000 * tensordict["observation"][:, :1]))


@pytest.mark.filterwarnings("error:.*runs eagerly", "ignore:.*compiler")
def test_both_collectors_see_the_true_final_observations(no_compiler):
    check_env_specs(started("InvertedPendulum-v5"))
    batch, theirs = (
        kind(started("InvertedPendulum-v5"), push, frames_per_batch=120).next()
        for kind in (DeviceCollector, partial(Collector, trust_policy=True))
    )
    torch.testing.assert_close(batch.to_dict(), theirs.to_dict(), rtol=0, atol=0)
    ended = batch["next", "terminated"][..., 0]
    assert ended.sum() > 3
    assert torch.equal(batch["next", "observation"][..., 1].abs() > 0.2, ended)
    assert batch["observation"][:, 1:][ended[:, :-1]].abs().max() <= 0.01


@pytest.mark.parametrize("env_id", TASKS)
def test_a_saved_snapshot_continues_bit_for_bit(env_id, tmp_path):
    env, restored = started(env_id), make_task(env_id, num_envs=3)
    play(env, random_actions(env, 17))
    env.restart(rows(0, 1, 0))
    write_tree(tmp_path / "env", "checkpoint", env.snapshot())
    restored.restore(read_tree(tmp_path / "env", "checkpoint"))
    actions = random_actions(env, 30)
    assert torch.equal(play(restored, actions), play(env, actions))


def test_a_new_process_starts_warp_in_silence(tmp_path):
    make_task("HalfCheetah-v5")  # the first build of the kernels is announced
    script = "from modularl_td3.envs.mujoco import *; make_task('HalfCheetah-v5').rollout(2)"
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", script]
    process = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    said = re.sub(r".*TorchRL support for torch<.*\n.*\n", "", process.stderr)  # its own warning
    assert (process.returncode, process.stdout, said) == (0, "", "")
    assert not list(tmp_path.iterdir())


def test_a_snapshot_keeps_the_time_limit_and_the_last_observation():
    env, restored = started("Ant-v5"), started("Ant-v5", seed=1)
    env.max_episode_steps = restored.max_episode_steps = 2
    last = env.advance(torch.ones(3, 8)).observation["observation"]
    restored.restore(env.snapshot())
    assert torch.equal(restored.restart(rows(0, 0, 0))["observation"], last)
    assert restored.advance(torch.ones(3, 8)).truncated.all()


def test_a_snapshot_of_another_env_is_refused():
    snapshot = started("HalfCheetah-v5").snapshot()
    with pytest.raises(InputError, match="'HalfCheetah', not of the batched Walker2d"):
        started("Walker2d-v5").restore(snapshot)  # the shapes are the same
    with pytest.raises(InputError, match=r"qpos is \[3, 9\].*needs \[2, 9\]"):
        started("HalfCheetah-v5", num_envs=2).restore(snapshot)


def test_a_constraint_overflow_is_reported(capfd):
    env = started("HalfCheetah-v5")
    capfd.readouterr()
    env.data.qpos[1, 1] = -2  # under the floor, where all 16 capsule ends make contact
    with pytest.raises(RunError, match=r"1 of 3 .*world 1.*HalfCheetah.max_constraints"):
        env.advance(torch.zeros(3, 6))
    assert capfd.readouterr() == ("", "")


def test_a_contact_overflow_is_reported(monkeypatch):
    monkeypatch.setattr("modularl_td3.envs.mujoco.tasks.Walker2d.max_contacts", 1)
    env = started("Walker2d-v5")
    with pytest.raises(RunError, match=r"Walker2d\.max_contacts"):
        play(env, torch.zeros(20, 3, 6))


@pytest.mark.parametrize("speed", [torch.nan, torch.inf, 1e8])
def test_a_diverged_world_is_reported_until_a_restore(speed):
    env = started("InvertedPendulum-v5")
    good = env.snapshot()
    env.data.qvel[2, 1] = speed
    with pytest.raises(RunError, match=r"world 2\) diverged"):
        env.advance(torch.zeros(3, 1))
    env.reset()
    with pytest.raises(RunError, match="diverged"):
        env.snapshot()
    env.restore(good)
    assert env.advance(torch.zeros(3, 1)).reward.tolist() == [[1], [1], [1]]


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_bad_action_is_named_as_the_cause(value):
    env = started("InvertedPendulum-v5")
    with pytest.raises(RunError, match=r"world 1\) got a NaN or infinite action"):
        env.advance(torch.tensor([[0], [value], [0]]))


def assert_faults_wait_for_the_check(env):
    env.data.qpos[1, 1] = -2
    for _ in range(2):  # a reset in between must not hide the fault
        reward = env.advance(torch.zeros(3, 6, device=env.device)).reward
        assert reward.isnan()[:, 0].tolist() == [False, True, False]
        env.reset()
    with pytest.raises(RunError, match="world 1"):
        env.check_health()


def test_unread_faults_spoil_the_reward():
    env = started("HalfCheetah-v5")
    env._may_sync = False  # as on CUDA
    assert_faults_wait_for_the_check(env)


def test_bad_input_names_its_fix(monkeypatch):
    with pytest.raises(InputError, match="Did you mean 'Hopper-v5'"):
        make_task("Hopper-v4")
    with pytest.raises(InputError, match="num_envs is 0"):
        make_task("Hopper-v5", num_envs=0)
    with pytest.raises(InputError, match="cannot run on meta"):
        make_task("Hopper-v5", device="meta")
    env = started("Hopper-v5")
    with pytest.raises(InputError, match=r"shape \[3\].*needs \[3, 3\]"):
        env.advance(torch.zeros(3))
    assert env.to("cpu") is env
    with pytest.raises(InputError, match="cannot move from cpu to meta"):
        env.to("meta")
    monkeypatch.setitem(sys.modules, "mujoco_warp", None)
    with pytest.raises(InputError, match="'warp' extra"):
        make_task("Hopper-v5")


def test_only_the_first_build_is_announced(tmp_path, monkeypatch, capsys):
    make_task("InvertedPendulum-v5")  # loads the kernels, so that the empty cache costs nothing
    capsys.readouterr()
    monkeypatch.setattr("warp.config.kernel_cache_dir", str(tmp_path))
    make_task("InvertedPendulum-v5")
    assert "Building the MuJoCo Warp kernels" in capsys.readouterr().err
    make_task("InvertedPendulum-v5")
    assert capsys.readouterr() == ("", "")


@pytest.mark.cuda
@pytest.mark.parametrize("env_id", TASKS)
def test_cuda_steps_like_the_cpu(env_id):
    cpu, gpu = started(env_id), started(env_id, device="cuda")
    for action in random_actions(cpu, 40)[:, None]:
        gpu.restore(cpu.snapshot())
        seen = play(gpu, action.cuda()).cpu()
        torch.testing.assert_close(seen, play(cpu, action), rtol=1e-2, atol=1e-2)
    gpu.check_health()


@pytest.mark.cuda
@pytest.mark.parametrize("env_id", TASKS)
def test_cuda_steps_and_resets_never_wait_for_the_device(env_id):
    env = started(env_id, num_envs=256, device="cuda")
    actions = random_actions(env, 40)
    with no_host_syncs():
        seen = play(env, actions)
    assert seen.isfinite().all()
    env.check_health()


@pytest.mark.cuda
def test_cuda_collection_takes_warp_and_never_waits_for_the_device():
    env = make_env("InvertedPendulum-v5", num_envs=64, device="cuda", seed=0)
    collector = DeviceCollector(env, push, frames_per_batch=64)
    collector.collect(2 * 64)  # compiling does wait
    with no_host_syncs():
        batch = collector.collect(40 * 64)
    assert batch["next", "terminated"].any()
    collector.check_health()


@pytest.mark.cuda
def test_cuda_follows_torchs_current_stream():
    cpu, gpu = started("HalfCheetah-v5"), started("HalfCheetah-v5", device="cuda")
    actions = random_actions(gpu, 3)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # on any other stream, Warp would step before the actions arrive
        seen = play(gpu, actions).cpu()
    torch.testing.assert_close(seen, play(cpu, actions.cpu()), rtol=1e-2, atol=1e-2)


@pytest.mark.cuda
def test_cuda_faults_spoil_the_reward():
    assert_faults_wait_for_the_check(started("HalfCheetah-v5", device="cuda"))
