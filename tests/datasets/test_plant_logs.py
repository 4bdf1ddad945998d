"""A plant's log: no reward column, and times as text."""

import pandas as pd
import pytest

from modularl_td3 import InputError, load_transitions, resume, train
from tests.recipes.runs import TINY

COLUMNS = {"observation": "speed", "action": "brake", "step": "time"}
TIMES = pd.date_range("2025-03-13 23:59:58", periods=5, freq="500ms")


def table(times=TIMES):
    return pd.DataFrame({"time": times, "speed": [5, 4.5, 3, 2, 1], "brake": [1, 1, 0.5, 0, 0]})


def cost(rows):
    return -rows["speed"].shift(-1) - rows["brake"]


def rewards(source, **options):
    options = {"columns": COLUMNS, "reward": cost, "time_limit": float("inf")} | options
    return load_transitions(source, **options)["next", "reward"].flatten().tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%S.%f+02:00",
        "%d.%m.%Y %H:%M:%S.%f",
        "%m/%d/%y %I:%M:%S.%f %p",
        "%d %b %Y %H:%M:%S.%f",
    ],
)
def test_a_reward_of_the_next_row_with_times_as_text(spelling, tmp_path):
    rows = table(TIMES.strftime(spelling))
    rows.rename(columns=str.title).to_csv(tmp_path / "log.csv", sep=";", decimal=",", index=False)
    assert rewards(rows) == rewards(tmp_path / "log.csv") == [-5.5, -4, -2.5, -1]


def test_an_ambiguous_date_needs_its_format():
    rows = table((TIMES - pd.Timedelta(days=10)).strftime("%d/%m/%Y %H:%M:%S.%f"))
    with pytest.raises(InputError, match=r"row 4 .*04/03/2025.*ambiguous.*time_format"):
        rewards(rows)
    assert len(rewards(rows, time_format="%d/%m/%Y %H:%M:%S.%f")) == 4
    with pytest.raises(InputError, match="rows are missing"):
        rewards(rows, time_format="%m/%d/%Y %H:%M:%S.%f")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": lambda rows: rows["sped"]}, "KeyError: 'sped'.*'speed'"),
        ({"reward": lambda rows: rows["speed"].sum()}, "one number for each"),
        ({"reward": lambda rows: rows["speed"].shift(1)}, "row 0 .*reward function"),
        ({"columns": COLUMNS | {"reward": "speed"}}, "as a function and in columns"),
        ({"time_format": "%H:%M"}, "row 0 .*cannot be read as a time"),
    ],
)
def test_faults_are_named(options, message):
    with pytest.raises(InputError, match=message):
        rewards(table(TIMES.astype(str)), **options)


@pytest.mark.parametrize("reward", [cost, lambda rows: cost(rows)])
def test_a_run_takes_the_function_and_resumes(reward, tmp_path):
    options = {"reward": reward, "time_limit": float("inf")}
    settings = TINY | {"recipe": "td3-bc", "steps": 2, "out": tmp_path}
    train(None, dataset=table(), dataset_columns=COLUMNS, dataset_options=options, **settings)
    run = resume(tmp_path, steps=4, dataset_options=options)
    assert run.replay_buffer[:]["next", "reward"].flatten().tolist() == [-5.5, -4, -2.5, -1]


def test_the_function_sees_alternating_episodes_one_after_the_other():
    rows = pd.DataFrame({"rig": [*"ababab"], "time": [0, 0, 1, 1, 2, 2], "brake": 0})
    rows["speed"] = [1, 100, 2, 200, 3, 300]
    assert rewards(rows, columns=COLUMNS | {"episode": "rig"}) == [-2, -3, -200, -300]


@pytest.mark.parametrize("arrange", [lambda r: r.sort_values("k"), lambda r: r.set_index("k")])
def test_rewards_stay_with_their_rows(arrange):
    rows = table().assign(k=[4, 2, 0, 1, 3])
    assert rewards(rows, reward=lambda rows: arrange(rows)["speed"]) == [5, 4.5, 3, 2]


def test_a_clock_without_a_date_passes_midnight():
    assert rewards(table(TIMES.strftime("%H:%M:%S.%f"))) == [-5.5, -4, -2.5, -1]


def test_within_one_day_the_order_of_a_date_does_not_matter():
    times = (TIMES - pd.Timedelta(days=10, hours=1)).strftime("%d/%m/%y %H:%M:%S.%f")
    assert rewards(table(times.str.replace("03/03", "03/04"))) == [-5.5, -4, -2.5, -1]


def test_two_digits_may_be_the_year():
    with pytest.raises(InputError, match="ambiguous"):
        rewards(table(TIMES.strftime("%y-%m-%d %H:%M:%S.%f")))


def test_a_terminal_row_does_not_get_the_next_episodes_value():
    rows = table().assign(terminated=[0, 1, 0, 0, 0])
    with pytest.raises(InputError, match=r"row 1 .*that episode's own rows"):
        rewards(rows)
    assert rewards(rows, reward=lambda r: r["speed"] - r["speed"].max()) == [0, -0.5, -2, -3]


def test_a_date_and_a_time_in_two_columns():
    rows = table(TIMES.strftime("%H:%M:%S.%f")).assign(day=TIMES.strftime("%d.%m.%Y"))
    assert rewards(rows, columns=COLUMNS | {"step": ["day", "time"]}) == [-5.5, -4, -2.5, -1]
