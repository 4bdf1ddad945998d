import base64
import io
import json
import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn

from modularl_td3.envs.make import make_env
from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.networks import make_critic
from modularl_td3.policies.export import export
from modularl_td3.policies.loading import load_policy
from modularl_td3.policies.stable_baselines import read_sb3
from tests.policies import actors
from tests.policies.test_predicting import VECTOR, Noise

sb3 = pytest.importorskip("stable_baselines3")
ACTIONS = spaces.Box(np.float32([-0.123456, 0]), np.float32([1 / 3, 250]))
GRID = spaces.Box(0, 1, (4, 4, 3), np.uint8)
DICT = spaces.Dict(
    [
        ("z, 1", spaces.Box(np.float32([[0, -1], [2, 3]]), 5)),
        ("mode", spaces.Discrete(3)),
        ("goal", VECTOR),
        ("contacts", spaces.MultiBinary(2)),
    ]
)


def task(space=VECTOR):
    env = Noise(space)
    env.action_space = ACTIONS
    return env


def saved(folder, algorithm="TD3", env=None, policy=None, steps=0, **policy_kwargs):
    env = env or task()
    is_dict = isinstance(env.observation_space, spaces.Dict)
    options = {"buffer_size": 20, "learning_starts": 4, "batch_size": 4} | {
        "gamma": np.float32(0.5)
    }
    model = getattr(sb3, algorithm)(
        policy or ("MultiInputPolicy" if is_dict else "MlpPolicy"),
        env,
        policy_kwargs={"net_arch": [8]} | policy_kwargs,
        seed=0,
        device="cpu",
        **({} if algorithm == "PPO" else options),
    )
    if steps:
        model.learn(steps)
    with np.printoptions(precision=2):  # the file's text of the bounds follows it
        model.save(folder / "model")
    return model


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for member, contents in members.items():
            archive.writestr(member, change(contents) if member == name else contents)


@pytest.mark.parametrize(
    ("algorithm", "space", "options"),
    [
        ("TD3", VECTOR, {"net_arch": None}),
        ("DDPG", VECTOR, {"net_arch": [], "activation_fn": nn.Tanh}),
        ("TD3", DICT, {"net_arch": {"pi": [8, 6], "qf": [4]}, "activation_fn": nn.LeakyReLU}),
        ("TD3", spaces.Discrete(5), {"n_critics": 3, "activation_fn": nn.SiLU}),
        ("DDPG", spaces.Box(0, 9, (2, 2), np.uint8), {"share_features_extractor": True}),
    ],
)
def test_actor_and_critics_compute_what_the_originals_do(tmp_path, algorithm, space, options):
    original = saved(tmp_path, algorithm, task(space), steps=8, **options)
    policy, model = load_policy(tmp_path / "model"), read_sb3(tmp_path / "model.zip")
    played = task(space)
    env = make_env(lambda: played)
    ours = Architecture.from_env(env)
    assert model.architecture.observations == ours.observations
    assert model.architecture.action_low == ours.action_low
    for _ in range(4):
        step, observation = env.reset(), played.seen[-1]
        action, _ = original.predict(observation, deterministic=True)
        np.testing.assert_allclose(policy.predict(observation), action, rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(policy(step)["action"][0], action, rtol=1e-5, atol=1e-5)
        scaled = torch.from_numpy(original.policy.scale_action(action[None]))
        values = original.critic(original.policy.obs_to_tensor(observation)[0], scaled)
        for state, value in zip(model.critics, values, strict=True):
            critic = make_critic(model.critic_architecture)
            critic.load_state_dict(state)
            torch.testing.assert_close(critic(step)["state_action_value"], value)


def test_it_exports(tmp_path):
    original, observations = saved(tmp_path), torch.randn(5, 3)
    export(tmp_path / "model.zip", tmp_path / "policy.pt2")
    actions = torch.export.load(tmp_path / "policy.pt2").module()(observations)
    np.testing.assert_allclose(actions, original.predict(observations.numpy())[0], atol=1e-4)


class Doubled(sb3.common.torch_layers.FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


class OwnPolicy(sb3.td3.policies.TD3Policy):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "SAC"}, "but one of SAC"),
        ({"algorithm": "PPO"}, "but one of PPO or A2C"),
        ({"policy": OwnPolicy}, "a policy class from '.*test_stable_baselines'"),
        ({"features_extractor_class": Doubled}, "the features extractor .*Doubled"),
        ({"activation_fn": nn.Softplus}, "the activation .*Softplus"),
        ({"activation_fn": lambda: nn.LeakyReLU(0.3)}, "the activation <function"),
        ({"activation_fn": nn.PReLU}, "the weight 'actor.mu.1.weight'"),
        ({"env": task(spaces.MultiDiscrete([2, 3]))}, "a MultiDiscrete for 'observation'"),
        ({"env": task(spaces.Dict(eye=spaces.Box(0, 255, (3, 36, 36), np.uint8)))}, "an image"),
    ],
)
def test_what_cannot_be_carried_over_is_named(tmp_path, options, message):
    saved(tmp_path, **options)
    with pytest.raises(InputError, match=f"{message}.* cannot be carried over"):
        load_policy(tmp_path / "model.zip")


