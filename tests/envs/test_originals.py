from dataclasses import replace

import gymnasium as gym
import pytest
from gymnasium.envs.registration import WrapperSpec

from modularl_td3 import InputError, make_env
from modularl_td3.envs.arguments import RegisteredTask
from modularl_td3.envs.gym.single import GymnasiumEnvs
from modularl_td3.envs.originals import ORIGINALS, differences
from tests.envs.toys import Counter, rows_of


@pytest.fixture
def register(monkeypatch):
    def register(**changes):
        spec = replace(gym.spec("MountainCarContinuous-v0"), **changes)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return register


@pytest.mark.parametrize("backend", ["batched", "gymnasium"])
def test_a_registered_limit_holds(register, backend):
    truncated = rows_of(register(max_episode_steps=7), 15, backend=backend)["next", "truncated"]
    assert (truncated.flatten().nonzero().flatten() + 1).tolist() == [7, 14]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"kwargs": {"goal_velocity": 1}}, "goal_velocity"),
        ({"entry_point": Counter}, "the entry point"),
        ({"max_episode_steps": None}, "the lack of a time limit"),
        (
            {"additional_wrappers": (WrapperSpec("Clip", "gymnasium.wrappers:ClipAction", {}),)},
            "Clip",
        ),
    ],
)
def test_any_other_registration_runs_on_gymnasium(register, changes, named):
    name = register(**changes)
    assert type(make_env(name)) is GymnasiumEnvs
    with pytest.raises(InputError, match=f"cannot take {named} from its registration"):
        make_env(name, backend="batched")


@pytest.mark.parametrize("name", ORIGINALS)
def test_the_usual_registrations_are_the_originals(name):
    assert not differences(RegisteredTask(gym.spec(name), {}))
