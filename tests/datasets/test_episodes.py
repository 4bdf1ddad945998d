import math
import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from modularl_td3.datasets import faults
from modularl_td3.datasets.loading import load_transitions, read_log
from modularl_td3.errors import InputError
from tests.datasets.logs import arrays, expected, save, steps, summary, table_columns

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NEXT = "next_observations"


@pytest.fixture
def load(tmp_path):
    return lambda named, **options: summary(
        load_transitions(save(tmp_path / "log.npz", named), **options)
    )


def test_the_keys_types_and_values_are_torchrls(tmp_path):
    rows = load_transitions(save(tmp_path / "log.npz", arrays(without=(NEXT, "episode", "step"))))
    assert summary(rows) == [
        (0, -0.25, 0, 1, None),
        (1, -0.125, -0.5, 2, "truncated"),
        (10, -0.25, -1, 11, None),
        (11, -0.125, -1.5, 11, "terminated"),
        (20, -0.25, -2, 21, "truncated"),
    ]
    floats, flags = torch.float32, ((5, 1), torch.bool)
    assert {key: (tuple(v.shape), v.dtype) for key, v in rows.items(True, True)} == {
        "observation": ((5, 2), floats),
        "action": ((5, 1), floats),
        "is_init": flags,
        ("next", "observation"): ((5, 2), floats),
        ("next", "reward"): ((5, 1), floats),
        **{("next", name): flags for name in ("done", "terminated", "truncated")},
    }


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    episodes=st.lists(st.tuples(st.integers(1, 6), st.sampled_from(["terminated", "truncated"]))),
    suffix=st.sampled_from([".npz", ".h5", ".csv", ".parquet"]),
    marks=st.sampled_from([("timeouts",), ("episode",), ("step",), ("episode", "step")]),
    has_next=st.booleans(),
    random=st.randoms(use_true_random=False),
)
def test_any_episodes_come_back_from_any_format_and_marks(
    tmp_path_factory, episodes, suffix, marks, has_next, random
):
    rows = steps([(2, "truncated"), *episodes])
    if marks == ("step",):  # a count that stays at 0 could be a repeated row
        rows = [row for row in rows if row["step"] or not row["timeouts"]]
    saved = random.sample(rows, len(rows)) if len(marks) == 2 else rows
    without = {"timeouts", "episode", "step"} - set(marks) | (set() if has_next else {NEXT})
    named = arrays(saved, without)
    columns = table_columns(named) if suffix in (".csv", ".parquet") else None
    path = save(tmp_path_factory.mktemp("logs") / f"log{suffix}", named)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(faults, "BLOCK_NUMBERS", 6)
        loaded = summary(load_transitions(path, columns=columns, time_limit=math.inf))
    firsts = list(dict.fromkeys(row["episode"] for row in saved))
    rows.sort(key=lambda row: firsts.index(row["episode"]))
    assert loaded == expected(rows, has_next=has_next)


def test_next_observations_show_the_time_outs_that_have_no_flag(load):
    assert load(arrays(without=("episode", "step", "timeouts"))) == expected()


def test_a_lost_row_cuts_its_episode_and_is_warned_of(load):
    rows = steps()
    del rows[1]
    with pytest.warns(UserWarning, match=r"row 0 \(counting from 0\): the next observation is not"):
        assert load(arrays(rows)) == [(0, -0.25, 0, 1, "truncated"), *expected()[2:]]


def test_a_time_limit_ends_the_episodes_and_is_never_terminal(load):
    rows = steps([(3, "truncated"), (2, "terminated"), (3, "truncated"), (3, "truncated")])
    named = arrays(rows, without=("episode", "step", NEXT))
    timeouts = named.pop("timeouts")
    right = expected(rows, has_next=False)
    with pytest.raises(InputError, match="only 'terminals' ends the episodes"):
        load(named)
    assert load(named, time_limit=3) == right

    named["terminals"] |= timeouts  # as Gym's old `done`
    with pytest.raises(InputError, match=r"seems to mark time-outs too. Give time_limit=3"):
        load(named)
    assert load(named, time_limit=3) == right
    assert [row[-1] for row in load(named, time_limit=math.inf)].count("terminated") == 4
    with pytest.raises(InputError, match=r"row 2 .* flagged as terminal too"):
        load(named | {"timeouts": timeouts})
    as_done = {"terminated": [], "done": "terminals"}
    assert load(named | {"timeouts": timeouts}, columns=as_done) == right

    named["dones"] = named.pop("terminals")
    with pytest.raises(InputError, match=r"'dones' in .* does not tell terminal states from time"):
        load(named)
    assert load(named, time_limit=3) == load(named | {"timeouts": timeouts}) == right


def test_a_terminal_state_may_fall_on_the_time_limit(load):
    rows = steps([(3, "truncated"), (3, "terminated")])
    rows[-1]["timeouts"] = 1
    assert load(arrays(rows), time_limit=3) == expected(rows)


