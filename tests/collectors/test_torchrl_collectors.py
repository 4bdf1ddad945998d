"""The acting modules and postprocs under TorchRL's collectors and weight-sync schemes."""

from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.envs import ParallelEnv, SerialEnv
from torchrl.modules import OrnsteinUhlenbeckProcessModule
from torchrl.weight_update import (
    MultiProcessWeightSyncScheme,
    NoWeightSyncScheme,
    SharedMemWeightSyncScheme,
)

import modularl_td3 as td3
from tests.collectors.counting import LENGTH, make_counting_env, make_policy

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

SCHEMES = {
    "shared": partial(SharedMemWeightSyncScheme, atomic=False),
    "atomic": partial(SharedMemWeightSyncScheme, atomic=True),
    "queues": MultiProcessWeightSyncScheme,
    "none": NoWeightSyncScheme,
}


def assert_each_env_has_its_own_state(rows):
    """An observation is (a number for the episode, the step in it)."""
    episode, step = rows["observation"].unbind(-1)
    before = step[:, None] - torch.tensor([2.0, 1, 0])
    filled = (before >= 0).float()
    expected = torch.stack([episode[:, None] * filled, before * filled, filled], dim=-1)
    assert_close(rows["history"], expected)
    for number in episode.unique():
        own = rows[episode == number]
        # With θ = 0 and a σ that has decayed, the sum of the draws stands still.
        late = own["ou"][own["gaussian"].flatten() == 0]
        assert len(late.unique()) <= 1
        spread = own["per_episode"].std(-1)
        assert (spread.max() / spread.min()) < 1.3
    assert not [key for key in rows.keys() if key.startswith("_")]  # noqa: SIM118


def collect(collector, batches):
    try:
        found = []
        for _, batch in zip(range(batches), collector, strict=False):
            found.append(batch.clone().reshape(-1))
            collector.update_policy_weights_()
        return torch.cat(found)
    finally:
        collector.shutdown()


def assert_all_is_right(collector, batches):
    rows = collect(collector, batches)
    assert_each_env_has_its_own_state(rows)
    first, last = rows[:4], rows[-4:]
    assert first["gaussian"].all() and not last["gaussian"].any()
    assert not last["greedy"].any() and rows["greedy"].any()
    ahead = (LENGTH - rows["observation"][:, 1]).clamp(max=3)
    assert_close(rows["steps_to_next_obs"].flatten().float(), ahead)
    assert_close(
        rows["next", "observation"], rows["observation"] + ahead[:, None] * torch.eye(2)[1]
    )


def policy_for(called_before):
    policy = make_policy()
    if called_before:
        policy(make_counting_env().reset())
    return policy


@pytest.mark.parametrize("called_before", [False, True])
@pytest.mark.parametrize("kind", [Collector, td3.DeviceCollector])
def test_in_one_process(kind, called_before, no_compiler):
    env, nstep = SerialEnv(2, make_counting_env), td3.NStep(3, 0.9)
    collector = kind(env, policy_for(called_before), frames_per_batch=10)
    rows = torch.cat([nstep(collector.next()).reshape(-1) for _ in range(6)])
    assert_each_env_has_its_own_state(rows)
    assert rows["ou"][rows["gaussian"] == 0].any()  # σ reached 0 in the middle of an episode


@pytest.mark.processes
@pytest.mark.parametrize(
    ("kind", "scheme", "called_before"),
    [
        # Starting workers takes seconds, so half of the combinations are left to `make slow`.
        pytest.param(kind, scheme, called, marks=[pytest.mark.slow] * ((k + s + called) % 2))
        for k, kind in enumerate([MultiSyncCollector, MultiAsyncCollector])
        for s, scheme in enumerate(SCHEMES)
        for called in (False, True)
    ],
)
def test_in_workers(kind, scheme, called_before):
    policy = policy_for(called_before)
    local = {"policy_factory": make_policy} if scheme == "none" else {"policy": policy}
    collector = kind(
        [make_counting_env] * 2,
        **local,
        frames_per_batch=10,
        postproc=td3.NStep(3, 0.9),
        weight_sync_schemes={"policy": SCHEMES[scheme]()},
    )
    assert_all_is_right(collector, batches=16)


@pytest.mark.processes
def test_on_a_parallel_env():
    collector = Collector(
        ParallelEnv(2, make_counting_env),
        make_policy(),
        frames_per_batch=10,
        postproc=td3.NStep(3, 0.9),
    )
    assert_all_is_right(collector, batches=10)


def test_two_collectors_may_take_turns_with_one_policy():
    policy = make_policy()
    collectors = [Collector(make_counting_env(), policy, frames_per_batch=3) for _ in range(2)]
    rows = [collector.next().clone() for _ in range(6) for collector in collectors]
    assert_each_env_has_its_own_state(torch.cat(rows))


def test_torchrls_own_noise_keeps_its_state_in_the_device_collector(no_compiler):
    def actions(kind):
        env = td3.make_env("Pendulum-v1", num_envs=2, seed=0)
        still = TensorDictModule(lambda x: 0 * x[..., :1], ["observation"], ["action"])
        noise = OrnsteinUhlenbeckProcessModule(env.action_spec, safe=False)
        collector = kind(env, TensorDictSequential(still, noise), frames_per_batch=20)
        torch.manual_seed(0)
        return collector.next()["action"]

    assert_close(actions(td3.DeviceCollector), actions(Collector))


def test_new_weights_leave_the_device_collectors_count_alone():
    policy = make_policy()
    weights = {name: value.clone() for name, value in policy.state_dict().items()}
    collector = td3.DeviceCollector(make_counting_env(), policy, frames_per_batch=9, compile=False)
    collector.next()
    collector.update_policy_weights_(weights)
    assert policy[2].env_steps == 9
