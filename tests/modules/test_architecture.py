import json

import numpy as np
import pytest
import torch
from gymnasium import Env, spaces
from torchrl.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv

from modularl_td3.envs.make import make_env
from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry
from tests.modules.architectures import MIXED, continuous


def env_with(observation_space, action_space):
    spaces = {"observation_space": observation_space, "action_space": action_space}
    return make_env(type("Spaces", (Env,), spaces), num_envs=2)


def test_reads_nested_observations_and_a_matrix_of_actions():
    camera = spaces.Dict(pixels=spaces.Box(0, 255, (4, 5), np.uint8))
    env = env_with(
        spaces.Dict(camera=camera, gear=spaces.Discrete(3)),
        spaces.Box(np.float32([[0, 1], [0, 1]]), np.float32([[2, 3], [4, 5]])),
    )
    architecture = Architecture.from_env(env, hidden_sizes=[8])
    assert set(architecture.observations) == {
        Entry(("camera", "pixels"), (4, 5), "uint8"),
        Entry("gear", (3,)),
    }
    assert architecture.observation_size == 23
    assert architecture.action_shape == (2, 2)
    assert (architecture.action_low, architecture.action_high) == ((0, 1, 0, 1), (2, 3, 4, 5))
    assert architecture.hidden_sizes == (8,)


def test_batching_and_bookkeeping_make_no_difference():
    single = GymEnv("CartPole-v1", categorical_action_encoding=True).append_transform(StepCounter())
    architecture = Architecture.from_env(single)
    assert architecture == Architecture.from_env(make_env("CartPole-v1", num_envs=4))
    assert (architecture.input_keys, architecture.num_actions) == (["observation"], 2)


def test_survives_json():
    architecture = continuous(observations=MIXED, history=5, dense=True)
    assert Architecture.from_json(json.loads(json.dumps(architecture.to_json()))) == architecture


@pytest.mark.parametrize("high", [np.inf, np.finfo(np.float32).max])
def test_an_unbounded_action_is_named(high):
    env = env_with(spaces.Discrete(2), spaces.Box(np.float32([0, 0]), np.float32([1, high])))
    with pytest.raises(InputError, match="action dimension 1"):
        Architecture.from_env(env)


def test_one_hot_actions_are_refused():
    with pytest.raises(InputError, match="categorical_action_encoding"):
        Architecture.from_env(GymEnv("CartPole-v1", categorical_action_encoding=False))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_sizes": 64}, "one width a layer"),
        ({"hidden_sizes": (64, 0)}, "hidden size is 0"),
        ({"hidden_sizes": (64,), "dense": True}, "two hidden layers"),
        ({"history": -1}, "history is -1"),
        ({"activation": "rellu"}, "Did you mean 'relu'"),
        ({"history_heads": 3}, "multiple of history_heads"),
        ({"observations": ()}, "no observation"),
        ({"observations": (Entry("history", (1,)),), "history": 2}, "named 'history'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        continuous(**options)


def test_flattens_in_the_order_of_its_keys():
    values = [torch.tensor([[1, 2], [3, 4]]).byte(), torch.tensor(True), torch.tensor([5.0, 6.0])]
    flat = continuous(observations=MIXED).flatten(values, torch.float32)
    assert flat.tolist() == [1, 2, 3, 4, 1, 5, 6]


def test_a_lazy_env_need_not_have_started():
    env = TransformedEnv(SerialEnv(2, lambda: GymEnv("Pendulum-v1")), StepCounter())
    assert Architecture.from_env(env).observations == (Entry("observation", (3,)),)


def test_a_spaces_own_entry_is_observed_whatever_its_name():
    env = env_with(spaces.Dict(step_count=spaces.Discrete(3)), spaces.Discrete(2))
    assert Architecture.from_env(TransformedEnv(env)).input_keys == ["step_count"]
