"""CSV files and workbooks, as people really save them."""

import gzip
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from factories import ingest_dataset, write_file
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from urbanchunks import UserError
from urbanchunks.engine.storage.store import Store
from urbanchunks.tables.inference.number_format import parse_number
from urbanchunks.tables.readers import csv

ROWS = "Soho,1.5,20\nBow,3.25,7\nKew,2,11\nHam,8.5,4\n"
VALUES = [[1.5, 20], [3.25, 7], [2, 11], [8.5, 4]]
HEADER = "ward,a,b\n"


def read_table(text, name="a.csv", **options):
    store = ingest_dataset(write_file(name, text), None, **options)
    return store.feature.values.tolist(), store.features.values.tolist()


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ",m,µg/m3\n" + ROWS,
        HEADER + "name,(m),(years)\n" + ROWS,
        HEADER + "TS,volts,\n,Avg,Smp\n" + ROWS,
        "Place,Values,\n" + HEADER + ROWS,
        HEADER + ROWS + "\n\nFinish\n",
        HEADER + ROWS + ",,\nSource: the council,,\nSee the notes,,\n,,\n",
        HEADER + ROWS + "Total,15.25,42\nAverage,3.8,10.5\n",
        HEADER + ",-,-\n" + ROWS + "\nFinish,,\n",
        HEADER + ROWS + "(4 rows)\n\x1a",
        HEADER + ROWS + ",,\n" * 9000,
        HEADER + ROWS.replace("\n", ",\n"),
        (HEADER + ROWS).replace(",", "  "),
        "ward,a,b\nSoho,£1.50,20 kg\nBow,£3.25,7 kg\nKew,£2,11 kg\nHam,£8.50,4 kg\n",
    ],
    ids=range(13),
)
def test_csv_units_and_footers_are_not_rows(text):
    name = "a.dat" if "  " in text else "a.csv"
    assert read_table(text, name) == (["a", "b"], VALUES)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ('"3,611"|"1,200,000"|12', [3611, 1_200_000, 12]),
        ('"£63,620"|-£5.50|(7.25)', [63620, -5.5, -7.25]),
        ("8.0%|12 %|\u22123%", [8, 12, -3]),
        ('"1.234,5"|"1\u00a0000,25"|3-', [1234.5, 1000.25, -3]),
        ("1|#DIV/0!|4|#VALUE!|..|[c]|7|9", [1, np.nan, 4, np.nan, np.nan, np.nan, 7, 9]),
    ],
)
def test_csv_numbers_as_spreadsheets_show_them(cells, values):
    lines = "".join(f"{cell},{7 - i % 2}\n" for i, cell in enumerate(cells.split("|")))
    np.testing.assert_equal([row[0] for row in read_table("a,b\n" + lines)[1]], values)


@settings(derandomize=True, max_examples=200)
@given(st.integers(-(10**12), 10**12), st.sampled_from([".,", ",.", ", ", ".'"]))
def test_csv_formatted_amount_reads_back(cents, marks):
    shown = f"{cents / 100:,.2f}".translate(str.maketrans(".,", marks))
    assert parse_number(shown, marks[0]) == cents / 100
    assert parse_number(f"{shown} €", marks[0]) == cents / 100


def test_csv_every_guess_has_override():
    grouped = 'a,b\n"1,234",1\n"2,500",2\n'
    assert read_table(grouped, decimal=".")[1] == [[1234, 1], [2500, 2]]
    assert read_table(grouped, decimal=",")[1] == [[1.234, 1], [2.5, 2]]
    assert read_table("h\n1,5\n2,5\n", delimiter="tab") == (["h"], [[1.5], [2.5]])
    assert read_table("a:b\n1:2\n4:3\n", delimiter=":")[1] == [[1, 2], [4, 3]]
    assert read_table("9,9\n7,3\n1,2\n4,3\n", header=2) == (["7", "3"], [[1, 2], [4, 3]])
    assert read_table("0,1,2\n5,3,9\n8,1,4\n", header="none")[1][0] == [0, 1, 2]
    assert read_table(HEADER + ROWS + "Rows,4\n\nEnd\n", footer=2)[1] == VALUES
    assert read_table(HEADER + ROWS + "Total,15.25,42\n", footer=0)[1][-1] == [15.25, 42]
    rows = read_table("a,b\n1,2\nlow,3\n3,-1\n5,7\n", gaps="low,-1")[1]
    np.testing.assert_equal(rows[1:3], [[np.nan, 3], [3, np.nan]])
    assert read_table('"a, b",c\n1,2\n4,3\n', columns='"a, b"') == (["a, b"], [[1], [4]])


