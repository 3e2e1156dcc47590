"""Polygons or points with a class field, as reference data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import shapely

from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.errors import UserError
from urbanchunks.gis.accuracy.area_estimates import WEIGHT_FIELD, CheckPoints
from urbanchunks.gis.accuracy.label_burner import LabelBurner
from urbanchunks.gis.accuracy.polygon_windows import (
    WindowPolygons,
    build_feature_table,
    iter_window_polygons,
)
from urbanchunks.gis.accuracy.reference_data import (
    MAX_REFERENCE_CLASSES,
    CodeLabelCounts,
    CoverageReferenceData,
    ReferenceData,
)
from urbanchunks.gis.point_lookup import (
    compute_cell_centres,
    compute_cell_indices,
    read_cell_values,
)
from urbanchunks.gis.readers.feature_batches import MIN_BATCH_BYTES, FeatureSpool, decode_geometries
from urbanchunks.gis.readers.polygons import (
    build_no_overlap_error,
    intersects_grid,
    repair_polygons,
)
from urbanchunks.gis.readers.vectors import FeatureBatch, VectorLayer, open_vector_layer
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

_CONVENTIONAL_CLASS_FIELDS = (
    "class class_name classname classification label cover landcover kind".split()
)
_MIN_CARDINALITY_LIMIT = 12
_TASK_BYTES = 16 * MB
_CHECK_POINT_BYTES = 100  # two copies of a point in `CheckPoints`, and its indices
_MIN_BATCH_FEATURES = 8  # so that a window is not split around the largest polygons


@dataclass(frozen=True, kw_only=True)
class _VectorReferenceData(ReferenceData):
    features: FeatureSpool  # of tables from `build_feature_table`
    class_codes: np.ndarray  # by `value_index`
    class_names: list[str]

    @property
    def worker_locations(self) -> list[str]:
        return [self.label_map.labels.location]  # the file has been read already

    @property
    def batch_bytes(self) -> int:
        return max(MIN_BATCH_BYTES, _MIN_BATCH_FEATURES * self.features.max_feature_bytes)

    def estimate_memory(self) -> MemoryEstimate:
        driver_bytes = min(self.batch_bytes, self.features.total_bytes) + MIN_BATCH_BYTES
        return self._estimate_counting_memory(_TASK_BYTES, len(self.class_names), driver_bytes)

    def get_class_name(self, code: int) -> str:
        return self.class_names[code]

    format_code = get_class_name


class _PolygonReferenceData(_VectorReferenceData, CoverageReferenceData):
    """Each cell whose centre lies in a polygon is a sample."""

    def count_samples(self, executor: Executor) -> CodeLabelCounts:
        labels = self.label_map.labels
        counts = (
            self._sum_job_counts(
                polygons.chunk_ids, partial(_count_chunk, polygons, self.k), 4 * labels.chunk_bytes
            )
            for polygons in self._iter_window_polygons(executor)
        )
        return sum(counts, CodeLabelCounts())

    def burn_labels(self, burner: LabelBurner, executor: Executor) -> None:
        for polygons in self._iter_window_polygons(executor):
            polygons.burn_labels(burner)

    def _iter_window_polygons(self, executor: Executor) -> Iterator[WindowPolygons]:
        return iter_window_polygons(
            self.features,
            self.class_codes,
            self.grid,
            self.label_map.labels,
            self.batch_bytes + executor.extra_driver_bytes,
        )


def _count_chunk(polygons: WindowPolygons, k: int, chunk_id: int) -> CodeLabelCounts:
    (part, has_code, codes), conflict_count = polygons.rasterise_chunk(chunk_id)
    counts = CodeLabelCounts.from_pairs(polygons.cells.read_window(part)[has_code], codes, k)
    return replace(counts, conflict_count=conflict_count)


class _PointReferenceData(_VectorReferenceData):
    """Each point is a sample, even where several share a cell."""

    @property
    def sample_unit(self) -> str:
        return "points"

    def estimate_memory(self) -> MemoryEstimate:
        estimate = super().estimate_memory()
        point_bytes = _CHECK_POINT_BYTES * self.features.feature_count
        return MemoryEstimate(estimate.task_bytes, estimate.driver_bytes + point_bytes)

    def count_samples(self, executor: Executor) -> CodeLabelCounts:
        tables = self.features.iter_batches(self.batch_bytes + executor.extra_driver_bytes)
        counts = (
            CodeLabelCounts.from_pairs(points.labels, points.class_indices, self.k)
            for points in map(self._locate_points, tables)
        )
        return sum(counts, CodeLabelCounts())

    def read_check_points(self, class_index_by_code: Mapping[int, int]) -> CheckPoints:
        batches = map(self._locate_points, self.features.iter_batches(self.batch_bytes))
        fields = zip(*(vars(batch).values() for batch in batches), strict=True)
        points = CheckPoints(*map(np.concatenate, fields))
        points = points.select_points(np.flatnonzero(points.labels < self.k))
        if invalid_count := np.sum(~(np.isfinite(points.weights) & (points.weights > 0))):
            raise UserError(
                f"{invalid_count:,} point(s) of {self.location} have no positive {WEIGHT_FIELD}. "
                "Remove those that were not drawn by sample, or else remove the field."
            )
        indices = [class_index_by_code.get(code, -1) for code in range(len(self.class_names))]
        return replace(points, class_indices=np.take(indices, points.class_indices))

    def _locate_points(self, table: pa.Table) -> CheckPoints:
        """Return the points of `table`, with their class codes. Some may have no label."""
        coordinates, codes, weights = _decode_points(table, self.class_codes)
        cells = compute_cell_indices(self.grid, *coordinates.T)
        labels = read_cell_values(self.label_map.labels, *cells)
        return CheckPoints(compute_cell_centres(self.grid, *cells), labels, codes, weights)


def _decode_points(table: pa.Table, class_codes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the (point, 2) coordinates in a spooled table, and each point's code and weight."""
    points, feature = shapely.get_coordinates(decode_geometries(table), return_index=True)
    codes = class_codes[table["value_index"].to_numpy()]
    return points, codes[feature], table["weight"].to_numpy()[feature]


