"""Tables as users save them."""

import pandas as pd
import pyarrow as pa
import pytest

import cellfeed
from cellfeed_server.config.sheets import read_sheet, typed


def read(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    table, delimiter = read_sheet(str(tmp_path / "t.csv"))
    return {name: typed(name, table[name].combine_chunks(), delimiter)[0].to_pylist() for name in table.column_names}


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "labels", [["0", "3,0", "3,1", "3,10", "3,2"], ["3.1", "3.10", "4"], ["1", "+1"], ["1e2", "100"], ["007", "7"]]
)
def test_labels_that_would_merge_as_numbers_stay_text(tmp_path, labels, delimiter):
    assert read(tmp_path, pd.DataFrame({"x": labels}).to_csv(sep=delimiter))["x"] == labels


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('cell,x\na,"3,1"\nb,"3,2"\n', ["3,1", "3,2"]),
        ("cell;x\na;3,1\nb;-0,25\nc;NA\n", [3.1, -0.25, None]),
        ("cell,x\na,0.0\nb,-0.0\nc,1e-7\n", [0.0, 0.0, 1e-7]),
        ("cell,x\na,TRUE\nb,true\nc,\n", [True, True, None]),
    ],
)
def test_decimal_commas_apply_only_where_commas_do_not_part_the_fields(tmp_path, text, values):
    assert read(tmp_path, text)["x"] == values


@pytest.mark.parametrize("delimiter", " \t,")
@pytest.mark.parametrize("columns", [{"kind": ["T cell", "B"]}, {"kind": ["T cell", "B"], "n": [1, 2]}])
def test_rs_write_table_leaves_the_row_names_out_of_its_header(tmp_path, columns, delimiter):
    rows = [list(columns), *zip(["c0", "c1"], *columns.values(), strict=True)]
    text = "".join(delimiter.join(f'"{x}"' if isinstance(x, str) else str(x) for x in row) + "\n" for row in rows)
    assert read(tmp_path, text) == {"": ["c0", "c1"], **columns}


def test_write_table_without_quotes(tmp_path):
    assert read(tmp_path, "kind\tn\nc0\tT cell\t1\n") == {"": ["c0"], "kind": ["T cell"], "n": [1]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cell,x\nc0,3,1\nc1,3,2\n", "give every row as many fields"),
        ("cell\tx\nc0\t1\t\nc1\t2\t\n", "give every row as many fields"),
        ("cell;x\na;1 234\nb;12\n", "ambiguous number '1 234'"),
        ("cell;x\na;1.234,5\n", "ambiguous number '1.234,5'"),
    ],
)
def test_what_could_be_read_two_ways_is_refused(tmp_path, text, cause):
    with pytest.raises(cellfeed.Error, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("fields", "is_measure"),
    [
        ("45 61 38 >89", True),
        ("0.5 1 2 n.a.", True),
        ("45 61 38 -", True),
        ("1 1.0 2", True),
        ("0.5 1.5 0.75- 2", True),
        ("0.5 1.5 ca.0.7 2", True),
        ("0 1 2 3 unassigned", False),
        ("1 2 3 X", False),
        ("1015 1016 1244 D7", False),
        ("3.1 3.10 4", False),
    ],
)
def test_amounts_that_became_text_are_told_from_labels(fields, is_measure):
    values, doubt = typed("x", pa.array(fields.split(), pa.large_string()), ",")
    assert (values.to_pylist(), doubt.is_measure) == (fields.split(), is_measure)


def test_amounts_that_are_written_in_two_ways_are_numbers(tmp_path):
    assert read(tmp_path, "x,y\n0.1,a\n0.10,a\n0.125,a\n")["x"] == [0.1, 0.1, 0.125]
