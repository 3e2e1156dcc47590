"""The reports and the dashboard, in headless Chromium."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from factories import (
    NORTH,
    WEST,
    make_blobs,
    make_heights,
    make_transform,
    read_labels,
    write_polygons,
    write_tif,
)
from PIL import Image, ImageChops
from processes import start_command, wait_until
from selenium import webdriver
from selenium.webdriver import ActionChains

import urbanchunks
from urbanchunks.report import pages, viewer

MARKUP = "</script><img src=x onerror=console.error(1)><!--'\"&amp;"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
).split()


@pytest.fixture(scope="module")
def browser():
    binary = shutil.which("chromium")
    driver = shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.arguments.extend([*FLAGS, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"])
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def load_page(browser, page, width=1280):
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get_log("performance"), browser.get_log("browser")
    browser.get(Path(page).resolve().as_uri())


def find_element(browser, selector):
    return browser.find_element("css selector", selector)


def get_texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent.trim())"
    return browser.execute_script(script, selector)


def wait_for_map_idle(browser):
    """Wait until the map's animations end and every tile is loaded."""
    script = """const done = arguments[0], busy = ".leaflet-zoom-anim, .leaflet-pan-anim, .leaflet-tile:not(.leaflet-tile-loaded)";
        let calm = 0;
        (function look() {
          calm = document.querySelector(".leaflet-tile") && !document.querySelector(busy) ? calm + 1 : 0;
          calm > 3 ? done() : requestAnimationFrame(look);
        })();"""  # noqa: E501
    browser.execute_async_script(script)


def zoom_to_max(browser):
    while "disabled" not in find_element(browser, ".leaflet-control-zoom-in").get_attribute(
        "class"
    ):
        plus = find_element(browser, ".leaflet-control-zoom-in")
        ActionChains(browser, 0).key_down("\ue008").click(plus).key_up("\ue008").perform()
        wait_for_map_idle(browser)


def read_map_at(browser, offset_x, offset_y):
    """Return the readout (name, precision, x, y) at a pixel offset from the map's centre."""
    browser.execute_script("readout.textContent = ''")
    box, read = find_element(browser, "#map"), []

    def has_read():  # a map that starts to move clears its readout, so point again
        ActionChains(browser, 0).move_to_element_with_offset(box, offset_x, offset_y).perform()
        read[:] = get_texts(browser, "#readout")[0].split()
        return read

    wait_until(has_read)
    *name, precision, x, y = read
    return " ".join(name), precision, float(x.rstrip(",")), float(y)


