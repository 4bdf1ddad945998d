import pickle

import gymnasium as gym
import pytest
import torch

from modularl_td3.envs.classic.pendulum import Pendulum
from modularl_td3.envs.gym.single import GymnasiumEnvs
from modularl_td3.envs.make import _takes_batched, bind_env, make_env, make_evaluation_env
from modularl_td3.errors import InputError


def pendulum(g=10.0):
    return gym.make("Pendulum-v1", g=g)


class Scaled(Pendulum):
    def __init__(self, num_envs, device, scale=1.0):
        super().__init__(num_envs, device)
        self.scale = scale

    def observe(self, state):
        return self.scale * super().observe(state)


def evaluation_env(env, **options):
    return make_evaluation_env(env, num_envs=2, device="cpu", seed=0, **options)


@pytest.mark.parametrize("source", ["Pendulum-v1", "PendulumNoVel-v1", pendulum])
@pytest.mark.parametrize("make", [make_env, evaluation_env])
def test_arguments_reach_every_gymnasium_env(make, source):
    assert {env.unwrapped.g for env in make(source, env_kwargs={"g": 3.0}).envs} == {3.0}
    assert {env.unwrapped.g for env in make(source, env_kwargs={"g": 4.0}).envs} == {4.0}
    assert gym.spec("Pendulum-v1").kwargs == {}


@pytest.mark.parametrize("make", [make_env, evaluation_env])
def test_arguments_reach_a_tensor_env(make):
    assert not make(Scaled, env_kwargs={"scale": 0.0}).reset()["observation"].any()


@pytest.mark.parametrize(
    ("source", "backend", "kind"),
    [
        ("Pendulum-v1", "auto", Pendulum),
        ("Pendulum-v1", "gymnasium", GymnasiumEnvs),
        (Pendulum, "auto", Pendulum),
    ],
)
def test_every_backend_takes_a_time_limit(source, backend, kind):
    env = make_env(source, backend=backend, env_kwargs={"max_episode_steps": 3})
    truncated = env.rollout(7, break_when_any_done=False)["next", "truncated"]
    assert type(env) is kind
    assert truncated.flatten().nonzero().flatten().tolist() == [2, 5]


def test_a_limit_can_be_lifted():
    assert make_env("Pendulum-v1", env_kwargs={"max_episode_steps": -1}).rollout(201).numel() == 201


def test_a_bound_id_needs_no_registration_and_can_be_bound_again(monkeypatch):
    with monkeypatch.context() as here:
        spec = gym.envs.registration.EnvSpec("Own-v0", gym.spec("Pendulum-v1").entry_point)
        here.setitem(gym.registry, "Own-v0", spec)
        sent = pickle.dumps(bind_env("Own-v0", {"g": 3.0, "max_episode_steps": 9}))
    (env,) = make_env(pickle.loads(sent), env_kwargs={"g": 5.0}).envs
    assert (env.unwrapped.g, env.spec.max_episode_steps) == (5.0, 9)


@pytest.mark.parametrize(
    ("source", "env_kwargs", "message"),
    [
        ("Pendulum-v1", {"gg": 1}, "'gg', which Pendulum-v1 does not take.*Did you mean 'g'"),
        ("Hopper-v5", {"ctrl_cost": 1}, "'ctrl_cost'.*Did you mean 'ctrl_cost_weight'"),
        ("CartPoleNoVel-v1", {"g": 1}, "'g', which CartPoleNoVel-v1 does not take"),
        ("Hopper-v5", {"xml_file": "absent.xml"}, "cannot build Hopper-v5 with.*absent.xml"),
        (pendulum, {"mass": 1}, "'mass', which pendulum does not take. It takes g."),
        (lambda: pendulum(), {"g": 1}, "'g', which <lambda> does not take"),
        (Scaled, {"scales": 1}, "Did you mean 'scale'"),
        (Scaled, {"num_envs": 4}, "'num_envs'"),
        ("Pendulum-v1", {"max_episode_steps": 0}, "max_episode_steps is 0"),
        ("Pendulum-v1", "g=3", "must be a dict"),
    ],
)
def test_bad_arguments_are_named(source, env_kwargs, message):
    with pytest.raises(InputError, match=message):
        make_env(source, env_kwargs=env_kwargs)


def test_a_fault_inside_a_function_keeps_its_traceback():
    with pytest.raises(TypeError, match="'mass'"):
        make_env(lambda g: pendulum(mass=g), env_kwargs={"g": 1})


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Hopper-v5"])
def test_a_batched_task_refuses_what_it_cannot_honour(env_id):
    with pytest.raises(InputError, match=f"batched {env_id} cannot take g "):
        make_env(env_id, backend="batched", env_kwargs={"g": 3.0, "max_episode_steps": 5})


def test_leaving_the_device_for_gymnasium_is_said():
    with pytest.warns(UserWarning, match="Gymnasium's runs, on the CPU"):
        assert not _takes_batched(
            bind_env("Hopper-v5", {"frame_skip": 2}), "auto", torch.device("cuda")
        )


@pytest.mark.parametrize(
    ("env_id", "env_kwargs"),
    [
        ("Pendulum-v1", {"g": 3.0}),
        ("Pendulum-v1", {}),
        ("CartPole-v1", {"sutton_barto_reward": True}),
        ("Ant-v5", {"frame_skip": 2, "reset_noise_scale": 0.3, "healthy_z_range": [0.1, 2.0]}),
    ],
)
def test_a_snapshot_goes_on_exactly(env_id, env_kwargs):
    env_kwargs = env_kwargs | {"max_episode_steps": 5}
    one, other = (make_env(env_id, seed=seed, env_kwargs=env_kwargs) for seed in (0, 1))
    action = one.action_spec.rand()

    def play(env, steps):
        for _ in range(steps):
            outcome = env.advance(action)
            yield outcome, env.restart(outcome.terminated | outcome.truncated)

    one.reset()
    list(play(one, 3))
    other.restore(one.snapshot())
    torch.testing.assert_close(list(play(other, 9)), list(play(one, 9)), rtol=0, atol=0)
