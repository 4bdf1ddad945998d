import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torchrl.envs import check_env_specs

from modularl_td3.envs.make import make_env
from modularl_td3.errors import InputError
from tests.envs.toys import Slider, rows


def variant(**members):
    return type("Variant", (Slider,), members)


def test_each_row_is_truncated_counting_from_its_own_reset():
    env = Slider(2)
    env.reset()
    ends = []
    for step in range(1, 9):
        truncated = env.advance(torch.zeros(2, 1)).truncated
        ends += [(step, row) for row in truncated[:, 0].nonzero()[:, 0].tolist()]
        env.restart(truncated | rows(0, step == 1))
    assert ends == [(4, 0), (5, 1), (8, 0)]


def test_dict_and_discrete_observations_follow_the_space():
    def observe(self, state):
        return {"side": (state["position"][:, 0] > 0) + 5, "arm": {"x": state["position"][:, 0]}}

    space = Dict(side=Discrete(2, start=5), arm=Dict(x=Box(-2, 2, ())))
    env = make_env(variant(observation_space=space, observe=observe), num_envs=8, seed=0)
    check_env_specs(env)
    first = env.reset()
    right = first["arm", "x"] > 0
    assert torch.equal(first["side"], torch.cat([~right, right], -1).float())


def test_a_task_may_change_its_state_in_place_and_swap_entries():
    def initial_state(self, random):
        return {"position": torch.zeros(1, 1), "other": torch.full((1, 1), 5.0)}

    def transition(self, state, action):
        return {"position": state["other"], "other": state["position"].add_(1)}, action, False

    env = variant(initial_state=initial_state, transition=transition)(1)
    assert env.rollout(4)["next", "observation"].flatten().tolist() == [5, 1, 6, 2]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"action_space": None}, "needs a Gymnasium space as its action_space"),
        ({"initial_state": lambda *_: {"position": torch.zeros(1)}}, r"'position' has shape \[1\]"),
        ({"transition": lambda _, s, a: ({}, a, False)}, "Return the same entries"),
        ({"transition": lambda _, s, a: (s, a - a.T, False)}, r"reward has shape \[3, 3\]"),
        ({"transition": lambda _, s, a: (s, 1.0, False)}, "reward is a float"),
        ({"transition": lambda _, s, a: (s, a, a.any())}, r"terminated has shape \[\]"),
        ({"transition": lambda _, s, a: ({"position": a[:1]}, a, False)}, r"must be \[3, 1\]"),
        ({"observe": lambda _, s: s["position"].expand(3, 2)}, r"has shape \[3, 2\]"),
    ],
)
def test_a_faulty_task_is_named(members, message):
    with pytest.raises(InputError, match=message):
        variant(**members)(3).rollout(2)


def test_misuse_is_named():
    env = Slider(3)
    with pytest.raises(InputError, match=r"Call reset\(\) before step"):
        env.advance(torch.zeros(3, 1))
    with pytest.raises(InputError, match="use set_seed"):
        env.reset(seed=0)
    first = env.rand_action(env.reset())
    with pytest.raises(InputError, match=r"action has shape \[3\], but must be \[3, 1\]"):
        env.advance(torch.zeros(3))
    with pytest.raises(InputError, match="Drop the '_step' mask"):
        env._step(first.set("_step", rows(1, 0, 1)[:, 0]))
