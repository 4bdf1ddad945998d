from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs.utils import check_env_specs

from modularl_td3 import Architecture, DeviceCollector, InputError, RunError, make_env
from modularl_td3.envs.make import make_evaluation_env
from modularl_td3.envs.simulators.spaces import actor_groups
from tests.envs import simulators
from tests.envs.simulators import Counters, IsaacLab, ManiSkill, ManiSkillVector, Masked, Mjlab

WITH_FINALS = {
    "Isaac Lab": (partial(IsaacLab, compute_final_obs=True), "policy"),
    "mjlab": (partial(Mjlab, auto_reset=False), "actor"),
    "ManiSkill": (ManiSkill, "observation"),
    "ManiSkill's vector env": (ManiSkillVector, "observation"),
    "the same, without resets": (partial(ManiSkillVector, auto_reset=False), "observation"),
    "Gymnasium's masks": (Masked, "policy"),
}


@pytest.fixture(autouse=True)
def no_simulation(monkeypatch):
    monkeypatch.setattr(IsaacLab, "instances", 0)


def collect(env, key="policy", actions=(0.0, 0.0), kind=None):
    act = TensorDictModule(lambda _: torch.tensor(actions)[:, None], [key], ["action"])
    kind = kind or partial(DeviceCollector, compile=False)
    return next(iter(kind(env, act, frames_per_batch=14))).apply(lambda value: value.squeeze(-1))


@pytest.mark.parametrize("kind", [None, Collector])
@pytest.mark.parametrize("name", WITH_FINALS)
def test_transitions_are_true(name, kind):
    build, key = WITH_FINALS[name]
    env = make_env(build, num_envs=2, action_limit=1)
    batch = collect(env, key, kind=kind)
    assert batch[key].tolist() == [[0, 1, 2, 0, 1, 2, 0], [0, 1, 2, 3, 0, 1, 2]]
    assert batch["next", key].equal(batch[key] + 1)
    assert batch["next", "reward"].equal(batch[key] + 1)
    assert batch["next", "truncated"].nonzero().tolist() == [[0, 2], [0, 5], [1, 3]]
    assert not batch["next", "terminated"].any()
    assert batch["is_init"].equal(batch[key] == 0)


@pytest.mark.parametrize("name", WITH_FINALS)
def test_it_is_a_torchrl_env_whose_reset_starts_every_row(name):
    build, key = WITH_FINALS[name]
    env = make_env(build, num_envs=2, action_limit=0.5, seed=0)
    check_env_specs(env)
    for steps in (1, 3):  # after 3, one row has just reset itself
        env.rollout(steps)
        assert not env.reset()[key].any()


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (IsaacLab, "compute_final_obs"),
        (lambda num_envs: gym.wrappers.OrderEnforcing(IsaacLab(num_envs)), "compute_final_obs"),
        (Mjlab, "auto_reset = False"),
    ],
)
def test_a_simulator_known_to_hide_final_observations_is_refused_and_closed(build, fix):
    with pytest.raises(InputError, match=f"no final observation.*{fix}.*drop_time_outs"):
        make_env(build, num_envs=2)
    assert not IsaacLab.instances


def test_any_other_is_refused_when_its_first_episode_ends():
    with pytest.raises(InputError, match=r"no final observation.*drop_time_outs"):
        collect(make_env(Counters, num_envs=2))


def test_a_report_that_stops_is_named():
    class Forgetful(Counters):
        def report(self, ended):
            return {} if ended[1] else {"final_obs": self.copied()}

    env = make_env(Forgetful, num_envs=2)
    collect(env)
    with pytest.raises(RunError, match="no final observation"):
        env.check_health()


def test_with_drop_time_outs_no_row_leads_into_the_next_episode():
    batch = collect(make_env(IsaacLab, num_envs=2, drop_time_outs=True), actions=(0.0, 1.0))
    assert batch["next", "policy"][0].nan_to_num(-1).tolist() == [1, 2, -1, 1, 2, -1, 1]
    assert batch["next", "terminated"][1].all() and batch["next", "policy"][1].isfinite().all()


def test_the_time_out_of_a_finite_horizon_terminates():
    batch = collect(make_env(partial(IsaacLab, is_finite_horizon=True), num_envs=2))
    assert batch["next", "terminated"].nonzero().tolist() == [[0, 2], [0, 5], [1, 3]]
    assert not batch["next", "truncated"].any()


@pytest.mark.parametrize("drops", [False, True])
def test_steps_stay_on_the_device(drops):
    """A meta tensor has no values to read or to give to NumPy."""
    simulator = IsaacLab(2, "meta", compute_final_obs=not drops)
    simulator.single_action_space = gym.spaces.Discrete(2)  # TorchRL reads a Box's bounds
    env = make_env(lambda: simulator, device="meta", drop_time_outs=drops)
    for _ in range(2):
        outcome = env.advance(torch.zeros(2, 1, device="meta"))
        assert env.restart(outcome.terminated | outcome.truncated)["policy"].is_meta


