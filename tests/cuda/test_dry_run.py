"""What can be known of the CUDA path without a GPU. `make cuda-dry-run` runs the slow ones too."""

from functools import partial
from unittest import mock

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch._subclasses.fake_tensor import FakeTensorMode

from modularl_td3 import DeviceCollector, make_env, train
from modularl_td3.capture import Captured
from modularl_td3.capture.trace import as_graph
from modularl_td3.capture.tracer import Tracer
from modularl_td3.envs.make import CLASSIC_TASKS
from modularl_td3.envs.mujoco import TASKS
from modularl_td3.learners.phase_runner import PhaseRunner
from modularl_td3.recipes.catalog import RECIPES
from tests.recipes.runs import CASES, TINY_REPLAY

pytest.importorskip("triton", reason="needs a CUDA build of PyTorch")

from tests.capture.cpu.test_programs import SHAPES, program
from tests.cuda.steps import assert_interpreted_as_eager, build, collected_steps
from tests.envs.test_mujoco_env import Sled

pytestmark = [pytest.mark.compiles, pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")]

SHORT_EPISODES = {"max_episode_steps": 3}


def steps_of_a_run(settings, folder):
    with collected_steps() as steps:
        train(**settings | {"compile": True}, steps=100, out=folder / "run")
    assert any("update" in step.name for step in steps)
    return steps


def test_td3_on_pendulum(tmp_path):
    steps = steps_of_a_run(TINY_REPLAY | {"env": "Pendulum-v1", "num_envs": 2}, tmp_path)
    assert {"rollout", "critic update", "actor update"} <= {step.name for step in steps}
    assert_interpreted_as_eager(steps, build(steps), tmp_path)


def test_draws_keep_their_order(tmp_path):
    """They are needed in another order, and one is not needed at all."""

    def step(x):
        first, _, second = torch.randn_like(x), torch.rand(3), torch.rand_like(x)
        return (x * torch.randn_like(x) + second) @ x @ first

    with collected_steps() as steps:
        Captured(step, name="step")(torch.randn(4, 4))
    assert_interpreted_as_eager(steps, build(steps), tmp_path)


def test_state_gets_the_old_value_of_other_state(tmp_path):
    """In a chain, as TD7's targets do, in a swap, and through views."""
    a, b, c, d, e, f, g, h, i, j, k = (torch.randn(3, 3) for _ in range(11))

    def step(x):
        for source, target, view in (a, b, a), (c, d, c.T), (e, f, e[0]), (g, h[1], g[2]):
            old = view.clone()
            source.add_(x)
            target.copy_(old)
        old = i.clone()
        for target, source in (i, j), (j, k), (k, old):
            target.copy_(source)

    with collected_steps() as steps:
        Captured(step, name="step")(torch.randn(3, 3))
    assert_interpreted_as_eager(steps, build(steps), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 24, 6))
def test_random_programs_of_views_and_writes(first, tmp_path):
    with collected_steps() as steps:
        for seed in range(first, first + 6):
            state = [torch.randint(-9, 10, shape).float() for shape in SHAPES]
            Captured(partial(program, seed, *state), name=f"program {seed}")()
    assert len(steps) == 6
    assert_interpreted_as_eager(steps, build(steps), tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Pruning reaches")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe(recipe, tmp_path):
    steps = steps_of_a_run(CASES[recipe] | {"recipe": recipe}, tmp_path)
    assert_interpreted_as_eager(steps, build(steps), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"env": "Pendulum-v1", "recurrent": kind, "recurrent_size": 8, "sequence_length": 4}
            for kind in ("gru", "lstm")
        ),
        pytest.param({"env": Sled, "backend": "batched"}, marks=pytest.mark.warp),
    ],
    ids=["gru", "lstm", "MuJoCoEnv"],
)
def test_a_memory_and_a_users_model(settings, tmp_path):
    steps = steps_of_a_run(TINY_REPLAY | settings | {"num_envs": 2}, tmp_path)
    assert_interpreted_as_eager(steps, build(steps), tmp_path)


def test_a_number_that_is_assigned_stays_on_the_gpu():
    """PyTorch makes it a CPU tensor, which only fake CUDA tensors show."""

    def step(x):
        x = x.clone()
        x[:, 0] = 0
        return [x * torch.tensor(2.0)]

    with FakeTensorMode():
        tracer = Tracer([torch.empty(4, 3, device="cuda")])
        tracer.run(step)
        trace = as_graph(tracer, {})
    made = [
        node.kwargs["device"].type for node in trace.graph.graph.nodes if "device" in node.kwargs
    ]
    assert set(made) == {"cuda"} and not trace.state


def test_a_solver_that_waits_for_the_gpu_is_an_obstacle():
    with collected_steps() as steps:
        with pytest.warns(UserWarning, match=r"test_dry_run.py:\d+ .*solve_ex"):
            Captured(torch.linalg.solve, name="step")(torch.eye(2), torch.ones(2))
        Captured(lambda *x: torch.linalg.solve_ex(*x)[0], name="step")(torch.eye(2), torch.ones(2))
    assert len(steps) == 1


@pytest.mark.slow
def test_bf16_builds(tmp_path):
    """Triton's interpreter cannot compute in bfloat16."""
    with mock.patch.object(
        PhaseRunner, "_precision", lambda *_: torch.autocast("cpu", cache_enabled=False)
    ):
        steps = steps_of_a_run(CASES["fast-td3"] | {"recipe": "fast-td3"}, tmp_path)
    sources = build([step for step in steps if "update" in step.name])
    assert all("bf16" in source for source in sources)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env_id", [*CLASSIC_TASKS, *(pytest.param(name, marks=pytest.mark.warp) for name in TASKS)]
)
def test_a_batched_task(env_id, tmp_path):
    with collected_steps() as steps:
        env = make_env(env_id, num_envs=3, backend="batched", seed=0, env_kwargs=SHORT_EPISODES)
        action = env.full_action_spec["action"].rand()
        policy = TensorDictModule(lambda _: action.clone(), ["observation"], ["action"])
        list(DeviceCollector(env, policy, frames_per_batch=3, total_frames=18))  # ends in a reset
    assert_interpreted_as_eager(steps, build(steps), tmp_path)


@pytest.mark.slow
@pytest.mark.warp
@pytest.mark.parametrize("env_id", [*TASKS, Sled])
def test_warps_kernels_build(env_id):
    from tests.cuda import warp_kernels

    modules = warp_kernels.launched_modules(make_env(env_id, num_envs=2, backend="batched"))
    assert any("solve" in module.name for module, _ in modules)
    for module, block_dim in modules:
        assert warp_kernels.build(module, block_dim).startswith(b"\x7fELF"), module.name