@dataclass(frozen=True)
class ClassPoints:
    """Points that have a class. Some may lie outside the map."""

    coordinates: np.ndarray  # (point, 2): x and y in the map's CRS
    class_codes: np.ndarray  # (point,) indices into `class_names`
    class_names: list[str]  # as the file spells them


def read_class_points(
    location: str, grid: Grid, *, field: str | None = None, layer_name: str | None = None
) -> ClassPoints:
    """Read all points of a layer that have a value in its class field."""
    scan = _scan_layer(location, grid, field, layer_name)
    if not scan.has_points:
        raise UserError(f"{location} has polygons, but points with a class field are required.")
    names, codes = _factorise_classes(list(scan.value_indices))
    table = pa.concat_tables(scan.features.iter_batches(MIN_BATCH_BYTES))
    coordinates, point_codes, _ = _decode_points(table, codes)
    return ClassPoints(coordinates, point_codes, names)


def open_vector_reference(
    location: str,
    label_map: LabelMap,
    *,
    field: str | None,
    layer_name: str | None,
) -> ReferenceData:
    """Read a layer of polygons or points, and the class of each."""
    assert label_map.grid
    scan = _scan_layer(location, label_map.grid, field, layer_name)
    names, codes = _factorise_classes(list(scan.value_indices))
    reference_type = _PointReferenceData if scan.has_points else _PolygonReferenceData
    return reference_type(
        location=location,
        label_map=label_map,
        features=scan.features,
        class_codes=codes,
        class_names=names,
    )


def _scan_layer(
    location: str, grid: Grid, field: str | None, layer_name: str | None
) -> _ReferenceScan:
    layer = open_vector_layer(
        location,
        grid.crs,
        extent=grid.bounds,
        sheet=layer_name,
        cell_m=min(grid.cell_m),
        allow_points=True,
    )
    scan = _ReferenceScan(layer, grid, field)
    with layer.open_batches() as batches:
        for batch in batches:
            scan.add_batch(batch)
    scan.check_features()
    return scan


