"""The same rows from every format of table and matrix, and from Python's own data."""

import shutil
import sys
import threading
import uuid
import zipfile
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import pytest
import scipy.io
import scipy.sparse
import shapely
import xarray
from factories import ingest_dataset, make_blobs, require_h5py, write_file, write_tif
from numpy.testing import assert_array_equal
from processes import DaskCluster

import urbanchunks
from urbanchunks import UserError
from urbanchunks.tables.readers import parquet

X = make_blobs([20] * 3, 3)[0].round(2)
FRAME = pd.DataFrame(X, columns=list("abc")).assign(code=[f"{i:04d}" for i in range(60)])
SHAPES = shapely.box(np.arange(60), 0, np.arange(60) + 1, 1)


def write_layer(path, **options):
    fields = [FRAME[name].to_numpy(object if name == "code" else float) for name in FRAME]
    pyogrio.raw.write(
        path,
        shapely.to_wkb(SHAPES),
        fields,
        list(FRAME),
        geometry_type="Polygon",
        crs="EPSG:27700",
        **options,
    )


def write_hdf5(path, values=X, **options):
    with require_h5py().File(path, "w", **options) as file:
        file.create_dataset("group/x", data=values, chunks=True, compression="gzip")
        file["y"] = np.arange(60)


def write_new_mat(path):
    write_hdf5(path, X.T, userblock_size=512)
    with Path(path).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


