"""The manual's examples run, its links resolve, and it documents every option.

An `output` block lists lines that the `sh` block before it must print. Blocks marked `text` need a
cluster or a checkout, and are not run.
"""

import doctest
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from factories import NORTH, WEST, make_blobs, make_transform, write_las, write_polygons, write_tif
from in_process import run_cli
from result_factories import COVER_CLASSES, write_layer

import urbanchunks

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "data/README.md"])
CODE_BLOCK = re.compile(r"^```(sh|pycon|output)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMANDS = (
    "ingest cluster cover change label predict sample assess export compare info demo".split()
)


def read_page(page):
    return page.read_text(encoding="utf-8")


def format_page_id(page):
    return page.relative_to(ROOT).as_posix()


def write_example_inputs(surface):
    shutil.copytree(ROOT / "data", "data")
    write_tif("tiles/a.tif", surface[:300, :300])
    write_tif("other-tiles/a.tif", surface[300:, 300:], make_transform(WEST + 300, NORTH - 300))
    write_tif(
        "earlier-tiles/a.tif", surface[100:200, 100:200], make_transform(WEST + 99, NORTH - 99)
    )
    later_surface = np.minimum(surface[100:200, 100:200], 55)
    write_tif("later-tiles/a.tif", later_surface, make_transform(WEST + 100, NORTH - 100))
    ward = shapely.Point(WEST + 150, NORTH - 150).buffer(100)
    write_polygons("wards.gpkg", [ward], ["A"], "EPSG:27700")
    boxes = shapely.box(WEST + np.arange(4) * 50, NORTH - 50, WEST + np.arange(1, 5) * 50, NORTH)
    write_layer("checked.gpkg", boxes, {"class": ["ground", "building", "canopy", "woodland"]})
    centres = [(WEST + 52 * i + 26 * j, NORTH - 45 * j) for i in (1, 2, 3) for j in (1, 2, 3)]
    corners = [(0, 30), (26, 15), (26, -15), (0, -30), (-26, -15), (-26, 15)]
    write_layer("hexagons.gpkg", shapely.polygons(np.array(centres)[:, None] + corners), {})
    write_layer("fixes.gpkg", boxes[:1], {"class": ["tree"]})
    x, y = np.random.default_rng(0).uniform(0, 300, (2, 200))
    for name in ("checked-points.gpkg", "training-points.gpkg"):
        write_layer(name, shapely.points(WEST + x, NORTH - y), {"class": COVER_CLASSES * 50})
    write_layer("footprints.gpkg", boxes[:1], {})
    rows, columns = np.indices((100, 100)).reshape(2, -1)
    write_las("survey.laz", WEST + columns, NORTH - rows, surface[rows, columns])
    for name in ("sensors.csv", "more-sensors.csv"):
        pd.DataFrame(make_blobs([50] * 3, 2)[0], columns=["noise", "dust"]).to_csv(name)


def write_reshaping_inputs():
    rng, codes = np.random.default_rng(0), list("ABCDEF")
    times = pd.date_range("2024-01-01", periods=288, freq="10min")
    rows = pd.DataFrame({"station": codes * 48, "time": times, "no2": rng.normal(40, 5, 288)})
    rows.to_csv("readings.csv", index=False)
    trips = rows.rename(columns={"time": "start"}).assign(day=times.day).sample(200, random_state=0)
    trips.to_parquet("trips", partition_cols=["day"], index=False)
    census = {"district": codes, "income": rng.normal(30, 5, 6), "tenure": ["owned", "rented"] * 3}
    pd.DataFrame(census).to_csv("census.csv", index=False)
    boxes = shapely.box(WEST + np.arange(6), NORTH - 1, WEST + np.arange(1, 7), NORTH)
    write_layer("districts.gpkg", boxes, {"code": codes})


def run_shell_block(block):
    stdout = ""
    for arguments in filter(None, (shlex.split(line, True) for line in block.splitlines())):
        assert arguments[0] == "urbanchunks"
        stdout += run_cli(*arguments[1:], "--dashboard", "off").stdout
    return stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK.search(read_page(page))], ids=format_page_id
)
def test_examples_run_and_print_the_documented_output(page, town):
    write_example_inputs(town[0])
    if page.name == "reshape.md":
        write_reshaping_inputs()
    if not re.search(r"^urbanchunks ingest(?!.* -o )", read_page(page), re.M):
        urbanchunks.ingest("tiles")
    namespace, stdout = {}, ""
    for language, block in CODE_BLOCK.findall(read_page(page)):
        if language == "sh":
            stdout = run_shell_block(block)
        elif language == "output":
            assert set(block.splitlines()) <= set(stdout.splitlines()), stdout
        else:
            test = doctest.DocTestParser().get_doctest(block, namespace, page.name, None, None)
            assert doctest.DocTestRunner().run(test, clear_globs=False).failed == 0
            namespace = test.globs


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_page(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=format_page_id)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("command", COMMANDS)
def test_command_reference_names_every_flag(command, capsys):
    from urbanchunks.cli.main import main

    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    documented_flags = re.findall(r"--[a-z-]+", read_page(ROOT / "docs/reference/commands.md"))
    assert flags.difference(documented_flags) == {"--help"}
