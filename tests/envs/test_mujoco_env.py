"""A user's own model, on MuJoCo Warp and on plain MuJoCo."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchrl.envs import check_env_specs

import modularl_td3 as td3
from examples import robot
from modularl_td3.envs.make import make_evaluation_env
from modularl_td3.envs.mujoco.names import rotation_matrix
from modularl_td3.policies.export import export
from tests.envs.toys import no_host_syncs, rows
from tests.recipes.runs import TINY_REPLAY, assert_same_run

mujoco = pytest.importorskip("mujoco")
pytestmark = pytest.mark.filterwarnings("error:.*eagerly")
PHYSICS = ["mujoco", pytest.param("warp", marks=pytest.mark.warp)]

SLED = """
<mujoco>
  <worldbody>
    <geom name="floor" type="plane" size="9 9 1" friction="0.01"/>
    <body name="sled" pos="0 0 0.099">
      <joint name="x" type="slide" axis="1 0 0" damping="0.5"/>
      <joint name="z" type="slide" axis="0 0 1"/>
      <geom name="runner" size="0.1" mass="2" friction="0.3"/>
      <site name="nose" pos="0.1 0 0"/>
    </body>
  </worldbody>
  <actuator><motor name="push" joint="x" gear="40" ctrlrange="-1 1"/></actuator>
  <sensor><jointpos joint="z"/><velocimeter name="speed" site="nose"/></sensor>
