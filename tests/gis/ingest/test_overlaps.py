"""Overlapping sources are explained by their values, whatever they are called."""

import datetime
import struct
from pathlib import Path

import laspy
import numpy as np
import pytest
from factories import NORTH, WEST, ingest_dataset, make_transform, write_file, write_las, write_tif
from numpy.testing import assert_allclose, assert_array_equal

from urbanchunks import UserError

Y, X = np.mgrid[:96, :96]
GROUND = (20 + 0.04 * X + np.sin(Y / 20)).astype("f4")
HOUSES = 8.0 * ((X % 32 > 20) & (Y % 32 > 18))
SURFACE = (GROUND + HOUSES + np.random.default_rng(0).normal(0, 0.02, X.shape)).astype("f4")
MIRRORED = SURFACE[:, ::-1]  # continues it eastwards without a step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ground", "place"),
    [
        ("a_dem", GROUND, make_transform()),
        ("dem_2024", GROUND, make_transform()),
        ("a", GROUND, make_transform(WEST + 3e-10)),
        ("a", np.pad(GROUND, (0, 1), "edge"), make_transform()),
        ("a", GROUND.repeat(2, 0).repeat(2, 1), make_transform(cell_m=0.5)),
        ("a_2024", GROUND.reshape(12, 8, 12, 8).mean((1, 3)), make_transform(cell_m=8)),
        ("dsm", GROUND, make_transform()),
    ],
)
def test_roles_pair_surface_with_ground(name, ground, place):
    write_tif("t/top.tif", SURFACE)
    write_tif(f"t/{name}.tif", ground, place)
    store = ingest_dataset("t", "terrain")
    assert_array_equal(store.elevation, SURFACE)
    assert_allclose(store.ground, GROUND, atol=0.35)
    assert "Paired by their values" in store.notes


def test_roles_include_dtm_tiles_under_fields_or_no_surface():
    surface = np.hstack([SURFACE, GROUND])
    for index in range(3):
        write_tif(f"t/a{index}.tif", GROUND, make_transform(WEST + 96 * index))
    write_tif("t/b.tif", surface)
    assert_array_equal(ingest_dataset("t", "terrain").elevation, surface)


def test_roles_use_raster_under_cloud_as_ground():
    write_las("t/a.las", WEST + X.ravel() + 0.5, NORTH - Y.ravel() - 0.5, SURFACE.ravel())
    write_tif("t/dem_2024.tif", GROUND)
    store = ingest_dataset("t", "terrain", resolution=1)
    assert_allclose(store.elevation, SURFACE, atol=1e-3)
    assert_array_equal(store.ground, GROUND)


def test_roles_do_not_use_older_survey_as_ground():
    write_tif("t/city_2018_1.tif", GROUND)
    write_tif("t/city_2018_2.tif", MIRRORED, make_transform(WEST + 96))
    write_tif("t/site_2022.tif", SURFACE)
    assert_array_equal(ingest_dataset("t", "terrain").elevation, np.hstack([SURFACE, MIRRORED]))


@pytest.mark.parametrize("newer_name", ["a_2022", "b_2022"])
def test_roles_do_not_use_survey_after_demolition_as_ground(newer_name):
    demolished = np.where(X < 64, GROUND, SURFACE)
    write_tif("t/a_2015.tif", SURFACE)
    write_tif(f"t/{newer_name}.tif", demolished)
    if newer_name == "a_2022":
        assert_array_equal(ingest_dataset("t").elevation, demolished)
    else:
        with pytest.raises(UserError, match="`dtm`.*overlaps='accept'"):
            ingest_dataset("t")


def test_demolition_between_undated_rasters_is_rejected():
    write_tif("t/after.tif", (SURFACE - HOUSES * ((X < 32) & (Y < 32))).astype("f4"))
    write_tif("t/before.tif", SURFACE)
    with pytest.raises(UserError, match=r"before\.tif has a building.*YYYY.*overlaps='accept'"):
        ingest_dataset("t")


def test_mosaic_merges_two_surveys_and_logs_priority():
    later = SURFACE + 10 * ((X < 12) & (Y < 12)).astype("f4") + np.float32(0.05)
    write_tif("t/a_2018.tif", SURFACE)
    write_tif("t/b_2022.tif", later[:, :60])
    store = ingest_dataset("t")
    assert_array_equal(store.elevation, np.where(X < 60, later, SURFACE))
    assert "b_2022.tif wins over" in store.notes


