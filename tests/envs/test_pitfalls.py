from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from torchrl.envs import GymWrapper, ParallelEnv, TransformedEnv, VecNormV2

from modularl_td3 import InputError, make_env, train
from modularl_td3.envs.gym.pitfalls import statistics_fault
from tests.envs.toys import BATCHINGS, Counter, Plain, Slider

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def normalised(**options):
    return TransformedEnv(Plain(), VecNormV2(["observation"], **options))


class Centred(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))
        self.mean = np.zeros(3, np.float32)

    def observation(self, observation):
        self.mean += (observation - self.mean) / 100
        return observation - self.mean


def by_the_largest():
    seen = [1.0]
    return wrappers.TransformReward(Counter(), lambda r: seen.append(abs(r)) or r / sum(seen))


def noisy():
    env, noise = gym.make("Pendulum-v1"), np.random.default_rng()
    return wrappers.TransformReward(wrappers.TimeAwareObservation(env), lambda r: noise.normal(r))


def frozen():
    env = wrappers.NormalizeObservation(Counter())
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (normalised, "VecNormV2"),
        (lambda: TransformedEnv(Plain(batch_size=[2]), VecNormV2(["reward"])), "VecNormV2"),
        (lambda: ParallelEnv(1, normalised, mp_start_method="fork"), "VecNormV2"),
        (lambda: GymWrapper(wrappers.NormalizeReward(Counter())), "NormalizeReward"),
        *(
            (partial(batched, lambda: wrappers.NormalizeReward(Counter())), "NormalizeReward")
            for batched in BATCHINGS.values()
        ),
        *((source, None) for source in (frozen, noisy, Plain, Slider, Counter)),
        (Centred, "Centred"),
        (by_the_largest, "TransformReward"),
    ],
)
def test_statistics_that_a_policy_would_lack_are_found(source, name):
    fault = statistics_fault(env := make_env(source))
    env.close(raise_if_closed=False)
    assert (fault and fault.split()[0]) == name


def test_a_run_refuses_them(tmp_path):
    with pytest.raises(InputError, match=r"VecNormV2 keeps statistics.*normalize=True"):
        train(normalised, out=tmp_path, compile=False, steps=3, warmup_steps=2, eval_every=0)
