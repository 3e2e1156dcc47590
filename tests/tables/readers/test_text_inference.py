"""Quotes, headers and column kinds in text tables."""

import io
import zipfile
from datetime import timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest
from factories import ingest_dataset, write_file
from numpy.testing import assert_array_equal

from urbanchunks import UserError
from urbanchunks.tables.readers import csv

VALUES = np.random.default_rng(0).uniform(1, 90, (30, 2)).round(1)


def read_table(text, name="a.csv", **options):
    store = ingest_dataset(write_file(name, text), None, **options)
    return store.feature.values.tolist(), store.features.values.tolist()


def format_table(cells, header="x,dust,noise"):
    """Return a CSV file whose first column repeats `cells`."""
    rows = (f"{cells[i % len(cells)]},{a},{b}\n" for i, (a, b) in enumerate(VALUES))
    return f"{header}\n{''.join(rows)}"


@pytest.mark.parametrize("line_numbers", [[2], [5300], [5300, 5302], [5401]])
def test_unclosed_quote_is_rejected_with_its_line(monkeypatch, line_numbers):
    monkeypatch.setattr(csv, "_BLOCK_CHARACTERS", 9000)
    monkeypatch.setattr(csv, "_TAIL_CHARACTERS", 61)
    lines = ["a,b,note", *(f"{i % 7},{i % 5},ok" for i in range(5400))]
    for line_number in line_numbers:
        lines[line_number - 1] = '1,2,"near the road'
    with pytest.raises(UserError, match=f"line {line_numbers[0]} has an unclosed quote"):
        read_table("\r\n".join(lines))


def test_balanced_quotes_and_end_of_file_byte_lose_no_value():
    text = format_table(['"Big" Ben', '"Bow" ', '5" pipe']).rstrip() + "\x1a"
    assert read_table(text) == read_table(text + "\n") == (["dust", "noise"], VALUES.tolist())


@pytest.mark.parametrize(
    ("preamble", "header", "keys"),
    [
        (
            "Hourly data\nSite Name,,Dundee,\nLatitude,,56.47,\nSite Type,,Urban Background,\n",
            "Date,Time,dust,noise",
            "2024-01-01,01:00",
        ),
        ("Site,Leeds,York\nLatitude,53.8,53.9\nType,Urban,\n", "Date,dust,noise", "2024-01-01"),
        ("Latitude,56.47,\nLongitude,-2.96,\n,,\n", "Date,dust,noise", "2024-01-01"),
        ("Latitude,56.4,53.1\nSource,ONS,\nHeight,3,4\n", "ward,dust,noise", "Soho"),
        ("# Exported by the logger, site North, calibrated\n", ",dust,noise", "S1"),
    ],
)
def test_header_is_found_below_metadata(preamble, header, keys):
    text = preamble + format_table([keys], header)
    assert read_table(text) == (["dust", "noise"], VALUES.tolist())


def test_short_run_of_numbers_is_a_header_only_if_it_is_unlike_the_data():
    values = np.random.default_rng(0).integers(1, 10, (20, 5))
    for rows, row_count in (values, 21), (values + 0.5, 20), (values * 100, 20):
        text = pd.DataFrame(rows, columns=range(3, 8)).to_csv(index=False)
        assert len(read_table(text)[1]) == row_count


@pytest.mark.parametrize(
    "cells", [["12", "7", "136A", "40", "9"], ["0", "1", "2", "3+"], ["50-", "55-"], ['"[1,]"']]
)
def test_column_of_codes_is_a_key(cells):
    assert read_table(format_table(cells)) == (["dust", "noise"], VALUES.tolist())


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["<0.5", "<0.5", "<0.5", "6.1"], "'<0.5' in the column 'x'"),
        (["$156", "€101", "¥12738"], r"'x' .* currencies: \$, ¥, €"),
    ],
)
def test_incomparable_numbers_are_rejected_unless_excluded(cells, message):
    with pytest.raises(UserError, match=message):
        read_table(format_table(cells))
    assert read_table(format_table(cells), exclude="x")[0] == ["dust", "noise"]


def test_currency_that_changes_after_the_first_rows_is_rejected():
    with pytest.raises(UserError, match=r"currencies: \$, €"):
        read_table("price,n\n" + "$5,1\n$7,2\n" * 3000 + "€5,1\n")


