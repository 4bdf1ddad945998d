"""Each recipe learns with its preset. A score is the mean of 50 episodes on Gymnasium's env."""

import pytest
import torch

from modularl_td3 import train

pytestmark = pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")

GOALS = {
    "td3": ("Pendulum-v1", {}, -200),
    "td3 on MuJoCo": ("InvertedPendulum-v5", {}, 950),
    "td3 pruned": ("Pendulum-v1", {"prune_sparsity": 0.9}, -200),
    "td3 with history": ("PendulumNoVel-v1", {}, -300),
    "td3-dense": ("Pendulum-v1", {"recipe": "td3-dense"}, -200),
    "td3-memories": ("MountainCarContinuous-v0", {"recipe": "td3-memories"}, 90),
    "fast-td3": ("Pendulum-v1", {"recipe": "fast-td3"}, -200),
    "fast-td3 on Warp": ("InvertedPendulum-v5", {"recipe": "fast-td3", "backend": "batched"}, 950),
    "td7": ("Pendulum-v1", {"recipe": "td7"}, -200),
    "ddpg": ("Pendulum-v1", {"recipe": "ddpg"}, -200),
    "dqn": ("CartPole-v1", {"recipe": "dqn"}, 450),
    "ppo-transformer": ("CartPoleNoVel-v1", {"recipe": "ppo-transformer"}, 450),
}
# The setting that takes away the part that the task is meant to need.
ABLATIONS = {
    "td3 with history": {"history": 0},
    "td3-memories": {"success_updates_per_step": 0},
    "ppo-transformer": {"history": 0},
}


def score(name, out, **more):
    env, settings, _ = GOALS[name]
    run = train(env, out=out, eval_every=0, **settings | more)
    mean = run.evaluate(50).mean().item()
    print(f"{name} {more}: {mean:.1f} on {env} after {run.step:,} steps")
    return mean, run


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("name", GOALS)
def test_the_preset_reaches_its_goal(name, seed, tmp_path):
    mean, run = score(name, tmp_path / "run", seed=seed)
    if name in ABLATIONS:  # for the manual, whichever way it falls
        score(name, tmp_path / "without", seed=seed, **ABLATIONS[name])
    assert mean >= GOALS[name][2]
    if name == "td3 pruned":
        weights = torch.cat([w.flatten() for w in run.policy.parameters() if w.ndim == 2])
        assert (weights == 0).float().mean() == pytest.approx(0.9, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("where", [{}, {"ray_address": "local"}], ids=["processes", "ray"])
def test_two_workers_learn_pendulum(where, tmp_path):
    assert score("td3", tmp_path, workers=2, **where)[0] >= -200


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("name", ["td3", "fast-td3", "fast-td3 on Warp"])
def test_cuda_learns(name, tmp_path):
    assert score(name, tmp_path, device="cuda")[0] >= GOALS[name][2]
