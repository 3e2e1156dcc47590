"""A column's unit or percent sign belongs to the model."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from factories import ingest_dataset, read_labels
from numpy.testing import assert_array_equal

import urbanchunks
from urbanchunks import UserError

VALUES = [7, 5.5, 6, 29, 31, 30.25]


def write_table(name, template, factor=1):
    table = pd.DataFrame({"rate": [template.format(value * factor) for value in VALUES]})
    table.assign(site=list("abcdef")).to_csv(name, index=False)
    return name


def write_workbook(name, number_formats=("0.0%",) * 6):
    book = openpyxl.Workbook()
    book.active.append(["site", "rate"])
    for site, value, number_format in zip("abcdef", VALUES, number_formats, strict=True):
        book.active.append([site, value / 100])
        book.active.cell(book.active.max_row, 2).number_format = number_format
    book.save(name)
    return name


def fit_table(name, **options):
    return urbanchunks.cluster(urbanchunks.ingest(name, **options), k=2)


@pytest.mark.parametrize(
    ("fitted", "other", "message"),
    [("{} kg", "{} lb", "kg .* lb"), ("£{}", "${}", r"£ .* \$"), ("{}", "{}%", "no unit .* %")],
)
@pytest.mark.parametrize("log", [(), "rate"])
def test_predict_rejects_another_unit_in_a_file_a_store_and_memory(fitted, other, message, log):
    result = fit_table(write_table("a.csv", fitted), log=log)
    store = urbanchunks.ingest(write_table("b.csv", other), "b.zarr")
    for predict in (
        lambda: urbanchunks.predict(result, "b.csv", "predicted"),
        lambda: urbanchunks.predict(result, store, "predicted"),
        lambda: result.model.predict(pd.read_csv("b.csv")),
        lambda: result.model.predict(urbanchunks.open_store(store)),
        lambda: urbanchunks.ingest(["a.csv", "b.csv"], "both.zarr"),
        lambda: urbanchunks.ingest(["a.csv", store], "both.zarr"),
    ):
        with pytest.raises(UserError, match=f"'rate' .*{message}"):
            predict()


@pytest.mark.parametrize(
    ("fitted", "other"), [("{} kg", "{}kg"), ("{} kg", "{}"), ("{}%", "{}"), ("{}", "£{}")]
)
def test_predict_accepts_the_same_unit_or_bare_numbers(fitted, other):
    result = fit_table(write_table("a.csv", fitted))
    urbanchunks.predict(result, write_table("b.csv", other), "predicted")
    assert_array_equal(read_labels("predicted"), [0, 0, 0, 1, 1, 1])
    assert_array_equal(result.model.predict(pd.read_csv("b.csv")), [0, 0, 0, 1, 1, 1])


def test_percentage_has_one_value_in_a_workbook_and_a_csv_file():
    write_workbook("a.xlsx", ["General", "0%", "0.00%", "0.0%;[Red]-0.0%", "0%", "General"])
    store = ingest_dataset(["a.xlsx", write_table("a.csv", "{}%")], None)
    assert_array_equal(store.features[:, 0], VALUES * 2)
    literal = ingest_dataset(write_workbook("b.xlsx", ['0.00"%"', r"0.00\%"] * 3), None)
    assert_array_equal(literal.features[:, 0], np.array(VALUES) / 100)


def test_predict_rejects_possible_fractions_for_percentages():
    result = fit_table(write_workbook("a.xlsx"))
    with pytest.raises(UserError, match="'rate' is in %.*fractions"):
        urbanchunks.predict(result, write_table("b.csv", "{}", 0.01), "predicted")
    with pytest.raises(UserError, match="'rate' is in %.*fractions"):
        result.model.predict(pd.read_excel("a.xlsx"))


def test_model_without_units_reads_a_workbook_s_fractions():
    fit_table(write_table("a.csv", "{}", 0.01))
    document = json.loads(Path("clusters/model.json").read_text()) | {"format_version": 2}
    del document["recipe"]["rows"]["units"]
    document["recipe"]["rows"]["missing"] = "fill"
    Path("model.json").write_text(json.dumps(document))
    urbanchunks.predict("model.json", write_workbook("a.xlsx"), "predicted")
    assert_array_equal(read_labels("predicted"), [0, 0, 0, 1, 1, 1])


def test_currency_of_a_workbook_comes_from_its_number_formats():
    write_workbook("euros.xlsx", ["[$€-407] #,##0.00"] * 6)
    assert ingest_dataset("euros.xlsx", None).features.values[:, 0] == pytest.approx(
        np.divide(VALUES, 100)
    )
    write_workbook("mixed.xlsx", ["[$€-407] #,##0.00", '"$"0.00'] * 3)
    with pytest.raises(UserError, match=r"several currencies: €, \$"):
        ingest_dataset("mixed.xlsx", None)