WRITERS = {
    "a.feather": FRAME.to_feather,
    "a.txt": lambda path: FRAME.assign(name="x").to_csv(path, sep="\t", index=False),
    "part-0": FRAME.to_parquet,
    "a.gpkg": write_layer,
    "a.shp": write_layer,
    "a.geojson": write_layer,
    "a.h5": write_hdf5,
    "a.mat": lambda path: scipy.io.savemat(path, {"x": X, "y": np.arange(60), "about": "text"}),
    "new.mat": write_new_mat,
    "a.npz": lambda path: np.savez_compressed(path, x=X, y=np.arange(60)),
    "fortran.npz": lambda path: np.savez(path, np.asfortranarray(X)),
    "sparse.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.csc_array(X)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_reader_every_format_gives_same_rows(name):
    WRITERS[name](name)
    assert_array_equal(ingest_dataset(name, None).features, X)


@pytest.mark.parametrize(
    "make",
    [
        lambda: FRAME,
        lambda: FRAME.astype({"a": "Float64", "b": object, "code": "category"}),
        lambda: dd.from_pandas(FRAME, npartitions=3),
        lambda: dd.from_pandas(FRAME, npartitions=3)[list("abc")].to_dask_array(),
        lambda: X,
        lambda: da.from_array(X, (25, 2)),
        lambda: scipy.sparse.coo_matrix(X),
        lambda: dd.concat([dd.from_pandas(part, 1) for part in (FRAME[:0], FRAME, FRAME[:0])]),
        lambda: xarray.DataArray(da.from_array(X.T, (2, 25)), dims=("feature", "sample")),
    ],
    ids=range(9),
)
def test_reader_data_in_python_gives_same_rows(make):
    assert_array_equal(ingest_dataset(make(), None).features, X)


def test_reader_dask_array_that_cannot_be_pickled_is_read_with_dashboard():
    lock = threading.Lock()
    array = da.from_array(X, (25, -1)).map_blocks(lambda block: lock and block, name="locked")
    assert_array_equal(ingest_dataset(array, None, dashboard=":0").features, X)


def test_reader_error_names_dask_partition():
    frame = pd.DataFrame({"v": [[1.0, 2.0]] * 7 + [[1.0]]})
    with dask.config.set({"dataframe.convert-string": False}):
        lazy_frame = dd.from_pandas(frame, 2)
    with pytest.raises(UserError, match=r"(?i)(?=.*partition 1 of the DataFrame)(?=.*row 4)"):
        ingest_dataset(lazy_frame, None)


def test_reader_one_of_several_layers_or_matrices_must_be_chosen():
    write_layer("a.gpkg", layer="one")
    write_layer("a.gpkg", layer="two")
    np.savez("a.npz", one=X + 1, two=X)
    for name in ("a.gpkg", "a.npz"):
        with pytest.raises(UserError, match="more than one .*'one', 'two'.*sheet"):
            ingest_dataset(name, None)
        assert_array_equal(ingest_dataset(name, None, sheet="two").features, X)


def test_reader_raster_geopackage_is_still_raster():
    write_tif("a.gpkg", X.astype("f4"), driver="GPKG")
    assert_array_equal(ingest_dataset("a.gpkg").features[0], X.astype("f4"))


@pytest.mark.parametrize(
    "name", ["a.xlsx", "a.feather", "a.h5", "a.mat", "a.npz", "a.shp", "a.ods"]
)
def test_reader_unreadable_table_is_not_called_raster(name):
    if name == "a.h5":
        require_h5py()
    with pytest.raises(UserError, match="Cannot read") as refusal:
        ingest_dataset(write_file(name, b"\0\1 not what its name says" * 20), None)
    assert "raster" not in str(refusal.value).replace(str(Path.cwd()), "")


@pytest.mark.parametrize("name", ["a.h5", "a.mat"])
def test_reader_hdf5_input_without_h5py_names_cause(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    write_file(name, b"MATLAB 7.3 MAT-file".ljust(512) + b"\x89HDF\r\n\x1a\n")
    with pytest.raises(UserError, match=r"requires h5py.*no wheel for Python 3\.15"):
        ingest_dataset(name, None)


def test_reader_parquet_column_of_lists():
    lists = pa.array([None, *X[1:].tolist()], pa.list_(pa.float32()))
    pq.write_table(pa.table({"name": FRAME.code, "v": lists}), "a.parquet", row_group_size=25)
    store = ingest_dataset("a.parquet", None, columns="v")
    assert store.feature.values.tolist() == ["v_1", "v_2", "v_3"]
    assert_array_equal(store.features, np.vstack([[np.nan] * 3, X[1:]]).astype("f4"))
    pq.write_table(pa.table({"v": [[1, 2], [3]]}), "a.parquet")
    with pytest.raises(UserError, match="row 2 has 1.*exclude"):
        ingest_dataset("a.parquet", None)


def test_reader_wide_parquet_is_read_in_strips(monkeypatch):
    monkeypatch.setattr(parquet, "_STRIP_BYTES", 20_000)
    values, widest = np.random.default_rng(0).normal(size=(500, 40)), []
    pd.DataFrame(values).add_prefix("v").to_parquet("a.parquet")
    batches = parquet.ParquetTable.iter_batches
    monkeypatch.setattr(
        parquet.ParquetTable,
        "iter_batches",
        lambda self, fields, rows: widest.append(len(fields)) or batches(self, fields, rows),
    )
    assert_array_equal(ingest_dataset("a.parquet", None).features, values)
    assert max(widest) * 500 * 8 <= 20_000


def test_reader_workbook_beside_data_is_skipped_unless_named():
    Path("data").mkdir()
    FRAME.to_csv("data/a.csv", index=False)
    FRAME.to_excel("data/codebook.xlsx")
    store = ingest_dataset("data", None)
    assert_array_equal(store.features, X)
    assert "codebook.xlsx" in store.notes


def test_reader_column_that_only_some_inputs_have_is_listed():
    FRAME[:20].drop(columns="c").to_csv("1.csv", index=False)
    FRAME[20:].rename(columns=str.upper).iloc[:, ::-1].to_parquet("2.parquet")
    store = ingest_dataset(["1.csv", "2.parquet"], None)
    assert_array_equal(store.features, X[:, :2])
    assert "'C'" in store.notes
    whole = ingest_dataset(["1.csv", "2.parquet"], None, columns="a,b,c").features
    assert_array_equal(whole[:, 2], [np.nan] * 20 + X[20:, 2].tolist())


def cluster_and_read_labels(inputs, **options):
    """Cluster, and return labels.csv as text."""
    store = urbanchunks.ingest(inputs, force=True, **options)
    urbanchunks.cluster(store, k=3, force=True)
    return pd.read_csv("clusters/labels.csv", dtype=str, keep_default_na=False)


def test_reader_keys_are_kept_as_typed():
    names = ['Soho, "West"\nEnd', " Café ", "NA"] * 20
    frame = FRAME.assign(name=names, remark="x", tripid=range(60), humid=7, label="old")
    frame.to_csv("a.csv", index=False)
    labels = cluster_and_read_labels("a.csv")
    assert list(labels) == ["row", "label", "code", "name", "tripid"]
    assert (labels.code.tolist(), labels.name.tolist()) == (FRAME.code.tolist(), names)
    assert urbanchunks.info("urban.zarr")["features"] == ["a", "b", "c", "humid"]
    labels = cluster_and_read_labels("a.csv", keep="label,h*", exclude="c")
    assert list(labels) == ["row", "label", "input_label", "humid"]
    assert urbanchunks.info("urban.zarr")["features"] == ["a", "b"]


def test_reader_key_is_never_formula():
    names = ["=1+1", "-5", "@me"] * 20
    labels = cluster_and_read_labels(FRAME.drop(columns="code").assign(name=names))
    assert labels.name[:3].tolist() == ["'=1+1", "-5", "'@me"]
    assert pd.read_parquet("clusters/labels.parquet").name.tolist() == names


def test_reader_partitioned_parquet_joins_back_by_its_keys():
    frame = FRAME.assign(
        trip_id=range(60), zone=np.tile(["a b", "10", "2"], 20), group=np.arange(60) // 20
    )
    frame.to_parquet("trips", partition_cols=["zone"])
    write_file("trips/_temporary/0/part.parquet", b"half written")
    assert list(cluster_and_read_labels("trips", exclude="group")) == [
        "row",
        "label",
        "code",
        "trip_id",
        "zone",
        "file",
    ]
    joined = frame.merge(pd.read_parquet("clusters/labels.parquet"), on=["trip_id", "zone"])
    assert len(joined) == 60
    assert joined.groupby("group").label.nunique().tolist() == [1, 1, 1]
    assert joined.file[0].startswith("zone=a%20b/")


def test_reader_zipped_shapefile_comes_back_with_its_labels():
    write_layer("a.shp")
    with zipfile.ZipFile("wards.zip", "w") as archive:
        for part in Path().glob("a.*"):
            archive.write(part)
    labels = cluster_and_read_labels("wards.zip")
    meta, _, shapes, fields = pyogrio.raw.read("clusters/labels.gpkg")
    assert (meta["crs"], list(meta["fields"])) == ("EPSG:27700", ["row", "label", "code", *"abc"])
    assert shapely.equals(shapely.from_wkb(shapes), SHAPES).all()
    assert fields[1].tolist() == labels.label.astype(int).tolist()


def test_reader_stores_keep_their_keys_when_joined_and_damage_is_caught():
    stores = [
        urbanchunks.ingest(FRAME[n : n + 30].reset_index(drop=True), f"{n}.zarr") for n in (0, 30)
    ]
    assert cluster_and_read_labels(stores).code.tolist() == FRAME.code.tolist()
    part = next(Path("urban.zarr/keys").iterdir())
    part.write_bytes(part.read_bytes()[::-1])
    with pytest.raises(UserError, match="checksum"):
        urbanchunks.cluster("urban.zarr", "other", k=3)


@pytest.mark.parametrize("name", ["a.txt", "a.feather", "a.gpkg"])
def test_reader_classes_get_their_keys_when_store_is_gone(name):
    WRITERS[name](name)
    before = cluster_and_read_labels(name)
    shutil.rmtree("urban.zarr")
    urbanchunks.label("clusters", "named", ["few=0", "many=1,2"])
    after = pd.read_csv("named/labels.csv", dtype=str)
    assert list(after) == [*before, "class"]
    assert after.code.tolist() == FRAME.code.tolist()
    assert after["class"].tolist() == np.where(before.label == "0", "few", "many").tolist()
    assert {p.name for p in Path("named").glob("labels.*")} == {
        p.name for p in Path("clusters").glob("labels.*")
    }


def test_reader_keys_of_any_type_are_written():
    ids = [uuid.UUID(int=i) for i in range(60)]
    table = pa.table({"a": X[:, 0], "uuid": pa.array([i.bytes for i in ids], pa.binary(16))})
    pq.write_table(table.append_column("about", pa.array([{"n": 1}] * 60)), "a.parquet")
    assert cluster_and_read_labels("a.parquet").uuid.tolist() == [i.hex for i in ids]
    assert cluster_and_read_labels("a.parquet", keep="about").about[0] == "{'n': 1}"


def test_reader_store_with_no_keys_can_be_joined():
    store = urbanchunks.ingest(FRAME[list("abc")], "a.zarr")
    assert_array_equal(ingest_dataset(store, None, columns="c,a").features, X[:, [2, 0]])


@pytest.mark.slow
def test_reader_tables_are_read_on_dask_workers(tmp_path_factory):
    WRITERS["a.gpkg"]("a.gpkg")
    FRAME.to_csv("a.csv", index=False)
    FRAME.to_parquet("a.parquet")
    with DaskCluster() as cluster:
        cluster.start_scheduler(tmp_path_factory.mktemp("cluster")).start_worker()
        store = ingest_dataset(["a.gpkg", "a.csv", "a.parquet"], None, scheduler=cluster.address)
    assert_array_equal(store.features, np.tile(X, (3, 1)))


def test_reader_option_of_another_format_is_rejected():
    FRAME.to_parquet("a.parquet")
    with pytest.raises(UserError, match="header.* does not apply"):
        ingest_dataset("a.parquet", None, header=2)


@pytest.mark.slow
def test_reader_4000_columns_of_parquet_fit_in_770_mb():
    values = np.random.default_rng(0).normal(size=(8, 4000))
    pd.DataFrame(values).add_prefix("v").to_parquet("a.parquet")
    assert_array_equal(ingest_dataset("a.parquet", None, memory="770MB").features, values)


def test_reader_txt_that_is_taken_for_points_names_way_to_table():
    np.savetxt("a.txt", values := np.random.default_rng(0).uniform(100, 120, (50, 5)))
    assert "header='none'" in ingest_dataset("a.txt").notes
    assert_array_equal(ingest_dataset("a.txt", None, header="none").features, values)


@pytest.mark.parametrize("name", ["nom", "dép"])
def test_reader_shapefile_in_unnamed_encoding_is_detected(name):
    fields = [np.array(["Côte", "Var"], object), np.array([1.5, 7])]
    shapes = shapely.to_wkb(shapely.points([0, 1], [0, 1]))
    options = {"geometry_type": "Point", "crs": "EPSG:27700", "encoding": "ISO-8859-1"}
    pyogrio.raw.write("a.shp", shapes, fields, [name, "v"], **options)
    Path("a.cpg").unlink()
    result = urbanchunks.cluster("a.shp", k=2)
    assert pd.read_csv("clusters/labels.csv")[name].tolist() == ["Côte", "Var"]
    assert "no .cpg file" in " ".join(result.ingest_notes)