def test_a_log_without_any_marks_must_be_declared_unbroken(load):
    rows = steps([(4, None)])
    named = arrays(rows, without=("episode", "step", NEXT, "terminals", "timeouts"))
    with pytest.raises(InputError, match="says where an episode ends"):
        load(named)
    assert load(named, time_limit=math.inf) == expected(rows, has_next=False)


@pytest.mark.parametrize("marks", [("episode",), ("step",), ("timeouts",)])
@pytest.mark.parametrize("flags_on_final_row", [False, True])
def test_a_row_without_action_and_reward_is_the_final_observation(load, marks, flags_on_final_row):
    rows = []
    for row in steps():
        rows.append(row)
        if row["last"]:
            flags = {"terminals": 0, "timeouts": 0}
            final = {"observations": row[NEXT], "actions": [math.nan], "rewards": math.nan}
            rows.append(row | final | {"step": row["step"] + 1})
            rows[-2 if flags_on_final_row else -1].update(flags)
    without = {"episode", "step", "timeouts", NEXT} - set(marks)
    assert load(arrays(rows, without)) == expected()


@pytest.mark.parametrize("row", [1, 4])
def test_one_blank_row_among_whole_episodes_is_a_gap(load, row):
    named = arrays(without=(NEXT,))
    named["actions"][row] = named["rewards"][row] = math.nan
    with pytest.raises(InputError, match=f"row {row} .* 'actions' is blank or NaN"):
        load(named)


def test_a_clock_shows_gaps_despite_its_jitter(load):
    rows = steps([(6, None)])
    named = arrays(rows, without=(NEXT, "episode", "step", "terminals", "timeouts"))
    named["t"] = 1.7e9 + np.array([0, 0.021, 0.039, 0.08, 0.101, 0.12])
    with pytest.raises(InputError, match=r"row 3 .* 0.041, where 0.021 is usual, so rows are"):
        load(named, columns={"step": "t"})
    loaded = load(named, columns={"step": "t"}, split_gaps=True)
    assert [(row[0], row[-1]) for row in loaded] == [
        (0, None),
        (1, "truncated"),
        (3, None),
        (4, "truncated"),
    ]


@pytest.mark.parametrize(
    ("lost", "without", "options"),
    [
        (0, (NEXT,), {}),  # the log begins inside an episode
        (2, (NEXT,), {"split_gaps": True}),
        (2, ("step",), {}),  # only the next observation shows the gap
    ],
)
def test_lost_rows_do_not_turn_a_time_out_into_a_terminal_state(load, lost, without, options):
    rows = steps([(6, "truncated"), (3, "terminated"), (6, "truncated")])
    rows = [row | {"done": row["last"]} for row in rows[:lost] + rows[lost + 1 :]]
    named = arrays(rows, without=("episode", "terminals", "timeouts", *without))
    with pytest.warns(UserWarning, match="lacks earlier rows|cut at each") as given:
        loaded = load(named, time_limit=6, **options)
    assert re.search(
        r"row 4 .* lacks earlier rows.*\. 1 such rows are left out", str(given[-1].message)
    )
    assert [row[0] for row in loaded if row[-1] == "terminated"] == [12]


def test_a_flag_that_is_seen_to_spare_time_outs_is_trusted_in_a_partial_episode(load):
    rows = steps([(3, "terminated"), (4, "truncated"), (2, None)])[1:]
    assert load(arrays(rows, without=("timeouts",)), time_limit=4) == expected(rows)


def test_a_clock_that_runs_on_does_not_make_episodes_seem_partial(load):
    rows = steps([(4, "truncated"), (2, "terminated")])
    rows = [row | {"done": row["last"], "step": time} for time, row in enumerate(rows)]
    named = arrays(rows, without=("episode", "terminals", "timeouts"))
    assert load(named, time_limit=4) == expected(rows)


def test_next_observations_from_after_a_reset_are_warned_of(load):
    rows = steps([(3, "truncated"), (2, "terminated"), (2, None)])
    named = arrays(rows)
    named[NEXT][:-1] = named["observations"][1:]
    with pytest.warns(UserWarning, match=r"row 2 .* the following episode's first"):
        load(named)
    assert load(named, columns={"next_observation": []}) == expected(rows, has_next=False)
    named["terminals"][2], named["timeouts"][2] = 1, 0  # no critic reads what follows these
    load(named, time_limit=math.inf)


def test_the_reset_steps_of_a_vector_env_are_left_out(load):
    env = gym.make_vec("Pendulum-v1", 1, "sync", max_episode_steps=4)
    (seen, _), action, rows = env.reset(seed=0), np.zeros((1, 1)), []
    for _ in range(12):
        after, *outcome, _ = env.step(action)
        rows.append((seen, action, after, *outcome))
        seen = after
    names = ("observations", "actions", NEXT, "rewards", "terminals", "timeouts")
    with pytest.warns(UserWarning, match=r"row 4 .* vector environment's reset"):
        loaded = load(dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True)))
    assert len(loaded) == 10


