import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives.value import TD0Estimator

from modularl_td3 import InputError, NStep

REWARD, STEPS = ("next", "agents", "reward"), "steps_to_next_obs"


def team(length=4):
    """One env with two agents, whose rewards are 1 and 2. Observations count the steps."""
    time = torch.arange(float(length)).reshape(1, length, 1, 1).expand(1, length, 2, 1)
    flags = {name: torch.zeros(1, length, 1, dtype=torch.bool) for name in ("done", "truncated")}
    reward = torch.tensor([[1.0], [2.0]]).expand_as(time)
    before = TensorDict(observation=time, batch_size=[1, length, 2])
    after = TensorDict(observation=time + 1, reward=reward, batch_size=[1, length, 2])
    return TensorDict(agents=before, next={"agents": after, **flags}, batch_size=[1, length])


def with_own_flags(batch, done):
    done = torch.tensor(done).bool().reshape(1, -1, 2, 1)
    batch["next", "agents"].update({"done": done, "truncated": torch.zeros_like(done)})
    return batch


def values(batch, key):
    return batch[key].flatten(2)[0].tolist()


def test_every_reward_is_summed_and_groups_keep_their_batch_size():
    batch = team().set(("next", "reward"), torch.full((1, 4, 1), 4.0))
    nstep, resumed = NStep(3, 0.5), NStep(3, 0.5)
    rows = nstep(batch)
    assert values(rows, REWARD) == [[1.75, 3.5]] * 2
    assert values(rows, ("next", "reward")) == [[7]] * 2
    assert (values(rows, STEPS), values(rows, ("agents", STEPS))) == ([[3]] * 2, [[3, 3]] * 2)
    resumed.load_state_dict(nstep.state_dict())
    rest = resumed.flush()
    assert values(rest, REWARD) == [[1.5, 3], [1, 2]]
    for part in (rows, rest):
        assert part["agents"].shape == part["next", "agents"].shape == (1, 2, 2)


def test_an_agent_that_is_done_has_a_shorter_window():
    batch = with_own_flags(team(), [[0, 0], [1, 0], [0, 0], [0, 0]])
    batch["next", "done"][0, 2] = True
    nstep = NStep(3, 0.5)
    rows = nstep(batch)
    assert values(rows, REWARD) == [[1.5, 3.5], [1, 3]]
    assert values(rows, ("next", "agents", "observation")) == [[2, 3], [2, 3]]
    assert values(rows, ("next", "agents", "done")) == [[True, False]] * 2
    assert values(rows, STEPS) == [[2, 3], [1, 2]]
    assert values(nstep.flush(), ("next", "agents", "truncated")) == [[False] * 2, [True] * 2]


def test_without_a_flag_of_its_own_the_env_ends_with_its_last_agent():
    batch = with_own_flags(team(), [[1, 0], [1, 1], [0, 0], [0, 0]]).exclude(("next", "done"))
    rows = NStep(3, 0.5)(batch.set(("next", "reward"), torch.ones(1, 4, 1)))
    assert values(rows, ("next", "reward")) == [[1.5], [1]]


def test_torchrls_estimator_discounts_each_agent():
    rows = NStep(3, 0.5)(with_own_flags(team(), [[0, 0]] * 4))
    estimator = TD0Estimator(gamma=0.5, value_network=None)
    done = ("agents", "done")
    estimator.set_keys(reward=REWARD[1:], done=done, terminated=done)
    targets = estimator.value_estimate(rows, next_value=torch.full((1, 2, 2, 1), 8.0))
    assert targets.flatten().tolist() == [2.75, 4.5] * 2


def test_a_reward_that_is_observed_is_not_summed():
    batch = team()
    for key in (("seen", "reward"), ("next", "seen", "reward")):
        batch[key] = torch.ones(1, 4, 1)
    assert values(NStep(3, 0.5)(batch), ("next", "seen", "reward")) == [[1]] * 2


def test_other_names_are_given_as_reward_keys():
    batch = team().set(("next", "cost"), torch.ones(1, 4, 1))
    rows = NStep(3, 0.5, reward_keys=["cost", ("agents", "reward")])(batch)
    assert (values(rows, ("next", "cost"))[0], values(rows, REWARD)[0]) == ([1.75], [1.75, 3.5])
    with pytest.raises(InputError, match=r"no .*'price'"):
        NStep(3, 0.5, reward_keys=["price"])(batch)
    with pytest.raises(InputError, match="must be a list"):
        NStep(3, 0.5, reward_keys=("agents", "reward"))
