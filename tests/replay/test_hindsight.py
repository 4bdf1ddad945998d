"""Relabelled steps against a plain walk through each episode."""

from collections import Counter

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from modularl_td3 import Architecture, HistoryWindow, InputError
from modularl_td3.modules.entries import Entry
from modularl_td3.replay.hindsight import Hindsight
from tests.replay.streams import make_replay

FAR = -7.0  # the real goal, which is never reached
pytestmark = pytest.mark.filterwarnings("error:A step's reward")


def reward(achieved, desired, info):
    return -1.0 * (achieved != desired).any(-1)


def one_reward(achieved, desired, info):
    return 0.0 if achieved[0] == desired[0] else -1.0


def reached(achieved, desired, info):
    """Like a maze's, it takes a whole batch for one goal."""
    return bool(np.linalg.norm(achieved - desired) == 0)


def stream(num_envs, length, seed=0, ending=0.2):
    """After step t, env e has achieved (1000 e + t + 1, 0). Half of the episodes crash."""
    generator = torch.Generator().manual_seed(seed)
    done, crash = torch.rand(2, num_envs, length, 1, generator=generator)
    done, crash = done < ending, (done < ending) & (crash < 0.5)
    place = 1000.0 * torch.arange(num_envs)[:, None] + torch.arange(length)
    place = torch.stack([place, 0 * place], dim=-1)
    state = {"achieved_goal": place, "desired_goal": torch.full_like(place, FAR)}
    after = state | {
        "achieved_goal": place + torch.tensor([1.0, 0]),
        "reward": -torch.ones_like(done).float(),
    }
    after |= {"done": done, "terminated": crash, "truncated": done & ~crash}
    return TensorDict(state | {"next": after}, [num_envs, length]).clone()


def relabelled(hindsight, steps, size):
    return torch.cat([*map(hindsight, steps.split(size, dim=1)), hindsight.flush()])


def by_hand(steps, env, time, goal, n_steps, terminates):
    """Return a copy's reward, last place, length, terminated and truncated."""
    total = 0.0
    for k in range(n_steps):
        after = steps["next"][env, time + k]
        place = after["achieved_goal"][0].item()
        total -= 0.5**k * (place != goal)
        terminated = after["terminated"].item() or (terminates and place == goal)
        is_last = after["done"].item() or time + k == steps.shape[1] - 1
        if terminated or is_last:
            break
    return total, place, k + 1, terminated, is_last and not terminated


@pytest.mark.parametrize("size", [1, 7, 30])
@pytest.mark.parametrize(
    ("function", "ends", "n_steps", "tensors"),
    [
        (reward, None, 1, False),
        (one_reward, reached, 1, False),
        (reward, reached, 3, False),
        (reward, None, 2, True),
    ],
)
def test_each_step_is_copied_with_later_goals_of_its_episode(
    size, function, ends, n_steps, tensors
):
    steps = stream(3, 30)
    hindsight = Hindsight(function, ends, goals=2, n_steps=n_steps, gamma=0.5, tensors=tensors)
    rows = relabelled(hindsight, steps, size)

    places = rows["achieved_goal"][:, 0].long().tolist()
    assert Counter(places) == {1000 * env + time: 2 for env in range(3) for time in range(30)}
    assert torch.equal(rows["desired_goal"], rows["next", "desired_goal"])
    for place, row in zip(places, rows, strict=True):
        (env, time), goal, after = divmod(place, 1000), row["desired_goal"][0].item(), row["next"]
        later = int(goal) - 1 - 1000 * env
        assert time <= later < 30
        assert not steps["next", "done"][env, time:later].any()
        length = row["steps_to_next_obs"] if n_steps > 1 else torch.tensor(1)
        found = (
            after["reward"],
            after["achieved_goal"][0],
            length,
            after["terminated"],
            after["truncated"],
        )
        assert tuple(v.item() for v in found) == by_hand(
            steps, env, time, goal, n_steps, bool(ends)
        )
        assert after["done"] == after["terminated"] | after["truncated"]


def test_every_later_goal_is_as_likely():
    rows = relabelled(Hindsight(reward, goals=2000), stream(1, 4, ending=0), 4)
    goals = rows["desired_goal"][rows["achieved_goal"][:, 0] == 1, 0]
    assert (goals.long().bincount() / 2000).tolist() == pytest.approx(
        [0, 0, *[1 / 3] * 3], abs=0.04
    )