def test_dot_that_may_group_thousands_is_rejected():
    text = "people\tshops\n12.500\t8\n980\t84\n5.912\t48\n"
    with pytest.raises(UserError, match="'12.500' .*`decimal`"):
        read_table(text)
    assert [row[0] for row in read_table(text, decimal=",")[1]] == [12500, 980, 5912]
    assert read_table(text.replace("12.500", "12.5"))[1][2][0] == 5.912


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_booleans_and_lists_in_text_are_features(monkeypatch, suffix):
    monkeypatch.setattr(csv, "_TAIL_CHARACTERS", 61)
    flags, vectors = VALUES[:, 0] > 40, VALUES[::-1]
    frame = pd.DataFrame(
        {
            "indoor": np.where(flags, "TRUE", "false"),
            "v": map(str, vectors.tolist()),
            "w": map(str, vectors),
            "tags": ["[1]", "[1, 2]"] * 15,
        }
    )
    getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(f"a.{suffix}", index=False)
    store = ingest_dataset(f"a.{suffix}", None)
    assert store.feature.values.tolist() == ["indoor", "v_1", "v_2", "w_1", "w_2"]
    assert_array_equal(store.features, np.column_stack([flags, vectors, vectors]))


def test_strict_open_xml_workbook():
    original, strict = io.BytesIO(), io.BytesIO()
    pd.DataFrame(VALUES, columns=["dust", "noise"]).to_excel(original, index=False)
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(strict, "w") as target:
        for name in source.namelist():
            text = source.read(name).decode()
            for schema in "spreadsheetml", "officeDocument", "drawingml":
                text = text.replace(
                    f"schemas.openxmlformats.org/{schema}/2006/", f"purl.oclc.org/ooxml/{schema}/"
                )
            target.writestr(name, text.replace("<workbook ", '<workbook conformance="strict" '))
    assert read_table(strict.getvalue(), "a.xlsx") == (["dust", "noise"], VALUES.tolist())


def test_bad_cell_in_first_row_does_not_move_the_header():
    rows = "".join(f"S{i},{value}\n" for i, value in enumerate(VALUES[:, 0]))
    names, values = read_table(f"site,dust\nS99,inf\n{rows}")
    assert (names, len(values)) == (["dust"], 31)
    with pytest.raises(UserError, match="'about 0.5' in the column 'dust', data row 1,"):
        read_table(f"site,dust\nS99,about 0.5\n{rows}")