class _ReferenceScan:
    """Spools a layer's points or polygons that have a class, and counts the other features."""

    def __init__(self, layer: VectorLayer, grid: Grid, field: str | None) -> None:
        self.layer, self.grid, self._requested_field = layer, grid, field
        self.features = FeatureSpool()
        self.value_indices: dict[str, int] = {}  # by the class field's value
        self.has_points = self._has_polygons = self._meets_map = False
        self._classless_count = self._shapeless_count = 0
        self._field_name: str | None = None

    def add_batch(self, batch: FeatureBatch) -> None:
        shapes = repair_polygons(batch.geometries)
        is_point = (shapely.get_dimensions(shapes) == 0) & ~shapely.is_empty(shapes)
        is_polygon = shapely.area(shapes) > 0
        self.has_points |= bool(is_point.any())
        self._has_polygons |= bool(is_polygon.any())
        self._meets_map = self._meets_map or intersects_grid(shapes, self.grid)
        self._field_name = self._field_name or _select_class_field(
            self.layer, batch.fields.column_names, self._requested_field
        )
        column = batch.fields.column(batch.fields.column_names.index(self._field_name))
        values = np.array([_format_field_value(value) for value in column.to_pylist()], object)
        has_class = values != ""
        is_usable = has_class & (is_point | is_polygon)
        self._classless_count += int(np.sum(~has_class))
        self._shapeless_count += int(np.sum(has_class & ~is_usable))
        indices = self._index_values(values[is_usable])
        table = build_feature_table(shapes[is_usable], indices, self.grid)
        self.features.append_table(table.add_column(0, "weight", [_read_weights(batch)[is_usable]]))

    def _index_values(self, values: Iterable[str]) -> np.ndarray:
        indices = [self.value_indices.setdefault(v, len(self.value_indices)) for v in values]
        if len(set(map(str.casefold, self.value_indices))) > MAX_REFERENCE_CLASSES:
            raise UserError(
                t"The class field of {self.layer.location} has over {MAX_REFERENCE_CLASSES:,} "
                t"different values. Name another with {Option('field')}."
            )
        return np.array(indices, np.int32)

    def check_features(self) -> None:
        """Raise `UserError` if the layer is no reference for the map, and note what is left out."""
        location = self.layer.location
        has_geometry = self.has_points or self._has_polygons
        if not self._meets_map and (has_geometry or self.layer.extent):
            raise build_no_overlap_error(f"Nothing in {location}", self.layer.map_bounds, self.grid)
        if self.has_points == self._has_polygons:
            problem = (
                "both, which cannot be weighed alike" if has_geometry else "none that can be read"
            )
            raise UserError(f"A truth is polygons or points, and {location} has {problem}.")
        if not self.value_indices:
            raise UserError(
                t"The field {self._field_name!r} of {location} is empty. Fill in each feature's "
                t"class, or name another field with {Option('field')}."
            )
        missing_shape = "point" if self.has_points else "area"
        for count, part in (self._classless_count, "class"), (self._shapeless_count, missing_shape):
            if count:
                log_note(f"Left out {count:,} feature(s) of {location} that have no {part}.")


def _read_weights(batch: FeatureBatch) -> np.ndarray:
    """Return the weights that `sample` wrote, with NaN if invalid, or ones if there are none."""
    if WEIGHT_FIELD not in batch.fields.column_names:
        return np.ones(len(batch.geometries))
    from pandas import to_numeric  # a CSV file's fields are text, perhaps with decimal commas

    texts = [str(value).replace(",", ".") for value in batch.fields[WEIGHT_FIELD].to_pylist()]
    return np.asarray(to_numeric(texts, errors="coerce"), float)


def _select_class_field(layer: VectorLayer, names: list[str], field: str | None) -> str:
    """Return the one of `names` that is `field`, or else the only plausible class field."""
    folded = {name.casefold(): name for name in names}
    field_hint = f"Its fields are {', '.join(names)}." if names else "It has no fields."
    if field is not None:
        if field not in names and field.casefold() not in folded:
            raise UserError(f"{layer.location} has no field {field!r}. {field_hint}")
        return field if field in names else folded[field.casefold()]
    conventional = [folded[name] for name in _CONVENTIONAL_CLASS_FIELDS if name in folded][:1]
    candidates = conventional or _find_categorical_fields(layer.read_attribute_sample())
    if len(candidates) != 1:
        raise UserError(
            t"Name the field of {layer.location} that is the class, with {Option('field')}. "
            t"{field_hint}"
        )
    if candidates[0].casefold() != "class":
        log_note(
            t"The classes of {layer.location} are its field {candidates[0]!r}. "
            t"To use another, give {Option('field')}."
        )
    return candidates[0]


def _find_categorical_fields(fields: pa.Table) -> list[str]:
    """Return the text fields, or else all fields, that have too few values to be identifiers."""
    string_fields = [column.name for column in fields.schema if column.type == "str"]
    max_cardinality = max(_MIN_CARDINALITY_LIMIT, len(fields) // 2)
    return [
        name
        for name in string_fields or fields.column_names
        if len(set(map(str, fields[name].to_pylist()))) <= max_cardinality
    ]


def _format_field_value(value: object) -> str:
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.15g}"
    return "" if value is None else normalize("NFC", " ".join(str(value).split()))


def _factorise_classes(values: list[str]) -> tuple[list[str], np.ndarray]:
    """Return the sorted, case-insensitive class names, and the index of each value."""
    spellings = {value.casefold(): value for value in sorted(set(values))}
    keys = sorted(spellings, key=lambda key: (len(key) if key.isdecimal() else np.inf, key))
    codes_by_key = {key: index for index, key in enumerate(keys)}
    codes = np.array([codes_by_key[value.casefold()] for value in values], np.int32)
    return [spellings[key] for key in keys], codes
