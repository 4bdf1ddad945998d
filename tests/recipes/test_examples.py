"""The examples of a user's networks and of a user's recipe, as their docstrings run them."""

import pytest
import torch
from tensordict import TensorDict

from examples.own_recipe import SAC
from modularl_td3 import resume, train
from modularl_td3.cli import main
from modularl_td3.storage.metrics_file import read_metrics

pytestmark = pytest.mark.filterwarnings(
    "error:(?!Found no C.. compiler).*(eagerly|uncompiled|no effect)"
)

SHORT = "--warmup-steps 50 --updates-per-step 0.1 --batch-size 8 --buffer-size 200 --eval-every 0"
EXAMPLES = {
    "networks": "HalfCheetah-v5 --actor examples.own_networks:actor "
    "--critic examples.own_networks:critic(blocks=2,width=16)",
    "recipe": "Pendulum-v1 --recipe examples.own_recipe:SAC --initial-alpha 0.5",
}


@pytest.mark.parametrize("compiler", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_captured_resumes_and_exports(name, compiler, tmp_path, request):
    if not compiler:
        request.getfixturevalue("no_compiler")
    whole, half, file = tmp_path / "whole", tmp_path / "half", tmp_path / "policy.pt2"
    for out, steps in (whole, 150), (half, 100):
        assert main(f"train {EXAMPLES[name]} {SHORT} --steps {steps} --out {out}".split()) == 0
    run = resume(half, steps=150)
    state, expected = run.learner.state_dict(), resume(whole).learner.state_dict()
    torch.testing.assert_close(state, expected, atol=0, rtol=0)

    assert main(["export", str(half), str(file)]) == 0
    observation = run.replay_buffer[:5]["observation"]
    action = run.policy(TensorDict(observation=observation, batch_size=[5]))["action"]
    torch.testing.assert_close(torch.export.load(file).module()(observation), action)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_sac_learns_pendulum(seed, tmp_path):
    mean = train("Pendulum-v1", recipe=SAC, seed=seed, out=tmp_path).evaluate(50).mean().item()
    print(f"SAC, seed {seed}: {mean:.1f}")
    assert mean >= -200
    assert read_metrics(tmp_path / "metrics.csv")["alpha"][-1] < 1