@pytest.mark.parametrize(
    ("surface", "other"),
    [
        (SURFACE, np.cos(X / 9) * 0.8),
        (SURFACE - GROUND + 0.2, np.cos(X / 9) * 0.8),
        (SURFACE, SURFACE + 30),
        (SURFACE, SURFACE / 0.3048),
        (SURFACE, SURFACE - GROUND),
    ],
    ids=["ndvi", "ndvi at sea level", "datum", "feet", "heights above ground"],
)
def test_roles_reject_unexplained_overlap(surface, other):
    write_tif("t/a_2020.tif", surface.astype("f4"))
    write_tif("t/b_2022.tif", other.astype("f4"))
    with pytest.raises(UserError, match="`dtm`.*layer="):
        ingest_dataset("t", "terrain")


@pytest.mark.parametrize(
    ("surface", "ground", "message"),
    [
        (SURFACE + 47, GROUND, r"47\.0 m above.*vertical datums"),
        (SURFACE - 2, GROUND, r"2\.0 m below.*vertical datums"),
        (SURFACE - GROUND, GROUND, "below.*above the ground already"),
        (SURFACE / 0.3048, GROUND, "different units"),
        (GROUND, SURFACE, "swapped"),
    ],
)
def test_ground_check_rejects_offset_surface(surface, ground, message):
    with pytest.raises(UserError, match=message):
        ingest_dataset(write_tif("a.tif", surface), "terrain", dtm=write_tif("b.tif", ground))


@pytest.mark.parametrize("offset_m", [0.25, 0.45, -0.45, 1.8, -1.8])
@pytest.mark.parametrize("is_explicit", [True, False])
def test_ground_check_corrects_small_offset(offset_m, is_explicit):
    write_tif("t/a.tif", SURFACE + np.float32(offset_m))
    dtm = write_tif("t/b.tif", GROUND)
    store = ingest_dataset("t", "terrain", dtm=dtm if is_explicit else None)
    assert_allclose(store.elevation - store.ground, HOUSES, atol=0.1)
    assert f"b.tif and any other tiles of its survey by {abs(offset_m):.2f} m" in store.notes


def test_ground_check_keeps_ground_under_crop_with_tracks():
    crop = np.where(Y % 32 < 4, 0, 0.6).astype("f4")
    top = write_tif("a.tif", SURFACE + crop)
    assert_array_equal(
        ingest_dataset(top, "terrain", dtm=write_tif("b.tif", GROUND)).ground, GROUND
    )


def test_ground_check_rejects_offset_of_one_tile():
    for index, offset_m in enumerate([0, 0, 0.45]):
        write_tif(f"t/a{index}.tif", SURFACE + offset_m, make_transform(WEST + 96 * index))
    with pytest.raises(UserError, match=r"a2\.tif is about 0\.[45] m above.*varies"):
        ingest_dataset("t", "terrain", dtm=write_tif("b.tif", np.tile(GROUND, 3)))


def test_ground_check_measures_offset_in_clearing():
    trees = np.random.default_rng(0).uniform(12, 25, X.shape) * ((X > 12) | (Y > 12))
    dtm = write_tif("b.tif", GROUND)
    with pytest.raises(UserError, match=r"5\.0 m above.*vertical datums"):
        ingest_dataset(write_tif("a.tif", (GROUND + trees + 5).astype("f4")), "terrain", dtm=dtm)
    # With gaps down to the ground, the same flat area is a roof.
    heights = np.where((X + 7 * Y) % 97, trees + 5, 0).astype("f4")
    store = ingest_dataset(
        write_tif("a.tif", GROUND + heights), "terrain", dtm=dtm, outliers="keep"
    )
    assert_array_equal(store.ground, GROUND)


def test_mosaic_aligns_all_tiles_of_older_survey():
    for index, heights in enumerate([SURFACE, MIRRORED]):
        write_tif(f"t/a_2018_{index}.tif", heights + 1, make_transform(WEST + 96 * index))
    write_tif("t/b_2022.tif", SURFACE[:, :60])
    assert_allclose(ingest_dataset("t").elevation, np.hstack([SURFACE, MIRRORED]), atol=1e-4)


