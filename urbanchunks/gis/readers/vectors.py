"""One layer of a vector file, read in batches: its fields, and its shapes in a map's CRS."""

import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.grid import Bounds
from urbanchunks.engine.storage.transaction import is_disk_full
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.gis.crs import (
    format_crs_name,
    format_datum_shift_warning,
    get_horizontal_unit_m,
    get_transformer,
    is_in_geographic_range,
    is_local_crs,
    normalise_declared_crs,
    parse_crs,
    transform_bounds,
)
from urbanchunks.gis.readers.feature_batches import (
    MIN_BATCH_BYTES,
    rebatch_features,
)
from urbanchunks.io.geometries import linearise_and_decode
from urbanchunks.io.input_file import InputFile
from urbanchunks.io.vector_layers import detect_layer_encoding
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

# Listing their layers would parse them whole.
_SINGLE_LAYER_SUFFIXES = (
    ".geojson",
    ".json",
    ".shp",
    ".csv",
)
_NOT_UTF_8 = "its text is not UTF-8. Save it again as that."
_CSV_OPEN_OPTIONS = {
    "X_POSSIBLE_NAMES": "x,east,easting,lon,lng,long,longitude",
    "Y_POSSIBLE_NAMES": "y,north,northing,lat,latitude",
    "KEEP_GEOM_COLUMNS": "YES",
}
# A reprojected straight edge of this length deviates by less than a millimetre.
_MAX_SEGMENT_M = 100.0
_METRES_PER_DEGREE = 111_000.0
_MAX_SEGMENT_COUNT = 256  # limits the segments per outline when densifying for reprojection
_MAX_UNFILTERED_FEATURES = 10_000  # a larger layer is read only within the map's extent
_READ_BATCH_FEATURES = 256  # few, because their size is unknown until they are read
_ATTRIBUTE_BATCH_FEATURES = 10_000
_EXTENT_MARGIN = 0.01  # of its size, because a reprojected box has curved edges


@dataclass(frozen=True)
class FeatureBatch:
    """Consecutive features of a layer, with geometries in both the file's CRS and the map's."""

    row_numbers: np.ndarray  # each feature's position in the file, from 1
    fields: pa.Table
    wkb: pa.ChunkedArray  # in the file's CRS
    geometries: np.ndarray  # in the map's CRS

    def filter_features(self, mask: np.ndarray) -> FeatureBatch:
        """Return the features that a mask keeps."""
        fields = self.fields.filter(mask) if self.fields.num_columns else self.fields
        return FeatureBatch(
            self.row_numbers[mask], fields, self.wkb.filter(mask), self.geometries[mask]
        )


# pyogrio reports GDAL's warnings only as Python warnings. Recording those swaps the process's
# filters, so only drivers do it, never tasks, and one at a time.
_WARNINGS_LOCK = threading.RLock()


@contextmanager
def log_gdal_warnings(name: object) -> Iterator[None]:
    """Log GDAL's warnings about a file, such as an invalid value or a truncated name."""
    recorder = warnings.catch_warnings(record=True, category=RuntimeWarning, action="always")
    with _WARNINGS_LOCK, recorder as records:
        yield
    if messages := dict.fromkeys(str(w.message) for w in records if w.category is RuntimeWarning):
        log_note(f"In {name}: {format_names(list(messages))}")