@pytest.mark.parametrize("meter", ["m{}", "100{}"])
def test_csv_header_of_hours(meter):
    loads = np.random.default_rng(0).uniform(size=(6, 24)).round(3)
    frame = pd.DataFrame(loads, pd.Index([meter.format(i) for i in range(6)], name="meter"))
    assert read_table(frame.to_csv()) == ([str(hour) for hour in range(24)], loads.tolist())


@pytest.mark.parametrize(
    "text", ["0,1,2\n3,4,5\n6,7,8\n", "1,2,3\n9,4,5\n6,1,8\n", "a,b,c\n0,1,2\n9,4,5\n6,1,8\n"]
)
def test_csv_first_row_that_counts_upward_is_not_lost(text):
    assert len(read_table(text)[1]) == 3


def test_csv_separator_that_first_shows_far_down_is_rejected():
    with pytest.raises(
        UserError, match="'1,234' in the column 'a', data row 6001, but .*`decimal`"
    ):
        read_table("a;b\n" + "1;2\n" * 6000 + "1,234;3\n5;6\n")


def test_csv_column_that_starts_late_is_read():
    names, values = read_table("a,b,c\n" + "1,,\n" * 5001 + "2,5,note\n" * 5002)
    np.testing.assert_equal((names, values[0], values[-1]), (["a", "b"], [1, np.nan], [2, 5]))


def test_compressed_csv():
    packed = gzip.compress((HEADER + ROWS).encode())
    assert read_table(packed, "a.csv.gz") == (["a", "b"], VALUES)
    with pytest.raises(UserError, match="Cannot unpack .*a.csv.gz"):
        read_table(packed[:-12], "a.csv.gz")


@pytest.mark.slow
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("key", ["plain", '"two{}lines, ""quoted"""', '5" pipe'])
def test_csv_blocks_may_end_anywhere(monkeypatch, end, key):
    monkeypatch.setattr(csv, "_BLOCK_CHARACTERS", 997)
    monkeypatch.setattr(csv, "_TAIL_CHARACTERS", 61)
    keys = [key.format(end) if i % 7 == 0 else "k" for i in range(400)]
    lines = [f"{i},{'n.a.' if i == 250 else i % 9 / 4},{k}" for i, k in enumerate(keys)]
    expected = [[i, np.nan if i == 250 else i % 9 / 4] for i in range(400)]
    text = end.join(["a,b,name", *lines, "", "The end"])
    assert_array_equal(read_table(text, columns="a,b", missing="skip", workers=3)[1], expected)
    typed = pd.read_csv("a.csv", nrows=400).name.tolist()
    assert pa.concat_tables(Store.open("out.zarr").keys.iter_batches())["name"].to_pylist() == typed


def make_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    return Path("a.xlsx").read_bytes()


def test_csv_workbook():
    rows = [[f"w{i}", datetime(2024, 1, i + 1), *row] for i, row in enumerate(VALUES)]
    rows[1][2] = "3,25"
    data = [
        ["Wards"],
        [],
        ["ward", "day", "a", "b"],
        *rows[:2],
        [],
        *rows[2:],
        [],
        ["Source: the council"],
    ]
    notes = [["Version", 2], ["About these data"]]
    assert read_table(make_workbook(notes=notes, data=data), "a.xlsx") == (["a", "b"], VALUES)
    two = make_workbook(old=VALUES, new=data)
    with pytest.raises(UserError, match="more than one sheet: 'old', 'new'.*sheet"):
        read_table(two, "a.xlsx")
    assert read_table(two, "a.xlsx", sheet="old") == (["column_1", "column_2"], VALUES)


@pytest.mark.parametrize("marks", ["x,x", "x,c", "<5,<5", "withheld,withheld"])
@pytest.mark.parametrize("text", [HEADER + "Lee,{}\n" + ROWS, HEADER + ROWS + "Lee,{}\n\nSource"])
def test_csv_suppressed_row_at_either_end_is_row(text, marks):
    text = text.format(marks)
    with pytest.raises(UserError, match="`gaps`"):
        read_table(text)
    assert len(read_table(text, gaps=marks)[1]) == 5