@pytest.mark.parametrize(
    ("early", "late", "message"),
    [("980", "12.500", "12.500.*`decimal`"), ("25%", "0.25", "% sign"), ("0.25", "25%", "% sign")],
)
@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_notation_that_changes_below_the_first_rows_is_rejected(early, late, message, name):
    frame = pd.DataFrame({"site": "A", "value": [early] * 5500 + [late] + [early] * 2000})
    (frame.to_csv if name == "a.csv" else frame.to_parquet)(name, index=False)
    with pytest.raises(UserError, match=message):
        ingest_dataset(name, None)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_code_below_the_first_rows_leaves_out_its_column(name):
    dust = np.resize(VALUES[:, 0], 6000)
    frame = pd.DataFrame({"age": [*map(str, np.arange(5999) // 70), "90+"], "dust": dust})
    (frame.to_csv if name == "a.csv" else frame.to_parquet)(name, index=False)
    store = ingest_dataset(name, None)
    assert_array_equal(store.features, dust[:, None])
    assert "'age' (such as '90+')" in store.notes
    with pytest.raises(UserError, match=r"'90\+' in the column 'age', data row 6000"):
        ingest_dataset(name, None, columns="age")


@pytest.mark.parametrize("index", [3, 1990])
def test_stray_quotes_that_enclose_rows_are_rejected(index):
    lines = [f"S{i},{i % 7}.5,{i % 11}\n" for i in range(2000)]
    lines[index : index + 3] = '"Big,1.5,2\n', "Bow,2.5,3\n", 'Pipe 12",3.5,4\n'
    with pytest.raises(UserError, match=f"line {index + 2} .* line {index + 4}"):
        read_table("site,dust,noise\n" + "".join(lines))
    lines[index : index + 3] = ['"Flat 1, Main St, Bow\nLondon",3.5,4\n']
    assert len(read_table("site,dust,noise\n" + "".join(lines))[1]) == 1998


@pytest.mark.parametrize(
    "comment", ["#", "# recalibrated", "# gain,1.02,0.98", "## paused, low, off"]
)
@pytest.mark.parametrize("index", [1, 12, 31])
def test_comment_among_rows_is_skipped(monkeypatch, comment, index):
    monkeypatch.setattr(csv, "_TAIL_CHARACTERS", 61)
    lines = format_table(["#a1", "# 12 High St", '"# of cars"', "Flat # B"]).splitlines()
    lines.insert(index, comment)
    assert read_table("\n".join(lines) + "\n") == (["dust", "noise"], VALUES.tolist())


def test_footer_option_keeps_rows_that_resemble_comments():
    text = format_table(["Area", "# of cars"])
    assert "footer=0" in ingest_dataset(write_file("a.csv", text), None).notes
    assert read_table(text, footer=0)[1] == VALUES.tolist()


def test_lines_with_few_numbers_below_a_blank_line_are_a_footer():
    text = format_table(["Soho"])
    assert read_table(text + "\nUpdated,2021,\nRecords,30\n")[1] == VALUES.tolist()
    assert len(read_table(text + "Bow,20,\n")[1]) == len(read_table(text + "\nBow,20,7\n")[1]) == 31


def test_run_of_decimals_in_the_first_row_is_a_sample():
    rows = [[3.0, 4.0, 5.0, 6.0, 7.0], *np.random.default_rng(0).normal(5, 2, (30, 5)).tolist()]
    assert read_table(pd.DataFrame(rows).to_csv(index=False, header=False))[1] == rows


def test_comma_beside_small_integers_groups_thousands():
    assert [row[0] for row in read_table(format_table(['"1,264"', "980"]))[1][:2]] == [1264, 980]


@pytest.mark.parametrize("cells", [["45.402", "980", "17"], ["45.402 €", "980 €"]])
def test_few_dots_beside_small_integers_are_ambiguous(cells):
    with pytest.raises(UserError, match="'45.402.*`decimal`"):
        read_table("rent\n" + "\n".join(cells))


@pytest.mark.parametrize("template", ["{} {}", "{1} {0}"])
def test_currency_codes_are_checked_like_signs(template):
    cells = [template.format(*amount) for amount in [(12, "EUR"), (15, "EUR"), (40, "USD")]]
    assert [row[0] for row in read_table(format_table(cells[:2]))[1][:2]] == [12, 15]
    with pytest.raises(UserError, match="several currencies: EUR.*USD"):
        read_table(format_table(cells))
    assert read_table(format_table(["EUR27", "EUR-28"]))[0] == ["dust", "noise"]


@pytest.mark.parametrize(
    "words", [["No", "Yes"], ["f", "t"], ["FALSCH", "WAHR"], ["false", "true"]]
)
def test_boolean_words_are_a_feature_under_any_name(words):
    names, rows = read_table(format_table(words, "paid,dust,noise"))
    assert (names[0], [row[0] for row in rows]) == ("paid", [0, 1] * 15)


def test_boolean_words_among_other_words_are_text():
    late_answer = "x,dust\n" + "Yes,1.5\nNo,2.5\n" * 2600 + "Maybe,2\n"
    for text in format_table(["F"]), format_table(["Yes", "No", "Maybe"]), late_answer:
        assert read_table(text)[0][0] == "dust"


def test_lists_in_braces_are_features():
    assert read_table(format_table(['"{0.5,-1}"', '"{2,3}"']))[1][0][:2] == [0.5, -1]


@pytest.mark.parametrize("number_format", ["[$CHF] #,##0.00", '0.0 "EUR"', "£0.00"])
def test_workbook_amounts_keep_their_values(number_format):
    book = openpyxl.Workbook()
    book.active["A1"] = "rent"
    for row_number, value in enumerate([1250.5, -40, 980], 2):
        book.active.cell(row_number, 1, value).number_format = number_format
    book.save("a.xlsx")
    assert_array_equal(ingest_dataset("a.xlsx", None).features, [[1250.5], [-40], [980]])


def test_workbook_durations_are_features():
    book = openpyxl.Workbook()
    for row in [["duration"], *([timedelta(seconds=s)] for s in (700, 90_000, 65))]:
        book.active.append(row)
    book.save("a.xlsx")
    assert_array_equal(ingest_dataset("a.xlsx", None).features, [[700], [90_000], [65]])