@dataclass(frozen=True, kw_only=True)
class VectorLayer:
    """A layer's header, from which its features are read in batches."""

    location: str
    crs: str | None  # of the file's geometries
    map_crs: str | None
    bounds: Bounds  # in `crs`
    feature_count: int
    field_names: list[str]  # without the feature id
    fid_column: str  # empty if the format has none
    open_options: dict[str, str | None]
    extent: Bounds | None = None  # in `map_crs`. If it is set, only features that meet it are read

    @property
    def map_bounds(self) -> Bounds:
        """The box around all features, in the map's CRS."""
        return transform_bounds(self.bounds, self.crs, self.map_crs, self.location)

    def read_attribute_sample(self) -> pa.Table:
        """Return the fields of the first features."""
        with self._open_tables(read_geometry=False) as tables:
            sample = list(islice(tables, _ATTRIBUTE_BATCH_FEATURES // _READ_BATCH_FEATURES))
        return self._select_fields(pa.concat_tables(sample))

    @contextmanager
    def open_batches(self) -> Iterator[Iterator[FeatureBatch]]:
        """Yield an iterator over the features, in the file's order."""
        with self._open_tables(**self._get_filter_options()) as tables:
            yield self._iter_batches(rebatch_features(tables, MIN_BATCH_BYTES))

    @contextmanager
    def _open_tables(self, **options: object) -> Iterator[Iterator[pa.Table]]:
        with (
            _translate_errors(self.location),
            pyogrio.open_arrow(
                filesystem.to_pyogrio_path(self.location),
                batch_size=_READ_BATCH_FEATURES,
                return_fids=True,
                use_pyarrow=True,
                **self.open_options,
                **options,
            ) as (_, reader),
        ):
            yield map(_convert_record_batch, reader)

    def _get_filter_options(self) -> dict[str, object]:
        """Return the options with which GDAL skips features beyond `extent`, by any index."""
        if self.extent is None:
            return {}
        with suppress(UserError):  # `extent` is outside the domain of the layer's CRS
            west, south, east, north = transform_bounds(self.extent, self.map_crs, self.crs, "")
            may_wrap = self.crs and parse_crs(self.crs).is_geographic and self.bounds[2] > 180
            if west < east and not may_wrap:
                margin = _EXTENT_MARGIN * max(east - west, north - south)
                box = west - margin, south - margin, east + margin, north + margin
                # Without a `where`, a GeoPackage returns features in the order of its R-tree.
                return {"bbox": box, "where": "1 = 1"}
        return {}

    def _iter_batches(self, tables: Iterable[pa.Table]) -> Iterator[FeatureBatch]:
        read_count = 0
        for table in tables:
            wkb, geometries = self._read_geometries(table)
            if self.extent:  # feature ids start at 0, except in a database
                row_numbers = table.column(0).to_numpy() + (not self.fid_column)
            else:
                row_numbers = read_count + 1 + np.arange(len(table))
            fields = self._select_fields(table.remove_column(table.num_columns - 1))
            batch = FeatureBatch(row_numbers, fields, wkb, geometries)
            if self.extent:
                batch = batch.filter_features(_intersects_box(geometries, self.extent))
            read_count += len(batch.row_numbers)
            yield batch
        if self.extent and read_count < self.feature_count:
            log_note(
                f"Left out {self.feature_count - read_count:,} of the {self.feature_count:,} "
                f"features of {self.location}, which lie outside the map's extent."
            )

    def _select_fields(self, table: pa.Table) -> pa.Table:
        """Drop the feature id, which is the first column, unless it has a name such as OBJECTID."""
        has_named_key = self.fid_column not in ("fid", "OGC_FID", "", *self.field_names)
        return table if has_named_key else table.remove_column(0)

    def _read_geometries(self, table: pa.Table) -> tuple[pa.ChunkedArray, np.ndarray]:
        """Return the features' own WKB, and their geometries in the map's CRS."""
        wkb, geometries = linearise_and_decode(table.columns[-1])
        if self.crs and self.map_crs and self.crs != self.map_crs:
            geometries = _reproject_geometries(geometries, self.crs, self.map_crs, self.location)
        return wkb, geometries


def open_vector_layer(
    location: filesystem.Location,
    map_crs: str | None,
    *,
    extent: Bounds | None = None,
    sheet: str | None = None,
    cell_m: float = 1.0,
    allow_points: bool = False,
) -> VectorLayer:
    """Read the header of the layer `sheet`. A large layer is limited to `extent`, in `map_crs`.

    By default the layer is the only one with polygons, or with points too if `allow_points`.
    """
    with _translate_errors(resolved_location := filesystem.resolve_location(location)):
        InputFile.from_location(resolved_location).check_gdal_sidecars()
        layer = _read_header(
            resolved_location, _select_layer_name(resolved_location, sheet, allow_points)
        )
    is_large = layer.feature_count > _MAX_UNFILTERED_FEATURES
    crs = _resolve_crs(layer, map_crs, cell_m)
    return replace(layer, crs=crs, map_crs=map_crs, extent=extent if is_large else None)


@contextmanager
def _translate_errors(location: str) -> Iterator[None]:
    try:
        with log_gdal_warnings(location):
            yield
    except (DataSourceError, DataLayerError, UnicodeDecodeError, OSError) as error:
        if is_disk_full(error):
            raise
        is_encoding = isinstance(error, UnicodeDecodeError)
        message = f"Cannot read features from {location}: {_NOT_UTF_8 if is_encoding else error}"
        raise InputFile.from_location(location).build_read_error(message) from error


def _resolve_crs(layer: VectorLayer, map_crs: str | None, cell_m: float) -> str | None:
    """Return the CRS of the layer's coordinates, which is `map_crs` if it declares none."""
    if not np.isfinite(layer.bounds).all():  # it has no geometries
        return map_crs
    crs = normalise_declared_crs(layer.crs)
    # GeoJSON is in degrees by its standard, but is often saved in map units with no CRS named.
    if crs and parse_crs(crs).is_geographic and not is_in_geographic_range(layer.bounds):
        crs = None
    if not map_crs or crs == map_crs:
        return crs
    if crs is None or is_local_crs(crs):
        crs_name = format_crs_name(map_crs)
        log_note(f"{layer.location} has no known CRS, so it is taken to be in {crs_name}.")
        return map_crs
    if warning := format_datum_shift_warning(crs, map_crs, layer.bounds, cell_m, layer.location):
        log_note(warning)
    return crs


def _select_layer_name(location: str, sheet: str | None, allow_points: bool) -> str | None:
    if sheet is None and filesystem.get_suffix(location) in _SINGLE_LAYER_SUFFIXES:
        return None
    kinds = dict(pyogrio.list_layers(filesystem.to_pyogrio_path(location)).tolist())
    if sheet is not None:
        if sheet not in kinds:
            raise UserError(f"{location} has no layer {sheet!r}. It has {', '.join(kinds)}.")
        return sheet
    excluded_pattern = "Line" if allow_points else "Line|Point"
    candidates = [
        name for name, kind in kinds.items() if kind and not re.search(excluded_pattern, kind)
    ]
    if len(candidates) > 1:
        raise UserError(
            t"{location} has several layers ({', '.join(candidates)}). "
            t"Pick one with {Option('sheet')}."
        )
    return next(iter(candidates or kinds), None)


def _read_header(location: str, layer_name: str | None) -> VectorLayer:
    """Return a layer with its declared CRS."""
    is_csv = filesystem.get_suffix(location) == ".csv"
    options: dict[str, str | None] = {"layer": layer_name} | (_CSV_OPEN_OPTIONS if is_csv else {})
    path = filesystem.to_pyogrio_path(location)
    info = pyogrio.read_info(path, force_feature_count=True, force_total_bounds=True, **options)
    if info["geometry_type"] is None:
        raise DataLayerError("it has no geometry" + ", nor columns named x and y" * is_csv)
    options["encoding"] = detect_layer_encoding(location, info)
    in_degrees = is_csv and {"lat", "latitude"} & {name.lower() for name in info["fields"]}
    return VectorLayer(
        location=location,
        crs=info["crs"] or ("EPSG:4326" if in_degrees else None),
        map_crs=None,
        bounds=info["total_bounds"] or (np.nan,) * 4,
        feature_count=info["features"],
        field_names=info["fields"].tolist(),
        fid_column=info["fid_column"],
        open_options=options,
    )


def _convert_record_batch(batch: pa.RecordBatch) -> pa.Table:
    """Return `batch` as a table, after validating its text, which GDAL passes on undecoded."""
    try:
        batch.validate(full=True)
    except pa.ArrowInvalid as error:
        raise DataLayerError(_NOT_UTF_8) from error
    return pa.table(batch)


def _intersects_box(geometries: np.ndarray, box: Bounds) -> np.ndarray:
    """Return whether each geometry's bounding box meets `box`."""
    bounds = shapely.bounds(geometries)
    return np.asarray(((bounds[:, :2] <= box[2:]) & (bounds[:, 2:] >= box[:2])).all(axis=1))


def _reproject_geometries(
    geometries: np.ndarray, source_crs: str, target_crs: str, location: object
) -> np.ndarray:
    unit_m = (
        _METRES_PER_DEGREE
        if parse_crs(source_crs).is_geographic
        else get_horizontal_unit_m(source_crs)
    )
    max_segment_length = np.fmax(
        shapely.length(geometries) / _MAX_SEGMENT_COUNT, _MAX_SEGMENT_M / unit_m
    )
    project = get_transformer(source_crs, target_crs).transform
    projected = shapely.transform(
        shapely.segmentize(geometries, max_segment_length), project, interleaved=False
    )
    if np.isinf(shapely.bounds(projected)).any():
        raise UserError(f"{location} lies outside {format_crs_name(target_crs)}. Check its CRS.")
    return np.asarray(projected)
