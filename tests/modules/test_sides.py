"""What the actor observes, and what only the critic may."""

import json

import pytest
import torch
from tensordict import TensorDict

from modularl_td3.errors import InputError
from modularl_td3.modules import networks
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry
from modularl_td3.modules.history import HistoryWindow
from tests.modules.architectures import MIXED, continuous, discrete, random_observations

PIXELS = ("camera", "pixels")
PRIVILEGED = {"observations": MIXED, "actor_keys": ["camera.pixels", "switch"]}


@pytest.mark.parametrize(
    "keys", [["switch", PIXELS], ("camera.pixels", "switch"), ["camera", "switch", "switch"]]
)
def test_every_spelling_chooses_the_same_entries(keys):
    architecture = continuous(observations=MIXED, actor_keys=keys, critic_keys="position")
    assert (architecture.input_keys, architecture.observation_size) == ([PIXELS, "switch"], 5)
    critic = architecture.for_critic()
    assert (critic.input_keys, critic.observation_size) == (["position"], 2)
    assert Architecture.from_json(json.loads(json.dumps(architecture.to_json()))) == architecture


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"actor_keys": ["positon"]}, "actor_keys has 'positon'.*Did you mean 'position'"),
        ({"critic_keys": ["pixels"]}, "critic_keys has 'pixels'.*camera.pixels, switch, position"),
        ({"actor_keys": ["cam"]}, "actor_keys has 'cam'"),
        ({"actor_keys": []}, "one or more"),
        ({"critic_keys": [0]}, "one or more"),
    ],
)
def test_bad_keys_are_named(options, message):
    with pytest.raises(InputError, match=message):
        continuous(observations=MIXED, **options)


@pytest.mark.parametrize("history", [0, 2])
@pytest.mark.parametrize("normalize", [False, True])
def test_only_the_critic_responds_to_a_privileged_entry(history, normalize):
    architecture = continuous(**PRIVILEGED, history=history, normalize=normalize)
    actor, critic = networks.make_actor(architecture), networks.make_critic(architecture)
    inputs = random_observations(architecture, 6).set("is_init", torch.ones(6, 1, dtype=torch.bool))
    one, other = inputs.clone(), inputs.clone().set("position", inputs["position"] + 1)
    for batch in (one, other):
        critic.eval()(actor.eval()(HistoryWindow(architecture)(batch) if history else batch))
    assert torch.equal(one["action"], other["action"])
    assert (one["state_action_value"] != other["state_action_value"]).all()


def test_each_side_has_its_own_window():
    entries = (Entry("seen", (1,)), Entry("hidden", (1,)))
    window = HistoryWindow(continuous(observations=entries, actor_keys=["seen"], history=2))
    window(TensorDict(seen=[1.0], hidden=[-1.0], is_init=[True]))
    step = window(TensorDict(seen=[2.0], hidden=[-2.0], is_init=[False]))
    window.add_next(step.set("next", TensorDict(seen=[3.0], hidden=[-3.0])))
    assert step["history"].tolist() == [[1, 1], [2, 1]]
    assert step["critic_history"].tolist() == [[1, -1, 1], [2, -2, 1]]
    assert step["next", "history"].tolist() == [[2, 1], [3, 1]]
    assert step["next", "critic_history"].tolist() == [[2, -2, 1], [3, -3, 1]]


def test_sides_that_observe_the_same_share_a_window():
    architecture = continuous(**PRIVILEGED, critic_keys=["switch", "camera"], history=2)
    assert architecture.for_critic().input_keys == ["history"]
    assert HistoryWindow(architecture).out_keys == ["history", "_history"]


def test_a_value_network_is_a_critic_and_a_q_network_acts():
    architecture = discrete(**PRIVILEGED)
    assert networks.make_value_network(architecture).in_keys == [PIXELS, "switch", "position"]
    for make in (networks.make_q_network, networks.make_categorical_actor):
        assert make(architecture.for_critic()).in_keys == [PIXELS, "switch"]
