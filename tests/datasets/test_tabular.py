import re

import numpy as np
import pandas as pd
import pytest

from modularl_td3.datasets import tabular
from modularl_td3.datasets.loading import load_transitions
from modularl_td3.errors import InputError
from modularl_td3.storage import tables
from tests.datasets.logs import summary

CLEAN = """\
run,x,v,force,gain,fell
a,0.5,1,-0.25,1.5,0
a,1.5,2,0.25,2.5,0
a,2.5,3,0.75,3.5,0
b,7.5,4,0.5,-1,0
b,8.5,5,-0.5,-2,1
"""
COLUMNS = {
    "observation": ["x", "v"],
    "action": "force",
    "reward": "gain",
    "episode": "run",
    "terminated": "fell",
}
RIGHT = [
    (0.5, -0.25, 1.5, 1.5, None),
    (1.5, 0.25, 2.5, 2.5, "truncated"),
    (7.5, 0.5, -1, 8.5, None),
    (8.5, -0.5, -2, 8.5, "terminated"),
]


@pytest.fixture(autouse=True)
def short_parts(monkeypatch):
    monkeypatch.setattr(tables, "PART_ROWS", 3)
    monkeypatch.setattr(tabular, "PARQUET_ROWS", 3)


@pytest.fixture
def load(tmp_path):
    def load(text, columns=COLUMNS, **options):
        (tmp_path / "log.csv").write_bytes(text.encode())
        return load_transitions(tmp_path / "log.csv", columns=columns, **options)

    return load


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.upper().replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        "Rig 4: force and gain of each run\n\n" + CLEAN.replace("\n", "\n\n,,,,,\n"),
        CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",TRUE\n"),
        CLEAN.replace(",0\n", ",no\n\n").replace(",1\n", ",Yes\n"),
        CLEAN.replace("\n", ",note\n"),
        CLEAN.replace("a,1.5", "a ,1.5"),
    ],
)
def test_a_table_gives_the_same_transitions_however_it_was_saved(load, text):
    assert summary(load(text)) == RIGHT


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("7.5,4", "7.5,", "row 8: 'v' is blank or NaN"),
        ("7.5,4", "7.5,#DIV/0!", "row 8: 'v' is '#DIV/0!', which is not a plain number"),
        ("b,7.5", ",7.5", "row 8: 'run' is blank or NaN"),
        ("-0.5,-2,1", "-0.5", "row 9: 'fell' is blank or NaN"),
        ("0.25,2.5", "1.25,2.5", "row 5: 'force' is 1.25, outside the action's bounds"),
    ],
)
def test_a_fault_is_named_with_the_row_that_an_editor_shows(load, old, new, message):
    text = "Title\n\n" + CLEAN.replace("\nb,7.5", "\n\nb,7.5")
    with pytest.raises(InputError, match=re.escape(message)):
        load(text.replace(old, new), action_low=-1, action_high=1)


def test_a_fault_keeps_its_row_when_the_rows_are_sorted(load):
    text = "episode,step,observation,action,reward\n1,1,0,0,0\n2,0,0,0,0\n1,0,0,0,\n2,1,0,0,0\n"
    with pytest.raises(InputError, match="row 4: 'reward' is blank"):
        load(text, columns=None)


def test_numbered_columns_go_by_number_and_others_by_place(load):
    text = "q10,q2,q1,v_hip,v_ankle,action,reward,step\n10,2,1,5,6,0,0,0\n10,2,1,5,7,0,0,1\n"
    rows = load(text, columns={"observation": {"angles": "q*", "arm": {"speeds": "V_*"}}})
    assert rows["angles"].tolist() == [[1, 2, 10]]
    assert rows["next", "arm", "speeds"].tolist() == [[5, 7]]


def test_several_columns_may_number_an_episode(load):
    text = "day,run,observation,action,reward\n1,1,0,0,0\n1,1,1,0,0\n2,1,2,0,0\n2,1,3,0,0\n"
    rows = load(text, columns={"episode": ["day", "run"]})
    assert summary(rows) == [(0, 0, 0, 1, "truncated"), (2, 0, 0, 3, "truncated")]


def test_missing_columns_and_rows_are_named(load):
    with pytest.raises(InputError, match=r"has no 'forse' for the action, only 'run', .*'force'\?"):
        load(CLEAN, COLUMNS | {"action": "forse"})
    with pytest.raises(InputError, match="has a header but no rows"):
        load(CLEAN.splitlines()[0])


def test_parquet_may_have_lists_times_an_index_and_nullable_types(tmp_path):
    pytest.importorskip("pyarrow")
    table = pd.DataFrame(
        {
            "run": pd.Categorical(list("aaabb")),
            "time": pd.date_range("2024-01-01", periods=5, freq="20ms", tz="UTC"),
            "state": [[x, 0.0] for x in (0.5, 1.5, 2.5, 7.5, 8.5)],
            "force": pd.array([-0.25, 0.25, 0.75, 0.5, -0.5], dtype="Float32"),
            "gain": [1.5, 2.5, 3.5, -1, -2],
            "fell": pd.array([False] * 4 + [True], dtype="boolean"),
        }
    ).set_index(["run", "time"])

    def load():
        table.to_parquet(tmp_path / "log.parquet")
        columns = COLUMNS | {"observation": "state", "step": "time"}
        return load_transitions(tmp_path / "log.parquet", columns=columns)

    assert summary(load()) == RIGHT
    for cell, message in [([1, np.nan], r"'state\[1\]' is blank"), ([1.0], "'state' is not a")]:
        table["state"] = [*table["state"].iloc[:4], cell]
        with pytest.raises(InputError, match=rf"row 4 \(counting from 0\): {message}"):
            load()