def test_reaching_the_real_goal_only_truncates_a_copy_with_another():
    steps = stream(1, 1, ending=1)
    steps["next", "terminated"][:] = True
    hindsight = Hindsight(reward, lambda achieved, desired, info: desired[0] == FAR, goals=1)
    after = hindsight(steps)["next"]
    assert (after["terminated"].item(), after["truncated"].item()) == (False, True)


def test_an_endless_episode_is_relabelled_in_parts():
    hindsight = Hindsight(reward, goals=1, longest=10)
    assert [len(hindsight(part)) for part in stream(2, 24, ending=0).split(4, 1)] == [0, 0, 24] * 2


def test_a_history_gets_the_new_goal_in_its_filled_rows():
    entries = (Entry("achieved_goal", (2,)), Entry("desired_goal", (2,)))
    window = HistoryWindow(Architecture(observations=entries, history=3))
    steps = stream(2, 12)
    steps["is_init"] = steps["next", "done"].roll(1, dims=1)
    steps = window.add_next(torch.stack([window(step) for step in steps.unbind(1)], dim=1))
    rows = relabelled(Hindsight(reward, window=window, n_steps=2), steps, 5)
    assert not rows["history"][..., -1].all()
    for side in rows, rows["next"]:
        history = side["history"]
        assert torch.equal(history[:, -1, :2], side["achieved_goal"])
        assert torch.equal(history[..., 2:4], side["desired_goal"][:, None] * history[..., 4:])
    with pytest.raises(InputError, match=r"history, which holds the real goal.*window"):
        Hindsight(reward)(steps)


def test_memories_wrap_and_resume_bit_for_bit():
    steps = stream(3, 60)

    def memories():
        hindsight = Hindsight(reward, reached, goals=3, n_steps=2, gamma=0.5)
        priorities = {"replay": "lap", "priority_alpha": 0.4}
        return make_replay(steps[0, 0], hindsight, capacity=20, n_steps=2, **priorities)

    kept = []
    for resumes in False, True:
        torch.manual_seed(0)
        own = memories()
        for part in steps.split(4, dim=1):
            own.store(part)
            if resumes:
                state, own = own.state_dict(), memories()
                own.load_state_dict(state)
        own.cut(3)
        assert (len(own.main), own.main.write_count) == (80, 4 * 180)
        kept.append(own.main[:])
    assert (kept[0] == kept[1]).all()


def test_one_odd_reward_in_a_hundred_thousand_is_named():
    steps = stream(100, 1000)
    steps["next", "reward"][70, 500] = 0.5
    with pytest.raises(InputError, match=r"reward is 0\.5, but compute_reward gives"):
        Hindsight(reward, goals=1)(steps)


def test_an_ending_that_the_real_episode_lacks_is_named():
    steps = stream(2, 30, ending=0)
    steps["next", "achieved_goal"][1, 5], steps["next", "reward"][1, 5] = FAR, 0
    with pytest.raises(InputError, match=r"went on after .* compute_terminated is true"):
        relabelled(Hindsight(reward, reached), steps, 5)
    steps["next", "done"][1, 5] = steps["next", "terminated"][1, 5] = True
    assert len(relabelled(Hindsight(reward, reached, goals=1), steps, 5)) == 60


def test_rewards_that_compute_reward_does_not_give_are_named():
    steps = stream(2, 30)
    steps["next", "reward"] *= 10
    with pytest.raises(InputError, match="reward is -10, but compute_reward gives -1 "):
        relabelled(Hindsight(reward), steps, 5)


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        (lambda a, d, info: info["force"], None, "needs 'force', but hindsight gives it an empty"),
        (lambda a, d, info: a - d, None, r"compute_reward gave float32 of shape \[\d+, 2\]"),
        (lambda a, d, info: None, None, "compute_reward gave object"),
        (reward, lambda s: s.exclude("desired_goal"), "have no 'desired_goal'"),
        (
            reward,
            lambda s: s.set("desired_goal", s["next", "reward"]),
            r"\[2\], but desired_goal \[1\]",
        ),
        (reward, lambda s: s.set("steps_to_next_obs", s["next", "reward"]), "before NStep"),
    ],
)
def test_what_cannot_be_relabelled_is_named(function, change, message):
    steps = stream(1, 9, ending=0.5)
    with pytest.raises(InputError, match=message):
        Hindsight(function)(change(steps) if change else steps)
