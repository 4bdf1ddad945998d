import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.data import Bounded
from torchrl.envs import ExplorationType, set_exploration_type

from modularl_td3.errors import InputError
from modularl_td3.objectives.noise import TargetNoise

SPEC = Bounded(torch.tensor([0.0, -100]), torch.tensor([1.0, 100]))


def draw(noise, action):
    rows = torch.tensor(action).expand(20_000, 2)
    return noise(TensorDict(action=rows))["action"] - rows


def test_noise_is_scaled_to_each_dimension():
    spread = draw(TargetNoise(SPEC, clip=9), [0.5, 0]).std(0)
    assert_close(spread, torch.tensor([0.1, 20]), rtol=0.02, atol=0)
    clipped = draw(TargetNoise(SPEC), [0.5, 0])
    assert clipped.amax(0).tolist() == (-clipped.amin(0)).tolist() == [0.25, 50]


def test_actions_stay_within_the_bounds():
    noise = draw(TargetNoise(SPEC), [0.0, 100])
    assert (noise[:, 0].min(), noise[:, 1].max()) == (0, 0)


def test_evaluation_does_not_turn_it_off():
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert draw(TargetNoise(SPEC).eval(), [0.5, 0]).std(0).all()


@pytest.mark.parametrize("high", [torch.inf, torch.finfo(torch.float32).max])
def test_unbounded_actions_are_refused(high):
    with pytest.raises(InputError, match="dimension 1"):
        TargetNoise(Bounded(torch.zeros(2), torch.tensor([1, high])))