FAR, TINY = spaces.Box(100, 101, (3,)), spaces.Box(-1e-3, 1e-3, (3,))


def normalised(folder, space, **options):
    wrappers = sb3.common.vec_env
    env = wrappers.VecNormalize(wrappers.DummyVecEnv([lambda: task(space)]), **options)
    return saved(folder, env=env, steps=12), env


@pytest.mark.parametrize("place", ["given.bin", "vec_normalize.pkl", "Task-v0/vecnormalize.pkl"])
@pytest.mark.parametrize(
    ("space", "options"),
    [(FAR, {}), (TINY, {"clip_obs": 0.5}), (DICT, {"norm_obs_keys": ["goal"], "epsilon": 0.1})],
)
def test_the_statistics_of_vec_normalize_are_folded_in(space, options, place, tmp_path):
    model, env = normalised(tmp_path, space, **options)
    (file := tmp_path / place).parent.mkdir(exist_ok=True)
    env.save(file)
    given = {"vec_normalize": file} if place == "given.bin" else {}
    policy = load_policy(tmp_path / "model.zip", **given)
    for seed in range(5):
        observation, _ = task(space).reset(seed=seed)
        expected, _ = model.predict(env.normalize_obs(observation), deterministic=True)
        np.testing.assert_allclose(policy.predict(observation), expected, atol=0.02)


class Unbounded(Noise):
    def __init__(self, space, dtype):
        super().__init__(space)
        self.inner = Noise(space)
        self.observation_space, self.action_space = (
            spaces.Box(-np.inf, np.inf, (3,), dtype),
            ACTIONS,
        )
        self.reset, self.step = self.inner.reset, self.inner.step


@pytest.mark.parametrize(
    "env",
    [
        lambda: task(FAR),
        lambda: Unbounded(FAR, np.float32),
        lambda: Unbounded(TINY, np.float32),
        lambda: Unbounded(spaces.Box(-1, 1, (3,)), np.float64),
    ],
)
def test_a_model_without_its_statistics_is_named(env, tmp_path):
    vectors = sb3.common.vec_env
    saved(tmp_path, env=env(), steps=12)
    load_policy(tmp_path / "model.zip")
    saved(tmp_path, env=vectors.VecNormalize(vectors.DummyVecEnv([env])), steps=12)
    with pytest.raises(InputError, match=r"trained under VecNormalize.* as vec_normalize"):
        load_policy(tmp_path / "model.zip")
    load_policy(tmp_path / "model.zip", vec_normalize="none")


def test_another_models_statistics_beside_it_are_not_taken(tmp_path):
    normalised(tmp_path, FAR)[1].save(tmp_path / "vecnormalize.pkl")
    model, (observation, _) = saved(tmp_path, env=task(FAR), steps=12), task(FAR).reset(seed=0)
    action = load_policy(tmp_path / "model.zip").predict(observation)
    np.testing.assert_allclose(action, model.predict(observation, deterministic=True)[0], atol=0.02)


@pytest.mark.parametrize(
    "space", [GRID, spaces.Box(1, 255, (2, 3, 1), np.uint8), spaces.Dict(a=GRID)]
)
def test_bytes_that_are_no_image_to_stable_baselines_load(space, tmp_path):
    model, (observation, _) = saved(tmp_path, env=task(space)), task(space).reset(seed=0)
    action = load_policy(tmp_path / "model.zip").predict(observation)
    np.testing.assert_allclose(action, model.predict(observation, deterministic=True)[0], atol=0.02)


def test_no_pickle_is_ever_loaded(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    def plant(text):
        data = json.loads(text)
        for name in ("policy_class", "policy_kwargs", "lr_schedule", "observation_space"):
            data[name][":serialized:"] = base64.b64encode(pickle.dumps(Marker())).decode()
        return json.dumps(data)

    original, path = saved(tmp_path, activation_fn=nn.ELU), tmp_path / "model.zip"
    rewrite(path, "data", plant)
    action = load_policy(path)(TensorDict(observation=torch.ones(3)))["action"]
    np.testing.assert_allclose(action, original.predict(np.ones(3))[0], atol=1e-4)
    (tmp_path / "stats.pkl").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(InputError, match="holds no statistics"):
        load_policy(path, vec_normalize=tmp_path / "stats.pkl")
    torch.save({"actor.mu.0.weight": Marker()}, weights := io.BytesIO())
    rewrite(path, "policy.pth", lambda _: weights.getvalue())
    with pytest.raises(InputError, match="holds more than tensors"):
        load_policy(path)
    assert not (tmp_path / "ran").exists()


def test_other_and_damaged_zip_files_are_named(tmp_path):
    saved(tmp_path, env=gym.make("Pendulum-v1"))
    path = tmp_path / "model.zip"
    with pytest.raises(InputError, match="Leave out actor="):
        load_policy(path, actor=actors.sequential)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="Use a whole copy"):
        load_policy(path)
    torch.save({}, tmp_path / "weights.pt")
    with pytest.raises(InputError, match="no model of Stable-Baselines3"):
        load_policy(tmp_path / "weights.pt")
