import numpy as np
import pytest

from modularl_td3.errors import InputError
from modularl_td3.storage.tables import PART_ROWS, find_columns, numbers, read_table


def read(tmp_path, contents, expected=("step", "gain"), encoding="utf-8", **options):
    (tmp_path / "table.csv").write_bytes(contents.encode(encoding))
    return read_table(tmp_path / "table.csv", expected, **options)


def column(table, name):
    (found,) = find_columns(table, name)
    return numbers(table, found).tolist()


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("step,gain\n1,0.5\n2,-1.25\n", [2, 3]),
        ("step,gain\r1,0.5\r2,-1.25", [2, 3]),
        ("\ufeffSTEP;Gain\r\n1;0,5\r\n2;-1,25\r\n", [2, 3]),
        ('step,gain\n1,"0,5"\n2,"-1,25"\n', [2, 3]),
        ("step\tgain\n1\t0.5\n2\t−1.25\n", [2, 3]),
        ("step   gain\n1   0.5\n2   -1.25\n", [2, 3]),
        (" step , gain \n 1 , 0.5 \n 2 , -1.25 \n", [2, 3]),
        ("step,gain\n1,0.5,\n2,-1.25,\n", [2, 3]),
        ("sep=;\nstep;gain\n1;0.5\n2;-1.25\n", [3, 4]),
        ("The gain at each step of a run\n\nstep,gain\n\n1,0.5\n,\n  \n2,-1.25\n\n", [5, 8]),
        ('"Two\nlines"\nnote,step,gain\n"a\nb",1,0.5\n,2,-1.25\n', [3, 4]),
    ],
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, text, rows, as_text):
    table = read(tmp_path, text, text=["*"] * as_text)
    assert (column(table, "step"), column(table, "gain")) == ([1, 2], [0.5, -1.25])
    assert table.index.tolist() == rows


def test_decimal_commas_may_begin_far_down(tmp_path):
    table = read(tmp_path, "step;gain\n" + "1;0\n" * 300 + "2;0,5\n3;1,125\n")
    assert column(table, "gain")[-2:] == [0.5, 1.125]


def test_text_keeps_every_digit_and_word(tmp_path):
    table = read(tmp_path, "step,gain,note\n1,0.30000000000000004,NA\n2,,\n", text=["*"])
    np.testing.assert_array_equal(column(table, "gain"), [0.1 + 0.2, np.nan])
    assert table["note"].iloc[0] == "NA"


def test_the_exact_spelling_wins_and_patterns_keep_the_files_order(tmp_path):
    table = read(tmp_path, "step,x,X,q[1],Q[0],v[1],v[0]\n1,2,3,4,5,6,7\n")
    assert find_columns(table, "X") == ["X"]
    assert find_columns(table, "V[*]") == ["v[1]", "v[0]"]
    assert find_columns(table, "y") == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n", "no header row with 'step' or 'gain'.*starts with 'a,b'"),
        ("title\nstep,gain\n1,2\n\n2,high\n", "row 5: 'gain' is 'high', which is not a plain"),
        ("step;gain\n1;1,250\n", "row 2: 'gain' is '1,250', where ',' may mark decimals or thou"),
        ("step;gain\n0,5;1.250\n", "row 2: 'gain' is '1.250', where '.' may mark"),
        ("step;gain\n1;0,5\n2;1.250,5\n", "row 3: 'gain' is '1.250,5'"),
        ("step,gain\n1,0,5\n2,1,25\n", "row 2 has 3 cells, but its header 2"),
        ("title\nstep,gain\n1,0.5\n2,1,25\n", "row 4 has 3 cells, but its header 2"),
        ("step,gain,gain\n1,2,3\n", "several columns for 'gain'"),
        ("step,GAIN,Gain\n1,2,3\n", "several columns for 'gain'"),
    ],
)
def test_what_is_doubtful_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        column(read(tmp_path, text), "gain")


def test_utf_16_is_named_and_a_note_in_another_encoding_does_no_harm(tmp_path):
    with pytest.raises(InputError, match="not UTF-8"):
        read(tmp_path, "step,gain\n1,2\n", encoding="utf-16")
    assert column(read(tmp_path, "step,gain,note\n1,2,20 °C\n", encoding="cp1252"), "gain") == [2]


@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_faults_and_empty_rows_are_found_between_the_parts_of_a_long_table(tmp_path, offset):
    start = "step,gain\n" + "1,2\n" * (PART_ROWS + offset)
    table = read(tmp_path, start + "\n3,4\n")
    assert (table.index[-1], column(table, "gain")[-2:]) == (PART_ROWS + offset + 3, [2, 4])
    assert len(read(tmp_path, start + "\n\n\n")) == PART_ROWS + offset
    with pytest.raises(InputError, match="not a regular table"):
        read(tmp_path, start + "3,0,5\n4,1\n")


def test_a_header_alone_is_a_table_without_rows(tmp_path):
    assert column(read(tmp_path, "step,gain\n"), "gain") == []
