"""What holds for every backend: masked resets, seeding, snapshots and TorchRL's contract."""

import importlib.util

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import check_env_specs

from modularl_td3.envs.make import CLASSIC_TASKS, make_env
from modularl_td3.errors import InputError
from modularl_td3.storage.tensor_file import read_tree, write_tree
from tests.envs.toys import Counter, play, random_actions, rows, started

BOTH = [("Pendulum-v1", "batched"), ("Pendulum-v1", "gymnasium")]
CLASSIC = [(env_id, backend) for env_id in CLASSIC_TASKS for backend in ("batched", "gymnasium")]
OTHER_CLASSIC = [("Acrobot-v1", "gymnasium"), ("MountainCar-v0", "gymnasium")]
needs_mujoco = pytest.mark.skipif(not importlib.util.find_spec("mujoco"), reason="needs MuJoCo")
MUJOCO = [
    pytest.param(f"{task}-v5", "gymnasium", marks=needs_mujoco)
    for task in (
        *("Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "InvertedPendulum"),
        *("InvertedDoublePendulum", "Pusher", "Reacher", "Swimmer", "Walker2d"),
    )
]


@pytest.mark.parametrize(("env_id", "backend"), CLASSIC)
def test_specs_describe_what_the_env_returns(env_id, backend):
    check_env_specs(make_env(env_id, num_envs=2, backend=backend))


@pytest.mark.parametrize(("env_id", "backend"), BOTH)
def test_a_masked_reset_leaves_the_other_rows_alone(env_id, backend):
    calm, disturbed = started(env_id, backend), started(env_id, backend)
    for action in random_actions(calm, 5):
        expected = calm.advance(action).observation["observation"]
        last = disturbed.advance(action).observation["observation"]
        fresh = disturbed.reset(TensorDict(_reset=rows(0, 1, 0), observation=last, batch_size=[3]))
        assert torch.equal(fresh["observation"][::2], expected[::2])
        assert not torch.equal(fresh["observation"][1], last[1])
        assert torch.equal(fresh["is_init"], rows(0, 1, 0))


@pytest.mark.parametrize(("env_id", "backend"), BOTH)
def test_later_steps_change_no_tensor_that_was_handed_out(env_id, backend):
    env = started(env_id, backend)
    observation, *signals = env.advance(torch.ones(3, 1))
    tensors = [*observation.values(), *signals, *env.restart(rows(0, 0, 0)).values()]
    copies = [tensor.clone() for tensor in tensors]
    env.restart(rows(1, 1, 1))
    play(env, random_actions(env, 2))
    assert all(map(torch.equal, tensors, copies))


@pytest.mark.parametrize("backend", ["batched", "gymnasium"])
def test_episodes_depend_on_the_seed_alone(backend):
    used = started("CartPole-v1", backend, seed=5)
    actions = torch.ones(30, 3, dtype=torch.int64)  # each episode lasts about ten steps
    other_seed = play(used, actions)
    used.set_seed(0)
    used.reset()
    expected = play(started("CartPole-v1", backend), actions)
    assert torch.equal(play(used, actions), expected)
    assert not torch.equal(other_seed, expected)
    first_observations = expected[..., -4:][expected[..., 5].bool()]
    assert len(first_observations.unique(dim=0)) == len(first_observations) >= 6
    unseeded = [play(started("CartPole-v1", backend, seed=None), actions[:1]) for _ in range(2)]
    assert not torch.equal(*unseeded)


@pytest.mark.parametrize(("env_id", "backend"), [*CLASSIC, *OTHER_CLASSIC, *MUJOCO])
def test_a_saved_snapshot_continues_bit_for_bit(env_id, backend, tmp_path):
    def build(seed):
        env = make_env(env_id, num_envs=2, backend=backend, seed=seed)
        if backend == "batched":
            env.max_episode_steps = 12
        else:
            for member in env.envs:
                member._max_episode_steps = 12
        return env

    env, restored = build(seed=0), build(seed=1)
    env.reset()
    play(env, random_actions(env, 7))
    last = env.restart(rows(0, 1))
    write_tree(tmp_path / "env", "checkpoint", env.snapshot())
    actions = random_actions(env, 15)
    expected = play(env, actions)

    restored.restore(read_tree(tmp_path / "env", "checkpoint"))
    assert torch.equal(restored.restart(rows(0, 0))["observation"], last["observation"])
    assert torch.equal(play(restored, actions), expected)


@pytest.mark.parametrize(("env_id", "backend"), BOTH)
def test_a_snapshot_before_the_first_reset_keeps_the_seed(env_id, backend):
    env, restored = (make_env(env_id, backend=backend, seed=seed) for seed in (0, 1))
    restored.restore(env.snapshot())
    assert torch.equal(restored.reset()["observation"], env.reset()["observation"])


@pytest.mark.parametrize(("env_id", "backend"), BOTH)
@pytest.mark.parametrize(
    ("other_id", "other_backend", "num_envs"),
    [
        ("Pendulum-v1", "batched", 2),
        ("Pendulum-v1", "gymnasium", 2),
        ("MountainCarContinuous-v0", "batched", 3),
        ("MountainCarContinuous-v0", "gymnasium", 3),
    ],
)
def test_a_snapshot_of_another_env_is_refused(env_id, backend, other_id, other_backend, num_envs):
    snapshot = started(other_id, other_backend, num_envs=num_envs).snapshot()
    with pytest.raises(InputError, match="Restore it"):
        started(env_id, backend).restore(snapshot)


@pytest.mark.parametrize(
    "source",
    [
        Counter,
        lambda: gym.wrappers.NormalizeReward(gym.make("Pendulum-v1")),
        lambda: gym.wrappers.vector.ClipAction(gym.make_vec("Pendulum-v1", 3)),
    ],
)
def test_unknown_state_is_never_passed_off_as_saved(source):
    env = started(source, "auto")
    assert env.snapshot() is None
    with pytest.raises(InputError, match="Reset it instead"):
        env.restore(started("Pendulum-v1", "gymnasium").snapshot())