def assert_shows_single_cells(browser, result):
    """Assert that pixels and readouts near the map's centre match the cells' labels."""
    labels, screenshot = (
        read_labels(result.location),
        find_element(browser, "#map").screenshot_as_png,
    )
    image = Image.open(io.BytesIO(screenshot)).convert("RGB")
    seen = set()
    for offset_x in range(-200, 201, 80):
        name, precision, x, y = read_map_at(browser, offset_x, offset_x // 2)
        cluster = result.clusters[labels[int(NORTH - y), int(x - WEST)]]
        assert precision == "at"
        assert name == f"{cluster['cluster']}: {cluster['description']}"
        column, row = image.width // 2 + offset_x, image.height // 2 + offset_x // 2
        near = np.array(image.crop((column - 2, row - 2, column + 3, row + 3))).reshape(-1, 3)
        assert cluster["colour"] in {f"#{bytes(pixel).hex()}" for pixel in near}
        seen.add(name)
    assert len(seen) > 1


@pytest.fixture(scope="module")
def noise_store(tmp_path_factory):
    """A store whose neighbouring cells are unrelated, so that a one-cell offset is detected."""
    tif = write_tif(tmp_path_factory.mktemp("speckled") / "a.tif", make_heights(600, 1100))
    return urbanchunks.ingest(tif, tif.with_suffix(".zarr"), features="elevation")


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compared")
    np.save(directory / "x.npy", make_blobs([20] * 2, 2)[0])
    return urbanchunks.compare(directory / "x.npy", directory / "out", k=[2], methods=["kmeans"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["map", "wide", "comparison"])
def test_report_works_offline_at_any_width(browser, town_store, comparison, kind):
    np.save("x.npy", make_blobs([200] * 3, 300)[0])
    if kind == "comparison":
        shutil.copytree(comparison["comparison"], "out")
    else:
        urbanchunks.cluster(town_store if kind == "map" else "x.npy", "out", method="fcm", k=3)
    page = Path("out/report.html").resolve()
    assert page.stat().st_size < 1.5e6
    for width in (1280, 375):
        load_page(browser, page, width)
        for layer in browser.find_elements("css selector", ".leaflet-control-layers-selector"):
            layer.click()
        events = [
            json.loads(entry["message"])["message"] for entry in browser.get_log("performance")
        ]
        urls = [
            e["params"]["request"]["url"]
            for e in events
            if e["method"] == "Network.requestWillBeSent"
        ]
        assert [url for url in urls if not url.startswith("data:")] == [page.as_uri()]
        assert browser.get_log("browser") == []
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        assert browser.find_elements("css selector", "svg polyline")


@pytest.mark.slow
def test_map_pans_and_zooms_to_single_cells(browser, noise_store):
    result = urbanchunks.cluster(noise_store, k=300)  # two bytes to a label
    load_page(browser, "clusters/report.html")
    wait_for_map_idle(browser)
    zoom_to_max(browser)
    before = read_map_at(browser, 0, 0)
    drag = ActionChains(browser, 0).click_and_hold().move_by_offset(-150, 0).move_by_offset(-150, 0)
    drag.pause(0.1).release().perform()
    wait_for_map_idle(browser)
    bar = find_element(browser, ".scale-bar")
    moved_m = 300 * float(bar.text.removesuffix(" m")) / bar.rect["width"]
    assert moved_m < 10
    assert read_map_at(browser, 0, 0)[2:] == pytest.approx(
        (before[2] + moved_m, before[3]), abs=1.1
    )
    assert_shows_single_cells(browser, result)


@pytest.mark.slow
def test_large_map_has_full_resolution_crops(browser, noise_store, monkeypatch):
    monkeypatch.setattr(viewer, "_MAX_FULL_MAP_BYTES", 100_000)
    monkeypatch.setattr(viewer, "_MAX_OVERVIEW_BYTES", 50_000)
    monkeypatch.setattr(viewer, "_MAX_BOOKMARKS", 1)
    result = urbanchunks.cluster(noise_store)
    load_page(browser, "clusters/report.html")
    wait_for_map_idle(browser)
    assert read_map_at(browser, 340, 0)[1] == "near"
    find_element(browser, "button[data-place='0']").click()
    wait_for_map_idle(browser)
    zoom_to_max(browser)
    assert_shows_single_cells(browser, result)


@pytest.mark.slow
def test_report_escapes_names_in_legends_and_tables(browser):
    tif = write_tif(
        "<b>a.tif", np.repeat(np.float32([[1, 1, 1, 9]]), 4, 0), make_transform(cell_m=10)
    )
    clusters = urbanchunks.cluster(urbanchunks.ingest(tif, features="elevation"), k=2)
    box = shapely.box(WEST + 20, NORTH - 40, WEST + 60, NORTH)
    zones = write_polygons("zones.gpkg", [box], [MARKUP], "EPSG:27700")
    urbanchunks.label(clusters, "named", {MARKUP: 0, "high": 1}, zones=zones)
    assert pd.read_csv("named/clusters.csv")["name"].tolist() == [MARKUP, "high"]
    load_page(browser, "named/report.html")
    wait_for_map_idle(browser)
    assert (
        get_texts(browser, "#legend label")
        == get_texts(browser, "#zones th")[3:]
        == [MARKUP, "high"]
    )
    assert get_texts(browser, "#zones td") == [
        MARKUP + "\xa0†",
        "1,600 m²",
        "50.0%",
        *["50.0% 400 m²"] * 2,
    ]
    assert read_map_at(browser, 40, 0)[0] == MARKUP
    assert get_texts(browser, ".leaflet-tooltip") == [MARKUP]
    assert "<b>a.tif" in get_texts(browser, "#sources")[0]
    assert browser.get_log("browser") == []
    assert get_texts(browser, "img, td b") == []


@pytest.mark.slow
def test_result_with_no_model_shows_its_accuracy(browser, town_store):
    clusters = urbanchunks.cluster(town_store, k=3)
    run = json.loads(Path("clusters/run.json").read_text())
    run["entries"].remove("model.json")
    Path("clusters/run.json").write_text(json.dumps(run))
    halves = [shapely.box(WEST + x, NORTH - 700, WEST + x + 350, NORTH) for x in (0, 350)]
    truth = write_polygons("truth.gpkg", halves, ["west", MARKUP], "EPSG:27700")
    named_result = urbanchunks.label(clusters, "named", truth=truth, field="name")
    assessed = urbanchunks.assess(named_result, truth, field="name")
    load_page(browser, "named/report.html")
    wait_for_map_idle(browser)
    assert named_result.model is None
    assert get_texts(browser, "p b") == [f"{assessed['accuracy']:.1%}"]
    rows = np.reshape(get_texts(browser, "#accuracy td"), (2, -1))[:, :3].tolist()
    counts = dict(zip(assessed["classes"], assessed["matrix"], strict=True))
    assert rows == [[name, *map("{:,}".format, row)] for name, row in counts.items()]


@pytest.mark.slow
def test_map_works_in_notebook_that_loads_it_hidden(browser, town_store):
    result = urbanchunks.cluster(town_store)
    Path("notebook.html").write_text(
        f"<meta charset=utf-8><p hidden>{result._repr_html_()}", "utf-8"
    )
    load_page(browser, "notebook.html")
    browser.execute_script("document.querySelector('p').hidden = false")
    browser.switch_to.frame(0)
    wait_for_map_idle(browser)
    assert read_map_at(browser, 0, 0)[2:] == pytest.approx((WEST + 350, NORTH - 350), abs=3)
    assert get_texts(browser, "h2 ~ ul li")[: len(result.ingest_notes)] == result.ingest_notes != []


def test_table_report_has_profiles_and_separating_projection(browser):
    table = pd.DataFrame(make_blobs([900, 600, 1500], 4)[0], columns=[MARKUP, "b", "c", "d"])
    table.to_csv("rows.csv", index=False)
    result = urbanchunks.cluster(urbanchunks.ingest("rows.csv"), k=3)
    load_page(browser, "clusters/report.html")
    name, *cells = get_texts(browser, "#profiles td")[:4]
    means = table[MARKUP].groupby(read_labels(result.location)).mean().tolist()
    assert name == MARKUP
    assert [float(c.split()[0]) for c in cells] == pytest.approx(means, 1e-3)
    script = """return [...document.querySelectorAll(".dots")].map(group =>
        [...group.querySelectorAll("circle")].map(c => [c.cx.baseVal.value, c.cy.baseVal.value]))"""
    groups = [np.array(group) for group in browser.execute_script(script)]
    fractions = [cluster["share"] for cluster in result.clusters]
    assert [len(group) / 2000 for group in groups] == pytest.approx(fractions, abs=0.03)
    centroids = np.array([group.mean(axis=0) for group in groups])
    for index, group in enumerate(groups):
        assert (((group[:, None] - centroids) ** 2).sum(axis=2).argmin(axis=1) == index).all()


def test_comparison_report_gives_each_method_distinct_colour(browser, comparison, monkeypatch):
    names = list("abcdefg")
    monkeypatch.setattr(pages, "_METHOD_TITLES", dict(zip(names, names, strict=True)))
    runs = [comparison["runs"][0] | {"method": name} for name in names]
    pages.write_comparison_report(Path("report.html"), comparison | {"runs": runs})
    load_page(browser, "report.html")
    dots = find_element(browser, "figure").find_elements("css selector", "circle")
    assert len({dot.get_attribute("fill") for dot in dots}) == len(names)
    assert get_texts(browser, "figure:first-child .key span") == names


def print_page(browser, *, is_landscape):
    """Print the page to `page.pdf` on A4, and return the text of each sheet."""
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not on PATH")
    options = {"paperWidth": 8.27, "paperHeight": 11.69, "landscape": is_landscape}
    document = browser.execute_cdp_cmd("Page.printToPDF", options)["data"]
    Path("page.pdf").write_bytes(base64.b64decode(document))
    text = subprocess.check_output(["pdftotext", "-layout", "page.pdf", "-"], encoding="utf-8")
    return text.split("\f")[:-1]


def find_colour(image, colour):
    """Return the rows and columns of the pixels that have `colour`, allowing for rounding."""
    differences = ImageChops.difference(image.convert("RGB"), Image.new("RGB", image.size, colour))
    return np.nonzero(np.maximum.reduce([*map(np.array, differences.split())]) <= 2)


@pytest.fixture(scope="module")
def ward_result(tmp_path_factory):
    """A map of 12 equal stripes, with 60 zones. The first zone is 5% mapped, and all `class11`."""
    directory = tmp_path_factory.mktemp("wards")
    heights = np.tile(np.repeat(np.arange(12, dtype=np.float32), 10), (120, 1))
    tif = write_tif(directory / "a.tif", heights, make_transform(cell_m=10))
    store = urbanchunks.ingest(tif, directory / "a.zarr", features="elevation")
    clusters = urbanchunks.cluster(store, directory / "clusters", k=12)
    extents = [
        (1150, 0, 2150, 1200),
        (0, 600, 1200, 1200),
        (600, 0, 1200, 600),
        *((0, 10 * n, 150 + 7 * n, 10 * n + 10) for n in range(57)),
    ]
    shapes = [shapely.box(WEST + w, NORTH - s, WEST + e, NORTH - n) for w, n, e, s in extents]
    names = ["Sliver", "Highgate", "Highgate", *(f"Ward{n:02}" for n in range(57))]
    zones = write_polygons(directory / "wards.gpkg", shapes, names, "EPSG:27700")
    classes = {f"class{n:02}": n for n in range(12)}
    return urbanchunks.label(clusters, directory / "named", classes, zones=zones, title=MARKUP)


def assert_prints_every_zone_column(sheets, ward_result):
    """Assert that each share of `zones.csv` is printed in its row, under its heading."""
    printed = {}
    for line in (line for sheet in sheets for line in ["Zone", *sheet.splitlines()]):
        first_word, *words = line.split() or [""]
        if first_word == "Zone":  # each sheet starts with no headings
            headings = [word for word in words if word.startswith(("class", "Mapped"))]
        elif first_word.startswith("Ward"):
            shares = [word for word in words if word.endswith("%")]
            printed.setdefault(first_word, {}).update(zip(headings, shares, strict=True))
    table = pd.read_csv(f"{ward_result.location}/zones.csv", index_col="zone")[3:]
    expected = table.filter(like="_share").map("{:.1%}".format)
    expected.columns = ["Mapped", *(cluster["name"] for cluster in ward_result.clusters)]
    assert printed == expected.to_dict("index")


@pytest.mark.slow
@pytest.mark.parametrize(("width", "is_landscape"), [(375, False), (1280, True)])
def test_printed_report_is_complete(browser, ward_result, width, is_landscape):
    load_page(browser, f"{ward_result.location}/report.html", width)
    wait_for_map_idle(browser)
    find_element(browser, ".leaflet-control-layers label:nth-last-child(2)").click()  # outlines
    sheets = print_page(browser, is_landscape=is_landscape)
    assert_prints_every_zone_column(sheets, ward_result)
    assert not re.search("Whole map|Hillshade|Click|Drag", "".join(sheets))
    assert all(cluster["name"] in sheets[0] for cluster in ward_result.clusters)
    assert re.findall(r"Highgate \(\d\)", sheets[0]) == ["Highgate (3)", "Highgate (2)"]
    bitmap = subprocess.check_output(["pdftoppm", "-r", "96", "-l", "1", "page.pdf"])
    image = Image.open(io.BytesIO(bitmap))
    stripes = [find_colour(image, cluster["colour"]) for cluster in ward_result.clusters[:6]]
    stripes.append(find_colour(image, ward_result.clusters[-1]["colour"]))
    height = np.bincount(stripes[0][1]).max()
    assert height > 450
    widths = [(np.bincount(columns) > height / 2).sum() for _, columns in stripes]
    assert widths == pytest.approx([height / 12] * len(stripes), abs=3)


@pytest.mark.slow
def test_printed_assessment_has_map_and_adjusted_zones(browser, ward_result):
    urbanchunks.sample(ward_result, "points.csv")
    points = pd.read_csv("points.csv")
    points["class"] = [f"class{int(x - WEST) // 100:02}" for x in points["x"]]
    points.to_csv("points.csv")
    zones = ward_result.zone_source["file"]
    urbanchunks.assess(ward_result, "points.csv", zones=zones, output="checked")
    load_page(browser, "checked/report.html")
    wait_for_map_idle(browser)
    assert browser.get_log("browser") == []
    sheets = print_page(browser, is_landscape=False)
    assert re.search(r"Highgate \(2\) +100.0% +\d+ +8.3% ±", sheets[0])
    map_sheet = next(sheet for sheet in sheets if "The map, before adjustment" in sheet)
    assert "Highgate (3)" in map_sheet.partition("The map, before adjustment")[2]
    assert "class11" in map_sheet


@pytest.mark.slow
def test_zone_table_sorts_partly_mapped_zones_last(browser, ward_result):
    load_page(browser, f"{ward_result.location}/report.html")
    assert [browser.title] == get_texts(browser, "h1") == [MARKUP]
    assert get_texts(browser, ".leaflet-pane .zone-names span")[:2] == [
        "Highgate (2)",
        "Highgate (3)",
    ]
    assert len({text.split()[-1] for text in get_texts(browser, "#zones td:nth-child(2)")}) == 1
    heading = find_element(browser, "#zones th:last-child")
    get_arrow = "return getComputedStyle(arguments[0].firstChild, '::after').content"
    for arrow, index in (("▼", 0), ("▲", -2)):
        heading.find_element("css selector", "button").click()
        names = get_texts(browser, "#zones td:first-child")
        assert (names[index], names[-1]) == ("Highgate (3)", "Sliver\xa0†")
        assert arrow in browser.execute_script(get_arrow, heading)


@pytest.mark.slow
def test_row_names_stay_in_view_on_a_phone(browser, ward_result):
    load_page(browser, f"{ward_result.location}/report.html", 375)
    script = """const row = document.querySelector("#zones tbody tr");
        row.lastElementChild.scrollIntoView({block: "center", inline: "end"});
        return [row.firstElementChild, row.lastElementChild].map(cell => {
          const {x, y, width, height} = cell.getBoundingClientRect();
          return cell.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        })"""
    assert browser.execute_script(script) == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_auto_dark", "features"),
    [
        (True, {"prefers-color-scheme": "light"}),
        (True, {"prefers-color-scheme": "dark"}),
        (False, {"prefers-color-scheme": "dark", "forced-colors": "active"}),
    ],
)
def test_legend_matches_map_in_forced_colour_modes(browser, ward_result, is_auto_dark, features):
    media = [{"name": name, "value": value} for name, value in features.items()]
    browser.execute_cdp_cmd("Emulation.setAutoDarkModeOverride", {"enabled": is_auto_dark})
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": media})
    try:
        load_page(browser, f"{ward_result.location}/report.html")
        wait_for_map_idle(browser)
        image = Image.open(io.BytesIO(browser.get_screenshot_as_png()))
    finally:
        browser.execute_cdp_cmd("Emulation.setAutoDarkModeOverride", {})
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})
    legend_x = find_element(browser, "#legend").rect["x"]
    for cluster in ward_result.clusters:
        _, columns = find_colour(image, cluster["colour"])
        assert min((columns < legend_x).sum(), (columns > legend_x).sum()) >= 100