def write_cloud(name, heights, mask=X >= 0, year=2020, **fields):
    x, y = WEST + X[mask] + 0.5, NORTH - Y[mask] - 0.5
    fields = {field: np.broadcast_to(values, X.shape)[mask] for field, values in fields.items()}
    cloud = laspy.read(write_las(name, x, y, heights[mask], **fields))
    cloud.header.creation_date = datetime.date(year, 6, 1)
    cloud.write(name)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"name": "t/a_2015.las", "year": 2024}, {"name": "t/b_2022.las"}),
        ({"name": "t/a.las", "year": 2015}, {"name": "t/b.las", "year": 2022}),
        ({"name": "t/a.las", "year": 2024, "gps_time": 1e8}, {"name": "t/b.las", "gps_time": 3e8}),
        ({"name": "t/a.las", "gps_time": 3e8}, {"name": "t/b.las", "gps_time": 3.2e8}),
        ({"name": "t/a.las", "year": 2015}, {"name": "t/b.las", "gps_time": 3e8}),
    ],
    ids=["name", "header", "GPS time", "GPS time in one year", "header and GPS time"],
)
def test_newest_cloud_wins_and_older_is_aligned(old, new):
    write_cloud(heights=SURFACE + 1, **old)
    demolished = np.where(X < 32, GROUND, SURFACE)
    write_cloud(heights=demolished, mask=X < 48, **new)
    store = ingest_dataset("t", resolution=1)
    assert_allclose(store.elevation, demolished, atol=0.01)
    assert_allclose(store.lowest, demolished, atol=0.01)
    assert f"{new['name']} (202" in store.notes
    assert "by 1.00 m" in store.notes


@pytest.mark.parametrize(
    ("old", "new"),
    [({}, {}), ({"gps_time": 3e8}, {"gps_time": 3e8}), ({"year": 2024}, {"gps_time": 3e8})],
    ids=["same header", "same GPS time", "rewritten header"],
)
def test_demolition_between_clouds_of_unknown_order_is_rejected(old, new):
    write_cloud("t/old.las", SURFACE, **old)
    write_cloud("t/new.las", SURFACE - HOUSES * ((X < 32) & (Y < 32)), **new)
    with pytest.raises(UserError, match=r"old\.las has a building.*YYYY.*overlaps='accept'"):
        ingest_dataset("t", resolution=1)
    store = ingest_dataset("t", resolution=1, overlaps="accept")
    assert_allclose(store.elevation, SURFACE, atol=0.01)


def test_flights_across_new_year_are_merged_despite_vehicles_and_crowns():
    train = 4 * (abs(Y - 10) < 2)
    crowns = np.random.default_rng(0).uniform(8, 20, X.shape) * (Y > 64)
    write_cloud("t/december.las", SURFACE + train + crowns, gps_time=2.93e8)
    write_cloud("t/january.las", SURFACE, gps_time=2.95e8)
    store = ingest_dataset("t", resolution=1)
    assert_allclose(store.elevation, SURFACE + train + crowns, atol=0.01)
    assert_allclose(store.lowest, SURFACE, atol=0.01)


def test_clouds_of_one_date_are_aligned_and_merged():
    write_cloud("t/north.las", SURFACE, Y < 60)
    write_cloud("t/south.las", SURFACE + 0.5, Y > 36)
    store = ingest_dataset("t", resolution=1)
    assert_allclose(store.elevation, SURFACE, atol=0.01)
    assert store.density.sum() == 96 * (60 + 59)


@pytest.mark.parametrize("normalised", [SURFACE - GROUND, HOUSES + 0.02])
def test_normalised_copy_of_cloud_is_rejected(normalised):
    write_cloud("t/a.las", SURFACE)
    write_cloud("t/b.las", normalised)
    with pytest.raises(UserError, match=r"a\.las is about 2\d\.\d m above.*b\.las is at 0"):
        ingest_dataset("t")


def test_normalised_copy_of_cloud_near_sea_level_is_rejected():
    write_cloud("t/a.las", SURFACE - GROUND + (GROUND - 22) / 4)
    write_cloud("t/b.las", SURFACE - GROUND)
    with pytest.raises(UserError, match=r"b\.las is at 0, unlike that of .*a\.las"):
        ingest_dataset("t", resolution=1)


def test_clouds_split_by_class_are_one_survey():
    write_cloud("t/ground.las", GROUND, classification=2)
    write_cloud("t/roofs.las", SURFACE, HOUSES > 0, classification=6)
    store = ingest_dataset("t", resolution=1)
    assert_allclose(store.elevation, GROUND + HOUSES, atol=0.1)
    assert_allclose(store.lowest, GROUND, atol=1e-3)


def test_area_reads_cloud_with_wrong_header_bounds():
    write_cloud("t/west.las", SURFACE, X < 48)
    write_cloud("east.las", SURFACE, X >= 48)
    data = bytearray(Path("east.las").read_bytes())
    struct.pack_into("<2d", data, 179, WEST + 9096, WEST + 9048)
    write_file("t/east.las", data)
    store = ingest_dataset("t", resolution=1, area=f"{WEST},{NORTH - 96},{WEST + 96},{NORTH}")
    assert_allclose(store.elevation, SURFACE, atol=1e-3)