def test_csv_bracketed_missing_values_in_first_row_are_no_units():
    assert len(read_table(HEADER + "Lee,[c],[c]\n" + ROWS)[1]) == 5


def test_csv_total_in_first_row():
    areas = [[100 + 7 * i, 30 + i % 4] for i in range(12)]
    total = [sum(people for people, _ in areas), 31]
    rows = "".join(f"w,{people},{age}\n" for people, age in areas)
    text = f"Census\n{HEADER}ENGLAND,{total[0]},31\n{rows}"
    with pytest.raises(UserError, match="total: data row 1 .* it with header='2:4'.* header='2:3'"):
        read_table(text)
    assert (
        read_table(text, header="2:4")[1]
        == read_table(text.replace("ENGLAND", "Total"))[1]
        == areas
    )
    assert read_table(text, header="none:4")[1] == areas
    assert read_table(text, header="2:3")[1] == [total, *areas]


@pytest.mark.slow
@pytest.mark.parametrize("corner", [(None, "ward"), ("ward", None)])
@pytest.mark.parametrize("parts", [("Number", "%"), (2011, 2021)])
def test_csv_two_rows_of_names_are_joined(corner, parts):
    names = [[corner[0], "Owned", None, "Social\nrent"], [corner[1], *parts, *parts]]
    book = make_workbook(a=[["Tenure"], *names, *(["w", *row, *row] for row in VALUES)])
    joined = [f"{group} {part}" for group in ("Owned", "Social rent") for part in parts]
    assert read_table(book, "a.xlsx") == read_table(book, "a.xlsx", header=2)
    assert read_table(book, "a.xlsx") == (joined, [row * 2 for row in VALUES])


@pytest.mark.parametrize("mark", ["[c]", "", "-666666666"])
@pytest.mark.parametrize("at", [0, 12])
def test_csv_total_that_counts_suppressed_cells(mark, at):
    areas = np.random.default_rng(0).integers(50, 200, (12, 2))
    rows = [["w", *map(str, row)] for row in areas]
    rows[3][1] = rows[7][1] = rows[5][2] = mark
    assert len(read_table(HEADER + "\n".join(map(",".join, rows)))[1]) == 12
    rows.insert(at, ["WALES", *map(str, areas.sum(axis=0))])
    with pytest.raises(UserError, match="a total"):
        read_table(HEADER + "\n".join(map(",".join, rows)))


@pytest.mark.parametrize(("group", "decimal"), [",.", ".,", " ,", "\u00a0,", "'."])
def test_csv_ids_with_thousands_separators_are_keys(group, decimal):
    rows = (f"{995 + i:,};{1000 + i * i:,};1.{i:03d};{i}.5\n" for i in range(12))
    text = "meter;a;b;c\n" + "".join(rows).translate(str.maketrans({",": group, ".": decimal}))
    names, values = read_table(text)
    assert (names, values[2]) == (["a", "b", "c"], [1004, 1.002, 2.5])


def test_csv_dashes_below_header_are_units_unless_missing_values_are_written_so():
    assert read_table("a,b\n-,-\n1.5,20\n3.25,7\n2,11\n8.5,4\n")[1] == VALUES
    assert len(read_table("a,b\n-,-\n1.5,20\n3.25,-\n2,11\n8.5,4\n")[1]) == 5


@pytest.mark.parametrize("after", [1, 9000])
def test_csv_invalid_text_in_column_that_starts_late_is_rejected(after):
    with pytest.raises(UserError, match="'<5' in the column 'b'"):
        read_table("a,b\n" + "1,\n" * 5001 + "2,7\n" * 6000 + "2,<5\n" + "2,7\n" * after)


def test_csv_files_in_different_units_are_rejected():
    for name, unit in (("a", " kg"), ("b", "kg"), ("c", " lb")):
        write_file(f"{name}.csv", f"mass,n\n2{unit},5\n7{unit},1\n4{unit},3\n")
    assert ingest_dataset(["a.csv", "b.csv"], None).features.shape == (6, 2)
    with pytest.raises(UserError, match="'mass' has different units: kg in .*lb in .*`exclude`"):
        ingest_dataset(["a.csv", "c.csv"], None)


def test_csv_large_row_among_missing_values_is_no_total():
    rows = ["London,1200,900", "w,,100", *(f"w,100,{95 + i % 2}" for i in range(11))]
    assert len(read_table(HEADER + "\n".join(rows))[1]) == 13