def test_feature_chart_is_standardised_and_has_a_key(browser):
    values = np.random.default_rng(0).normal(size=(200, 24)) + 50 * (np.arange(200) % 2)[:, None]
    frame = pd.DataFrame(values * np.geomspace(1e-3, 1e6, 24)).add_prefix("column")
    urbanchunks.cluster(frame, k=2)
    load_page(browser, "clusters/report.html")
    assert get_texts(browser, "body > .chart .key span") == get_texts(browser, "#legend label")
    script = """return [...document.querySelectorAll("body > .chart polyline[stroke]")]
        .map(line => [...line.points].map(point => point.y))"""
    lines = np.array(browser.execute_script(script))  # every feature is at -1 or at 1
    assert np.ptp(lines, axis=1).max() < 1 < 50 < np.ptp(lines, axis=0).min()


def test_comparison_report_names_its_data_and_marks_collapsed_runs(browser, comparison):
    (run,) = comparison["runs"]
    runs = [run, run | {"k": 3, "collapsed": True, "outcome": "collapsed"}, run | {"k": 4}]
    pages.write_comparison_report(Path("report.html"), comparison | {"runs": runs})
    load_page(browser, "report.html")
    assert "x.npy" in browser.title
    assert "Silhouettehigher is better" in get_texts(browser, "th")
    assert "Davies-Bouldinlower is better" in get_texts(browser, "th")
    assert len(get_texts(browser, "figure:first-child circle")) == 2
    assert get_texts(browser, "figure:first-child .cross") == ["K-Means"]
    assert "collapsed" in get_texts(browser, "figure:first-child .key")[0]


@pytest.mark.slow
def test_dashboard_shows_fit_tasks_and_status(browser):
    np.save("x.npy", np.random.default_rng(0).random((2_000_000, 8), np.float32))
    arguments = (
        "cluster",
        "x.npy",
        "-k",
        60,
        "--algorithm",
        "exact",
        "--tol",
        0,
        "--max-iter",
        9999,
        "--workers",
        1,
    )
    names = """return (window.Bokeh?.documents ?? []).flatMap(d => [...d.all_models])
        .flatMap(model => [...(model.data?.name ?? [])])"""
    with start_command(*arguments, "--memory", "3GB", "--dashboard", "127.0.0.1:0") as process:
        try:
            browser.get(next(line for line in process.stderr if "Dashboard:" in line).split()[-1])
            wait_until(lambda: "kmeans-pass" in browser.execute_script(names))
            assert "Dask" in browser.title
            bar = find_element(browser, "#urbanchunks-jobs")
            pattern = r"(?s)Fit centres.*iteration \d+, objective \d.*memory \d.* of 3 GB"
            wait_until(lambda: re.search(pattern, bar.text))
        finally:
            browser.get("about:blank")
            process.kill()