</mujoco>
"""


class Sled(td3.MuJoCoEnv):
    xml, frame_skip, max_episode_steps = SLED, 5, 12

    def initial_state(self, random):
        return {("qvel", "x"): random.uniform(-1, 1), "goal": random.uniform(1, 2)}

    def randomize(self, random):
        keys = ("mass", "sled"), ("friction", "runner"), "gain", ("damping", "x")
        return {key: random.uniform(0.5, 2) for key in keys}

    def update_state(self, random):
        return {"last": self.data.ctrl}

    def observe(self):
        return torch.cat([self.site("nose").xpos, self.sensor("speed"), self.state["goal"]], -1)

    def privileged(self):
        return self.parameter("mass", "sled")

    def rewards(self, action):
        distance = (self.body("sled").xpos[:, :1] - self.state["goal"]).abs()
        return {"distance": -distance, "jerk": -(action - self.state["last"]).abs()[:, 0]}

    def terminated(self):
        return self.joint("x").qpos < -9


def started(physics, kind=Sled, **options):
    env = kind(num_envs=3, physics=physics, **options)
    env.set_seed(0)
    env.reset()
    return env


def play(env, steps=8):
    outcomes = []
    for action in torch.linspace(1, -1, steps, device=env.device):
        outcome = env.advance(action.expand(env.num_envs, 1))
        outcomes.append(torch.cat([*outcome.observation.values(), outcome.reward], -1))
        env.restart(outcome.terminated | outcome.truncated)
    return torch.stack(outcomes, 1)


@pytest.mark.parametrize("physics", PHYSICS)
def test_each_world_agrees_with_a_model_that_was_written_with_its_parameters(physics):
    env = started(physics)
    drawn = [
        env.parameter(*key)[:, 0].tolist()
        for key in (("mass", "sled"), ("friction", "runner"), ("gain",), ("damping", "x"))
    ]
    speeds, goals = env.data.qvel[:, 0].tolist(), env.state["goal"][:, 0].tolist()
    found = play(env)
    assert len(set(drawn[0])) == 3
    for world, (mass, friction, gain, damping) in enumerate(zip(*drawn, strict=True)):
        xml = SLED.replace('mass="2" friction="0.3"', f'mass="{mass}" friction="{friction}"')
        xml = xml.replace('gear="40"', f'gear="{40 * gain}"').replace('"0.5"', f'"{damping}"')
        model, expected, last = mujoco.MjModel.from_xml_string(xml), [], 0
        data = mujoco.MjData(model)
        data.qvel[0] = speeds[world]
        for action in np.linspace(1, -1, 8):
            data.ctrl = action
            mujoco.mj_step(model, data, 5)
            mujoco.mj_forward(model, data)
            reward, last = -abs(data.qpos[0] - goals[world]) - abs(action - last), action
            expected.append([*data.site_xpos[0], *data.sensordata[1:], goals[world], mass, reward])
        np.testing.assert_allclose(found[world], expected, atol=1e-4)


@pytest.mark.parametrize("physics", PHYSICS)
def test_resets_leave_other_worlds_alone_and_snapshots_go_on(physics):
    calm, disturbed, restored = (started(physics, observation_noise=0.1) for _ in range(3))
    for env in calm, disturbed:
        play(env, 3)
    disturbed.restart(rows(0, 1, 0))
    restored.restore(disturbed.snapshot())
    expected, found = play(calm, 15), play(disturbed, 15)
    assert torch.equal(found[::2], expected[::2]) and found[1, 0, -2] != expected[1, 0, -2]
    assert torch.equal(play(restored, 15), found)


def test_noise_reaches_the_chosen_features_and_never_the_critics_entry():
    clean, noisy = (Sled(500, physics="mujoco", observation_noise=n) for n in (0, [0.2] + [0] * 6))
    for env in clean, noisy:
        env.set_seed(0)
        env.reset()
    noise = play(noisy, 2) - play(clean, 2)
    assert noise[..., 0].std() == pytest.approx(0.2, rel=0.1) and not noise[..., 1:].any()
    assert abs(np.corrcoef(noise[..., 0].T)[0, 1]) < 0.15
    check_env_specs(noisy)


@pytest.mark.parametrize("backend", ["auto", pytest.param("batched", marks=pytest.mark.warp)])
def test_it_trains_resumes_exports_and_logs_its_terms(backend, tmp_path):
    settings = TINY_REPLAY | {
        "num_envs": 2,
        "backend": backend,
        "eval_every": 40,
        "eval_episodes": 2,
    }
    run = td3.train(Sled, **settings, steps=80, out=tmp_path / "whole")
    td3.train(Sled, **settings, steps=40, out=tmp_path / "cut")
    assert_same_run(td3.resume(tmp_path / "cut", steps=80).path, run.path)
    assert run.policy.in_keys == ["observation"]
    assert "privileged" in run.learner.loss.critics[0].in_keys
    first, rewards = run.metrics[0], run.replay_buffer[:20]["next", "reward"]
    assert first["info/reward/distance"] + first["info/reward/jerk"] == pytest.approx(
        rewards.mean()
    )
    export(run.path, tmp_path / "sled.pt2")


def test_evaluation_is_on_plain_mujoco_and_can_draw(monkeypatch):
    class Renderer:
        def __init__(self, model, height, width):
            self.render, self.close = lambda: np.zeros((height, width, 3), np.uint8), list

        def update_scene(self, data, camera):
            drawn.append(data.qvel[0])

    drawn = []
    monkeypatch.setattr(mujoco, "Renderer", Renderer)  # a test machine has no OpenGL
    env = make_evaluation_env(Sled, num_envs=2, device="cpu", seed=0, render=True)
    env.reset()
    assert env.frame().shape == (480, 480, 3) and drawn == [env.data.qvel[0, 0]]


@pytest.mark.warp
@pytest.mark.filterwarnings("ignore:.*compiler")
def test_as_on_a_gpu_nothing_reads_a_value_and_the_room_follows_from_the_model(
    monkeypatch, traces, no_compiler
):
    expected = play(started("warp"), 14)
    monkeypatch.setattr("modularl_td3.devices.is_accelerator", lambda device: True)
    env = started("warp")
    env.set_seed(0)
    policy = lambda step: step.set("action", torch.ones(3, 1))  # noqa: E731
    batch = td3.DeviceCollector(env, policy, frames_per_batch=42).next()
    assert {"policy", "reward", "reset"} <= set(traces)
    assert_close(batch["next", "observation"][:, 0], expected[:, 0, :7])
    assert batch["next", "truncated"].sum() == 3


@pytest.mark.warp
def test_an_overflow_is_named():
    class Cramped(Sled):
        max_constraints = 2

    with pytest.raises(td3.RunError, match=r"Cramped\.max_constraints"):
        play(started("warp", Cramped))


def test_a_diverged_world_is_named_where_mujoco_would_reset_it(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # for MuJoCo's log
    env = started("mujoco")
    env.data.qvel[1] = torch.inf
    with pytest.raises(td3.RunError, match="World 1 of Sled diverged"):
        play(env)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"xml": "nowhere.xml"}, r"does not exist at .*nowhere\.xml"),
        (
            {
                "xml": SLED.replace(
                    "<worldbody>", '<asset><mesh file="arm.stl"/></asset><worldbody>'
                )
            },
            r"arm\.stl",
        ),
        ({"xml": SLED.replace('ctrlrange="-1 1"', "")}, "actuator 'push' has no range"),
        ({"observe": lambda self: self.joint("y").qpos}, r"no joint named 'y', only \['x', 'z'\]"),
        (
            {"rewards": lambda self, action: {"a": action - action[:, 0]}},
            r"'a' is of shape \[3, 3\]",
        ),
        ({"rewards": lambda self, action: action}, "dict of terms"),
        ({"randomize": lambda self, random: {"armature": random.normal()}}, "0 in the model"),
        ({"randomize": lambda self, random: {"size": random.normal()}}, "one of mass"),
        ({"reads_bodies": False}, "reads_bodies is False"),
        ({"observation_noise": [1, 2]}, "one for each feature"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(td3.InputError, match=message):
        type("Faulty", (Sled,), change)(3, physics="mujoco")


@pytest.mark.warp
def test_a_feature_that_warp_lacks_is_named():
    xml = SLED.replace("<worldbody>", '<option solver="PGS"/><worldbody>')
    with pytest.raises(td3.InputError, match=r"Warp lacks .*PGS"):
        type("Faulty", (Sled,), {"xml": xml})()


@pytest.mark.cuda
def test_cuda_agrees_with_plain_mujoco_and_never_waits():
    env = started("warp", device="cuda")
    with no_host_syncs():
        found = play(env, 20)
    assert_close(found.cpu(), play(started("mujoco"), 20), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_example_learns(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    print(f"robot, seed {seed}: {(score := robot.main(seed=seed)):.2f}")
    assert score > -3  # an arm that keeps still gets about -12


def test_a_rotation_matrix_is_mujocos():
    quaternion, expected = np.array([1, -2, 3, 4]) / 30**0.5, np.zeros(9)
    mujoco.mju_quat2Mat(expected, quaternion)
    np.testing.assert_allclose(rotation_matrix(torch.tensor(quaternion)).flatten(), expected)


class Filtered(Sled):
    def apply_action(self, action):
        self.data.ctrl.lerp_(action, 0.5)

    def load_model(self):
        return mujoco.MjModel.from_xml_string(SLED[: SLED.index("<sensor>")] + "</mujoco>")

    def observe(self):
        return torch.cat([self.data.time[:, None], self.data.ctrl], -1)


@pytest.mark.parametrize("physics", PHYSICS)
def test_the_time_and_the_controls_are_reset_and_restored(physics):
    env = Filtered(physics=physics)

    def push():
        return env.step(env.fake_tensordict().set("action", torch.ones(1, 1)))[
            "next", "observation"
        ]

    env.reset(), push()
    snapshot = env.snapshot()
    assert not env.reset()["observation"].any()
    env.restore(snapshot)
    assert_close(push(), torch.tensor([[0.02, 0.75]]))


@pytest.mark.parametrize(
    ("method", "returned", "message"),
    [
        ("rewards", lambda self, action: {f"at {self.data.time.item()}": action}, "same terms"),
        ("update_state", lambda self, _: {"last": self.data.ctrl, "n": self.data.time}, "hold"),
    ],
)
def test_what_would_be_dropped_or_truncated_is_named(method, returned, message):
    class Timed(Sled):
        def initial_state(self, random):
            return super().initial_state(random) | {"n": torch.zeros(1, dtype=torch.int64)}

    with pytest.raises(td3.InputError, match=message):
        type("Faulty", (Timed,), {method: returned})(physics="mujoco").rollout(2)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("q_pos", "Did you mean 'qpos'"),
        ("QVEL", "Did you mean 'qvel'"),
        ("mocap_pos", "no such field"),
        (("pos", "x"), "Rename it"),
    ],
)
def test_a_start_that_the_simulation_would_not_get_is_refused(key, message):
    class Mistyped(Sled):
        def initial_state(self, random):
            return super().initial_state(random) | {key: random.uniform(0, 1)}

    with pytest.raises(td3.InputError, match=message):
        Mistyped(physics="mujoco")
