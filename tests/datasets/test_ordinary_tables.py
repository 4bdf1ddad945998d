"""Tables as other programs write them give the true columns, or name their fault."""

import numpy as np
import pytest

from modularl_td3 import InputError, load_transitions
from modularl_td3.storage.tables import PART_ROWS

ROWS = [[0, 1, 0.5, -1, 230], [1, 2, 0.25, -2, 231], [2, 3, 0, -3, 232]]
NAMES = ["time", "observation", "action", "reward", "volts"]
BODY = "".join(",".join(map(str, row)) + "\n" for row in ROWS)


def read(file, contents=None, **options):
    if contents is not None:
        file.write_bytes(contents.encode(options.get("encoding", "utf-8")))
    rows = load_transitions(file, **{"time_limit": np.inf} | options)
    return [rows[key].flatten().tolist() for key in ("observation", "action", ("next", "reward"))]


TRUE = [[1, 2], [0.5, 0.25], [-1, -2]]


@pytest.mark.parametrize(("delimiter", "comments"), [(" ", "# "), (",", "# "), ("\t", "% ")])
def test_numpys_header_shifts_no_column(delimiter, comments, tmp_path):
    options = {"delimiter": delimiter, "comments": comments}
    np.savetxt(file := tmp_path / "log.txt", ROWS, header=delimiter.join(NAMES), **options)
    assert read(file) == TRUE


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        (",".join(NAMES) + "\n" + BODY, {"encoding": "utf-16"}),
        (",".join(NAMES) + "\ns,m³/h,%,-,V\n" + BODY, {"encoding": "cp1252"}),
        (",".join(NAMES) + "\n[s],[m],,[€],[V]\n" + BODY, {}),
        (",".join(NAMES) + ",\n" + BODY, {}),
        (",".join(NAMES) + "\n" + BODY.replace("\n", ",\n"), {}),
        (",".join(NAMES) + "\n" + BODY.replace("231", '"a note\nof two lines"'), {}),
    ],
)
def test_an_ordinary_table_is_read(contents, options, tmp_path):
    assert read(tmp_path / "log.csv", contents, **options) == TRUE


@pytest.mark.parametrize("start", ["", '"",'])
def test_the_row_names_of_r_are_no_column(start, tmp_path):
    header = start + ",".join(f'"{name}"' for name in NAMES) + "\n"
    rows = "".join(f'"{number}",{row}\n' for number, row in enumerate(BODY.split(), start=1))
    assert read(tmp_path / "log.csv", header + rows) == TRUE


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("// " + " ".join(NAMES) + "\n" + BODY.replace(",", " "), "6 names in its header"),
        ("date," + ",".join(NAMES) + "\n" + BODY, "at most 5 cells in a row"),
        (",".join(NAMES) + "\n" + BODY.replace("230", '"odd noise').replace("232", '5"'), "row 2"),
        (",".join(NAMES) + "\n" + BODY.replace("0,1,", '"a,1,').replace("2,3,", 'b",3,'), "quote"),
        (",".join(NAMES) + "\n" + BODY.replace("231", '"never closed'), "quote"),
    ],
)
def test_a_table_that_would_be_misread_is_named(contents, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "log.csv", contents)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-32"])
def test_another_encoding_is_named_with_its_option(encoding, tmp_path):
    (file := tmp_path / "log.csv").write_text("time,m³/h,action,reward,volts\n" + BODY, encoding)
    with pytest.raises(InputError, match="give its encoding"):
        read(file, columns={"observation": "m³/h"})
    assert read(file, columns={"observation": "m³/h"}, encoding=encoding) == TRUE


@pytest.mark.parametrize("names", [["38", "39b"], ["01", "1"], ["1e3", "1000"]])
def test_an_episodes_name_is_text_in_every_part_of_a_long_table(names, tmp_path):
    lengths = PART_ROWS + 5, 5
    rows = "".join(f"{name},0,0,0\n" * length for name, length in zip(names, lengths, strict=True))
    (file := tmp_path / "log.csv").write_text("episode,observation,action,reward\n" + rows)
    assert load_transitions(file)["is_init"].sum() == 2