def test_environments_that_alternate_are_parted(load):
    rows = steps([(2, "truncated"), (3, "terminated"), (3, "truncated"), (2, "truncated")])
    first, second = rows[:5], rows[5:]
    mixed = [
        row | {"episode": env}
        for pair in zip(first, second, strict=True)
        for env, row in enumerate(pair)
    ]
    for without in [(NEXT, "step"), (NEXT, "timeouts")]:
        assert load(arrays(mixed, without)) == expected(rows, has_next=False)
    with pytest.raises(InputError, match=r"row 2 .* an earlier episode's number comes again"):
        load(arrays(mixed, (NEXT, "step", "timeouts")))


def test_repeated_and_reversed_rows_are_named(load):
    rows = steps()
    with pytest.raises(InputError, match=r"row 2 .* a row is repeated"):
        load(arrays([*rows[:2], *rows[1:]], without=(NEXT,)))
    with pytest.raises(InputError, match="falls, as in most rows"):
        load(arrays(steps([(4, None), (4, None)])[::-1], without=(NEXT, "episode")))


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("observations", (4, 1), math.nan, "'observations'[1] is blank or NaN"),
        (NEXT, (1, 0), math.nan, f"'{NEXT}'[0] is blank or NaN"),
        (NEXT, (6, 1), -math.inf, f"'{NEXT}'[1] is infinite"),
        ("rewards", (3,), 1e39, "'rewards' is infinite or too large for float32"),
        ("actions", (5, 0), 1.5, "'actions' is 1.5, outside the action's bounds of -1.0 to 1.0"),
        ("terminals", (2,), 2, "'terminals' is 2, but a flag is 0, 1, false or true"),
    ],
)
def test_a_bad_value_is_named_with_its_row(load, monkeypatch, name, index, value, message):
    monkeypatch.setattr(faults, "BLOCK_NUMBERS", 4)
    named = arrays()
    named[name][index] = value
    with pytest.raises(InputError, match=re.escape(f"row {index[0]} (counting from 0): {message}")):
        load(named, action_low=-1, action_high=1)


def test_huge_values_and_a_blank_after_a_terminal_state_are_no_faults(load):
    named = arrays()
    named["rewards"][0], named[NEXT][4] = 2.0**100, math.nan
    loaded = load(named)
    assert (loaded[0][2], loaded[4]) == (2.0**100, (11, -0.125, -1.5, 11, "terminated"))


def test_each_action_is_clipped_to_its_own_bounds(tmp_path):
    named = arrays(steps([(2, None)])) | {"actions": np.array([[-3, 3], [0.5, 0.5]])}
    bounds = {"action_low": [-2, 1], "action_high": 2}
    log = read_log(save(tmp_path / "log.npz", named), **bounds, clip_actions=True)
    assert log.transitions["action"].tolist() == [[-2, 2], [0.5, 1]]
    assert (log.action_low.tolist(), log.action_high.tolist()) == ([-2, 1], [2, 2])


def test_discrete_actions_are_indices(tmp_path):
    path = save(tmp_path / "log.npz", arrays(steps([(2, None)])) | {"actions": np.array([2, 0])})
    actions = load_transitions(path, num_actions=3)["action"]
    assert (actions.tolist(), actions.dtype) == ([2, 0], torch.int64)
    with pytest.raises(InputError, match=r"row 0 .* is 2, but must be a whole number from 0 to 1"):
        load_transitions(path, num_actions=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip_actions": True}, "states no bounds"),
        ({"clip_actions": "no"}, "must be true or false"),
        ({"action_low": -1}, "action_low is given alone"),
        ({"action_low": 1, "action_high": -1}, "Swap them"),
        ({"action_low": [-1, -1], "action_high": 1}, r"actions have shape \[1\]"),
        ({"action_low": "low", "action_high": 1}, "Give one finite number"),
        ({"action_low": -1, "action_high": 1, "num_actions": 2}, "both discrete and bounded"),
        ({"time_limit": 0}, "time_limit is 0"),
        ({"split_gaps": True}, "gaps show only in a 'step'"),
        ({"columns": ["x"]}, "must map roles to names"),
        ({"columns": {"rewad": "r"}}, "Did you mean 'reward'"),
        ({"columns": {"reward": "r", "rewards": "r"}}, "names the reward twice"),
        ({"columns": {"action": 3}}, "must be a name or a list of names"),
        ({"columns": {"reward": "rewrds"}}, "has no 'rewrds' .* Did you mean 'rewards'"),
        ({"columns": {"reward": "observations", "observation": "actions"}}, "has no 'actions'"),
        ({"columns": {"reward": NEXT}}, "the reward is one number a step"),
        ({"columns": {"observation": "actions", "action": "actions"}}, "and again for the action"),
    ],
)
def test_an_option_that_cannot_hold_is_named(load, options, message):
    with pytest.raises(InputError, match=message):
        load(arrays(), **options)