@pytest.mark.parametrize(("gain", "offset", "west_columns"), [(1, 1000, 80), (256, 0, 52)])
def test_image_tiles_with_different_scales_are_rejected(gain, offset, west_columns):
    image = np.stack([SURFACE, 100 + HOUSES * 9]).astype("f4")
    write_tif("t/west.tif", image[..., :west_columns])
    east = image[..., 44:].copy()
    east[:, :30] += 500  # a cloud
    write_tif("t/east.tif", east, make_transform(WEST + 44))
    assert ingest_dataset("t", "bands").features.shape == image.shape
    east[1] = east[1] * gain + offset
    write_tif("t/east.tif", east, make_transform(WEST + 44))
    with pytest.raises(UserError, match=r"east\.tif is about .* above .*west\.tif in band_2"):
        ingest_dataset("t", "bands")


def test_ground_check_accepts_closed_canopy_unless_datums_differ():
    canopy = GROUND + np.random.default_rng(0).uniform(12, 25, X.shape).astype("f4")
    store = ingest_dataset(write_tif("a.tif", canopy), "terrain", dtm=write_tif("b.tif", GROUND))
    assert_array_equal(store.ground, GROUND)
    top = write_tif("a.tif", canopy, crs="EPSG:26918+5703")
    with pytest.raises(UserError, match="1988.*Mean Sea Level"):
        ingest_dataset(top, "terrain", dtm=write_tif("b.tif", GROUND, crs="EPSG:26918+5714"))


@pytest.mark.parametrize("given", ["mnt/data", "."])
def test_roles_do_not_use_directory_name_alone(given):
    write_tif("mnt/data/a.tif", SURFACE)
    write_tif(
        "mnt/data/dsm/b.tif", np.hstack([SURFACE[:, -32:], SURFACE]), make_transform(WEST + 64)
    )
    assert_array_equal(ingest_dataset(given).elevation, np.hstack([SURFACE, SURFACE]))


@pytest.mark.parametrize(
    "odd", [make_transform(WEST - 95.5), make_transform(WEST - 48, cell_m=0.5)]
)
def test_grid_alignment_follows_largest_area(odd):
    write_tif("t/a_2024.tif", MIRRORED[:, 2:], odd)
    write_tif("t/b.tif", SURFACE)
    write_tif("t/c.tif", MIRRORED, make_transform(WEST + 96))
    store = ingest_dataset("t")
    assert_array_equal(store.elevation[:, -192:], np.hstack([SURFACE, MIRRORED]))
    assert "Resampled onto the map's 1 m cells: a_2024.tif." in store.notes


def write_text_grid(name, heights, order=slice(None), cell=2.5):
    rows = np.column_stack([(WEST + cell * X).ravel(), (NORTH - cell * Y).ravel(), heights.ravel()])
    return write_file(name, "".join(f"{x} {y} {z:.3f}\n" for x, y, z in rows[order] if z == z))


@pytest.mark.parametrize("order", [slice(None), np.random.default_rng(0).permutation(X.size)])
def test_gridded_text_points_are_read_as_raster_and_ground(order):
    surface = np.where(X + Y < 9, np.nan, SURFACE)
    store = ingest_dataset(
        write_text_grid("a.xyz", surface, order), "terrain", dtm=write_text_grid("b.xyz", GROUND)
    )
    assert store.rio.transform() == make_transform(WEST - 1.25, NORTH + 1.25, 2.5)
    assert_allclose(store.elevation, surface, atol=1e-3)
    assert_allclose(store.ground[9:], GROUND[9:], atol=1e-3)


def test_text_points_with_duplicate_xy_are_read_as_cloud():
    both = (
        write_text_grid("a.xyz", SURFACE).read_text() + write_text_grid("b.xyz", GROUND).read_text()
    )
    assert "lowest" in ingest_dataset(write_file("c.xyz", both))


@pytest.mark.parametrize("features", ["elevation", "bands"])
@pytest.mark.parametrize("newer", [SURFACE + 30, GROUND], ids=["unexplained", "like a ground"])
def test_overlaps_accept_mosaics_any_values(newer, features):
    write_tif("t/a_2020.tif", SURFACE)
    write_tif("t/b_2022.tif", newer[:, :90])
    store = ingest_dataset("t", features, overlaps="accept")
    assert_array_equal(store.features, [np.where(X < 90, newer, SURFACE)])


def test_overlaps_accept_skips_ground_check():
    files = {"inputs": write_tif("a.tif", SURFACE + 5), "dtm": write_tif("b.tif", GROUND)}
    with pytest.raises(UserError, match="overlaps='accept'"):
        ingest_dataset(features="terrain", **files)
    assert_array_equal(
        ingest_dataset(features="terrain", overlaps="accept", **files).ground, GROUND
    )
