import warnings
from functools import partial

import pytest
from gymnasium import wrappers
from torchrl.envs import GymWrapper, ParallelEnv, TransformedEnv, VecNormV2

from modularl_td3 import make_env, train
from modularl_td3.envs.gym.pitfalls import warn_of_statistics
from tests.envs.toys import BATCHINGS, Counter, Plain, Slider

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def normalised(**options):
    return TransformedEnv(Plain(), VecNormV2(["observation"], **options))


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
        *((source, None) for source in (frozen, Plain, Slider, Counter)),
    ],
)
def test_statistics_that_evaluation_would_lack_are_warned_of(source, name):
    env = make_env(source)
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_of_statistics(env)
    env.close(raise_if_closed=False)
    found = [str(one.message).split()[3] for one in caught if "statistics" in str(one.message)]
    assert found == ([name] if name else [])


def test_a_run_gives_that_warning(tmp_path):
    with pytest.warns(UserWarning, match="statistics of VecNormV2 are not saved"):
        train(normalised, out=tmp_path, compile=False, steps=3, warmup_steps=2, eval_every=0)
