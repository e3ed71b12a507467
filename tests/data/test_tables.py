import io

import numpy as np
import pytest
import torch

from tests.data.files import assert_holds, read, takes, write
from tosaic import InvalidInput, TosaicWarning

pytestmark = pytest.mark.filterwarnings("error::tosaic.TosaicWarning")

VALUES = np.array([[0.5, -1.25, 3], [1234.5, 0, -0.125], [7, 8.5, 0.001], [-2, 4, 6]])
BODY = "0.5,-1.25,3\n1234.5,0,-0.125\n7,8.5,0.001\n-2,4,6\n"
CLEAN = "x,y,z\n" + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def each_row(template, header):
    return header + "\n" + "".join(template.format(*row) for row in enumerate(BODY.splitlines()))


def savetxt(**options):
    np.savetxt(file := io.StringIO(), VALUES, **options)
    return file.getvalue()


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "aligned": CLEAN.replace(",", "    ").replace("\n", " \n  "),
    "decimal_commas": GERMAN,
    "decimal_commas_and_spaces": GERMAN.replace(";", " "),
    "quoted_decimal_commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "grouped": CLEAN.replace("1234.5", '"1,234.5"'),
    "grouped_by_points": GERMAN.replace("1234", "1.234"),
    "grouped_by_spaces": GERMAN.replace("1234", "1\u202f234"),
    "typeset_minus": CLEAN.replace("-", "−"),
    "title": "Wrist sensor; walking, 2024\nRate,100\n\n" + CLEAN,
    "excel_hint": "sep=;\n" + GERMAN,
    "units": "x,y,z\ng,g,g\n" + BODY,
    "empty_rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "trailing_separators": CLEAN.replace("\n", ",\n"),
    "comments": CLEAN.replace("\n7", "\n# paused, 2, 3\n7"),
    "footer": CLEAN + "\nExported by Logger 2.1\n",
    "carriage_returns": CLEAN.replace("\n", "\r"),
    "excel_utf_8": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf_16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows_1252": ("Température à 20 °C\n" + CLEAN).encode("cp1252"),
    "savetxt": savetxt(header="x y z"),
    "savetxt_with_commas": savetxt(header="x,y,z", delimiter=","),
    "total": each_row("t{},{}\n", "time,x,y,z") + "Total,1240,11.25,8.876\n",
    "labels_like_a_total": each_row("average,{1}\n", "grade,x,y,z"),
    "row_index": each_row("{},{}\n", ",x,y,z"),
    "times_and_labels": each_row('2024-01-02 10:00:0{},{},"walk, slow"\n', "time,x,y,z,label"),
}
UNNAMED = {
    "no_header": BODY,
    "only_a_title": "Walking\n" + BODY,
    "pandas": each_row("{},{}\n", ",0,1,2"),
    "pandas_without_index": "0,1,2\n" + BODY,
}


@pytest.mark.parametrize("case", SAVED | UNNAMED)
def test_tables_as_people_save_them(case):
    path = write("a.csv", (SAVED | UNNAMED)[case])
    assert_holds(*read(path, takes(1, 4, 3)), VALUES)
    if case in SAVED:
        assert_holds(*read(path, takes(1, 4, 2), columns=("Z", "x")), VALUES[:, [2, 0]])


@pytest.mark.parametrize(
    ("shape", "flags", "expected"),
    [
        ((1, 3), {}, VALUES),
        ((2, 3), {}, VALUES),
        ((1, 3, 4), {}, VALUES.T),
        ((1, 3, 2), {"hop": 1}, torch.tensor(VALUES).unfold(0, 2, 1)),
        ((1, 2), {"columns": ("y",)}, VALUES[:, 1]),
        ((1, 3), {"columns": ("2-3", "1")}, VALUES[:, [1, 2, 0]]),
    ],
)
def test_the_input_says_which_axis_is_time(shape, flags, expected):
    assert_holds(*read(write("d/a.CSV", CLEAN).parent, takes(*shape), **flags), expected)


def test_a_first_row_that_could_be_a_header_is_kept_with_a_warning():
    with pytest.warns(TosaicWarning, match="line 1 of a.csv is read as data"):
        assert_holds(*read(write("a.csv", "0,1,2\n5,6,7\n"), takes(1, 3)), [0, 1, 2, 5, 6, 7])


def test_settings_around_one_column_of_numbers():
    text = "Rate,100\nGain,2\ntime,level\n10:00:00,0.5\n10:00:01,1.5\nSamples,2\n"
    assert_holds(*read(write("a.csv", text), takes(1, 2)), [0.5, 1.5])


def test_three_decimals_throughout_are_decimals():
    assert_holds(*read(write("a.csv", "1.125,2\n3.500,4\n"), takes(1, 2)), [1.125, 2, 3.5, 4])


def test_files_with_their_columns_in_different_orders():
    write("d/1.csv", "x,y\n1,2\n")
    write("d/2.csv", "Y,X\n4,3\n")
    assert_holds(*read("d", takes(1, 2), columns=("x", "y")), [1, 2, 3, 4])
    with pytest.raises(InvalidInput, match=r"2.csv has its columns in another order.*\n.*x,y"):
        read("d", takes(1, 2))


REFUSED = {
    "gap": (CLEAN.replace("8.5", ""), {}, "line 4, column 2 of a.csv holds ''"),
    "gap_in_the_first_row": (CLEAN.replace("0.5,-1.25", ","), {}, "line 2, column 1"),
    "short_last_row": (CLEAN + "1,2", {}, "line 6, column 3"),
    "nan": (CLEAN.replace("8.5", "NaN"), {}, "line 4, column 2 of a.csv holds 'NaN'"),
    "spreadsheet_error": (CLEAN.replace("\n7", "\n#DIV/0!"), {}, "line 4, column 1"),
    "unquoted_group": (CLEAN.replace("1234", "1,234"), {}, "line 3, column 4.*past the last"),
    "ambiguous_comma": ("1,234;5;6\n7;8;9\n", {}, "line 1, column 1.*decimals or thousands"),
    "ambiguous_point": ("1.234;5;6\n7.000;8;9\n", {}, "decimals or thousands"),
    "points_among_whole_numbers": ("987\t5\t6\n1.234\t8\t9\n", {}, "line 2.*or thousands"),
    "both_decimal_marks": (GERMAN.replace("8,5", "8.5"), {}, "line 4, column 2"),
    "extra_column": (each_row("{},{}\n", "t,x,y,z"), {}, r"\(t, x, y, z\).*\n.*--columns"),
    "unknown_name": (CLEAN, {"columns": ("w",)}, "no column named 'w'\n.*x, y, z"),
    "unknown_number": (CLEAN, {"columns": ("0-2",)}, "from 1 to 3"),
    "repeated_name": ("x,x,z\n" + BODY, {"columns": ("x",)}, "2 columns named"),
    "short_header": (each_row("{},{}\n", "x,y,z"), {"columns": ("x",)}, "fewer columns"),
    "too_short": (CLEAN, {"slots": takes(1, 3, 5)}, "4 time step.*takes 5"),
    "image": (CLEAN, {"slots": takes(1, 3, 6, 8)}, "is a table"),
    "only_a_header": ("x,y,z\n", {}, "no numbers"),
    "empty": ("", {}, "no numbers"),
    "binary": (np.random.default_rng(0).bytes(2000), {}, "not text"),
    "open_quote": (CLEAN + '"' + BODY * 5000, {}, "a.csv"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_cause(case):
    content, options, message = REFUSED[case]
    with pytest.raises(InvalidInput, match=message):
        read(write("a.csv", content), **{"slots": takes(1, 3), **options})