def test_a_simulator_on_another_device_is_named():
    with pytest.raises(InputError, match="Set device to 'meta'"):
        make_env(lambda: ManiSkill(2, device="meta"))


@pytest.mark.parametrize(
    ("groups", "seen"),
    [
        (["policy", "critic"], ("policy",)),
        (["actor", "camera", "critic"], ("actor",)),
        (["state", "privileged_state"], ("state",)),
        (["agent", "extra"], None),
        (["policy"], None),
    ],
)
def test_the_groups_that_an_actor_sees(groups, seen):
    assert actor_groups(groups) == seen


def test_default_networks_keep_the_critics_group_from_the_actor():
    env = make_env(partial(Mjlab, auto_reset=False), num_envs=2, action_limit=2)
    architecture = Architecture.from_env(env)
    assert architecture.observation_keys == ["actor"]
    assert architecture.for_critic().observation_keys == ["actor", "critic"]
    assert (architecture.action_low, architecture.action_high) == ((-2,), (2,))
    assert Architecture.from_env(env, actor_keys=["critic"]).observation_keys == ["critic"]


def test_the_seed_reaches_the_first_reset_only():
    env = make_env(ManiSkill, num_envs=2, seed=5)
    env.reset(), env.reset()
    assert env.simulator.seeds == [5]


def test_a_simulator_has_one_user_at_a_time():
    simulator = ManiSkill(2)
    env = make_env(lambda: simulator)
    with pytest.raises(InputError, match="still in use"):
        make_env(lambda: simulator)
    env.close()
    assert simulator.closed


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda o, r, *rest: (o, r, *rest[1:]), "returns 4 values"),
        (lambda o, r, *rest: (o, r.numpy(), *rest), "reward is a ndarray"),
        (lambda o, *rest: (o[:1], *rest), r"shape \[1, 1\] for 'observation'"),
        (lambda o, *rest: (o.long(), *rest), "torch.int64"),
    ],
)
def test_a_step_outside_the_contract_is_named(spoil, fault):
    class Spoilt(ManiSkill):
        def step(self, action):
            return spoil(*super().step(action))

    with pytest.raises(InputError, match=fault):
        collect(make_env(Spoilt, num_envs=2), "observation")


def test_a_reset_that_ignores_its_mask_is_named():
    class Deaf(Masked):
        reset = Counters.reset

    with pytest.raises(InputError, match="changed every row"):
        collect(make_env(Deaf, num_envs=2))


@pytest.mark.parametrize("option", [{"action_limit": 1}, {"drop_time_outs": True}])
def test_a_simulators_options_are_refused_elsewhere(option):
    with pytest.raises(InputError, match=f"{next(iter(option))} is for a simulator"):
        make_env("Pendulum-v1", **option)


def test_a_registered_simulator_is_built_and_scored_by_its_id(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Counters-v0", ManiSkill)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    given = {"env_kwargs": {"num_envs": 3}}
    assert make_env(spec.id, **given).batch_size == (3,)
    assert make_evaluation_env(spec.id, num_envs=1, device="cpu", seed=0, **given).num_envs == 3


def test_the_episode_logs_in_mjlabs_reset_are_logged():
    class Logging(simulators.Mjlab):
        def reset(self, **options):
            return super().reset(**options)[0], {"log": {"Episode_Reward/speed": torch.tensor(7.0)}}

    env = make_env(lambda: Logging(3, auto_reset=False), action_limit=1)
    collector = DeviceCollector(env, env.rand_action, frames_per_batch=60, compile=False)
    assert not collector.take_info()
    collector.next()
    assert collector.take_info()["info/log/Episode_Reward/speed"] == 7


def test_envpool_is_a_vector_env_whose_masked_reset_gives_only_those_rows():
    class Pool(gym.vector.VectorEnv, gym.Env):
        num_envs, metadata = 3, {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        single_observation_space = single_action_space = gym.spaces.Box(-9, 9, (1,))

        def reset(self, *, seed=None, options=None):
            rows = (options or {}).get("reset_mask", np.ones(3, bool))
            counts[rows] = 0
            return counts[rows], {}

        def step(self, action):
            counts[:] += 1
            return counts.copy(), np.zeros(3), counts[:, 0] == [1, 2, 3], np.zeros(3, bool), {}

    counts = np.zeros((3, 1), np.float32)
    env = make_env(Pool)
    batch = DeviceCollector(env, env.rand_action, frames_per_batch=12, compile=False).next()
    assert batch["observation"][..., 0].tolist() == [[0, 0, 0, 0], [0, 1, 0, 1], [0, 1, 2, 0]]
