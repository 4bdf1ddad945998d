import sys
from functools import partial

import gymnasium as gym
import pytest
import torch
from torchrl.envs import PendulumEnv

from modularl_td3.envs.classic.pendulum import Pendulum
from modularl_td3.envs.gym.single import GymnasiumEnvs
from modularl_td3.envs.make import make_env, make_evaluation_env
from modularl_td3.errors import InputError
from tests.envs.toys import Counter, Slider

SHARED = Counter()


@pytest.mark.parametrize(
    ("source", "backend", "kind"),
    [
        ("Pendulum-v1", "auto", Pendulum),
        ("Pendulum-v1", "gymnasium", GymnasiumEnvs),
        ("Acrobot-v1", "auto", GymnasiumEnvs),
        (Counter, "auto", GymnasiumEnvs),
        (Slider, "batched", Slider),
        (partial(Slider, device="cpu"), "auto", Slider),
    ],
)
def test_the_backend_decides_what_is_built(source, backend, kind):
    env = make_env(source, num_envs=3, backend=backend)
    assert (type(env), env.batch_size) == (kind, (3,))


def test_mujoco_on_the_cpu_is_gymnasiums_and_leaves_no_trace(tmp_path, monkeypatch, capfd, recwarn):
    pytest.importorskip("mujoco")
    monkeypatch.chdir(tmp_path)
    assert type(make_env("HalfCheetah-v5")) is GymnasiumEnvs
    assert (capfd.readouterr(), list(tmp_path.iterdir()), recwarn.list) == (("", ""), [], [])


def test_a_torchrl_env_is_batched_seeded_and_marks_first_steps():
    first, second = (make_env(PendulumEnv, num_envs=2, seed=3).rollout(2) for _ in range(2))
    assert first["is_init"][..., 0].tolist() == [[True, False]] * 2
    assert torch.equal(first["th"][:, 0], second["th"][:, 0])


def test_an_id_may_name_the_module_that_registers_it(tmp_path, monkeypatch):
    register = "import gymnasium; gymnasium.register('Own-v0', 'tests.envs.toys:Counter')"
    (tmp_path / "own_tasks.py").write_text(register)
    (tmp_path / "broken_tasks.py").write_text("import a_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    assert make_env("own_tasks:Own-v0").rollout(5).shape == (1, 2)
    del gym.registry["Own-v0"], sys.modules["own_tasks"]
    with pytest.raises(ModuleNotFoundError, match="a_missing_dependency"):
        make_env("broken_tasks:Own-v0")


def test_evaluation_takes_gymnasiums_own_env_when_there_is_one():
    evaluation = partial(make_evaluation_env, num_envs=2, device="cpu", seed=0)
    assert type(evaluation("Pendulum-v1")) is GymnasiumEnvs
    assert type(evaluation(Slider)) is Slider
    with pytest.raises(InputError, match="a video needs a Gymnasium or MuJoCo env"):
        evaluation(Slider, render=True)
    with pytest.raises(InputError, match="render_mode='rgb_array'"):
        evaluation(Counter, render=True)


@pytest.mark.filterwarnings("ignore:pkg_resources")
def test_an_evaluation_env_draws_itself():
    pytest.importorskip("pygame")
    env = make_evaluation_env("PendulumNoVel-v1", num_envs=1, device="cpu", seed=0, render=True)
    env.reset()
    picture = env.frame()
    env.close()
    assert picture.shape == (500, 500, 3)
    assert picture.min() < picture.max()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("Pendulm-v1", {}, "Did you mean 'Pendulum-v1'"),
        ("HalfCheetah", {}, "Did you mean 'HalfCheetah-v5'"),
        ("no_such_module:Task-v0", {}, "'no_such_module', which cannot be found"),
        ("tasks/own.py:Task-v0", {}, "not an environment id"),
        ("Pendulum-v1", {"num_envs": 0}, "num_envs is 0"),
        ("Pendulum-v1", {"num_envs": 2.5}, "num_envs is 2.5"),
        ("Pendulum-v1", {"seed": -1}, "seed is -1"),
        ("Pendulum-v1", {"backend": "gym"}, "Did you mean 'gymnasium'"),
        ("Pendulum-v1", {"device": "gpu"}, "'gpu' is not a device"),
        ("Pendulum-v1", {"device": "cuda:99"}, "CUDA GPUs here"),
        ("Acrobot-v1", {"backend": "batched"}, "has no batched version"),
        (Counter, {"backend": "batched"}, "Leave backend at 'auto'"),
        (Slider, {"backend": "gymnasium"}, "Leave backend at 'auto'"),
        (SHARED, {}, "a function that builds an environment, not a Counter"),
        (lambda: SHARED, {"num_envs": 2}, "the same environment twice"),
        (lambda: None, {}, "returned a NoneType"),
        (lambda: Slider(3), {"num_envs": 2}, "num_envs is 2, but .* a batch of 3"),
    ],
)
def test_bad_input_names_its_fix(source, options, message):
    with pytest.raises(InputError, match=message):
        make_env(source, **options)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(InputError, match="'mujoco' extra"):
        make_env("Hopper-v5")


@pytest.mark.parametrize("build", [make_env, partial(make_evaluation_env, device="cpu", seed=0)])
def test_an_env_is_spelt_as_for_train(build):
    assert build("examples.custom_task:Puck()", num_envs=2).batch_size == (2,)
    env = build("gymnasium:make('Pendulum-v1', g=3.0)", num_envs=2)
    assert [one.unwrapped.g for one in env.envs] == [3, 3]
