"""Opening of reference data in any supported format."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.label_map import LabelMap, read_run
from urbanchunks.engine.storage.output_kinds import RESULT
from urbanchunks.errors import UserError
from urbanchunks.gis.accuracy.reference_data import ReferenceData
from urbanchunks.gis.readers.label_raster import check_labels_unedited
from urbanchunks.io.discovery import discover_input_files
from urbanchunks.io.input_file import InputFile
from urbanchunks.io.vector_layers import list_layer_names
from urbanchunks.messages import Option
from urbanchunks.options.converters import to_list
from urbanchunks.results.models.base import Model

VECTOR_SUFFIXES = (
    ".gpkg .shp .geojson .json .geojsonl .fgb .gdb .gml .kml .kmz .tab .sqlite .csv".split()
)
_LABELS_FILE_PATTERN = re.compile(r"[/\\]labels\.tif$")


def open_reference_data(
    truth: filesystem.Location | Sequence[filesystem.Location],
    label_map: LabelMap,
    *,
    field: str | None = None,
    sheet: str | None = None,
    classes: Mapping[str, Iterable[object]] | None = None,
    model: Model | None = None,
    is_correction: bool = False,
) -> ReferenceData:
    """Open polygons, points, class rasters, classified clouds or a result as reference data.

    `classes` gives a name to some of the truth's codes or classes, as in {"tree": [1, 5]}. With
    `is_correction`, a result's `labels.tif` is read as a raster, and codes get no inferred names.
    A class that `model` renamed or merged counts as its new class.
    """
    locations = list(map(filesystem.resolve_location, to_list(truth)))
    if not locations:
        raise UserError("The truth needs at least one file.")
    name_overrides = {
        str(member): name for name, members in (classes or {}).items() for member in members
    }
    location = locations[0]
    directory = location if is_correction else _LABELS_FILE_PATTERN.sub("", location)
    reference_data = (
        _open_result(directory, label_map, field, sheet)
        if len(locations) == 1 and RESULT.exists_at(directory)
        else _open_by_format(locations, label_map, field, sheet)
    )
    return replace(
        reference_data,
        class_name_overrides=name_overrides,
        class_aliases=model.get_class_aliases() if model else {},
        infers_class_names=not is_correction,
    )


def _open_result(
    directory: str, label_map: LabelMap, field: str | None, sheet: str | None
) -> ReferenceData:
    from urbanchunks.results.result_reference import open_result_reference

    _check_options_unset("a result", field=field, sheet=sheet)
    reference_map = LabelMap.from_run(directory, read_run(directory))
    check_labels_unedited(directory, reference_map)
    return open_result_reference(directory, reference_map, label_map)


def _open_by_format(
    locations: list[str], label_map: LabelMap, field: str | None, sheet: str | None
) -> ReferenceData:
    location = locations[0]
    if label_map.grid is None:
        raise UserError(
            f"The truth for a result of rows is another result, and {location} is none."
        )
    if _is_vector(location):
        if len(locations) > 1:
            raise UserError(
                f"Polygons or points must be in one file, not {len(locations)}. Merge them first."
            )
        from urbanchunks.gis.accuracy.vectors import open_vector_reference

        return open_vector_reference(location, label_map, field=field, layer_name=sheet)
    input_files = discover_input_files(locations)
    kinds = {file.kind for file in input_files}
    if kinds == {"las"}:
        from urbanchunks.gis.accuracy.clouds import CloudReferenceData
        from urbanchunks.gis.readers.georeferenced_clouds import georeference_clouds

        _check_options_unset(
            "a cloud", field=None if field == "classification" else field, sheet=sheet
        )
        clouds = georeference_clouds(input_files, label_map.grid)
        return CloudReferenceData(location=location, label_map=label_map, clouds=clouds)
    if kinds <= {"gdal", "asc"}:
        from urbanchunks.gis.accuracy.rasters import open_raster_reference

        _check_options_unset("a raster", sheet=sheet)
        return open_raster_reference(location, input_files, label_map, field=field)
    raise UserError(
        f"{location} is not a truth. Give one file of polygons or points, class rasters, "
        "classified LAS or LAZ files, or a result."
    )


def _is_vector(location: str) -> bool:
    suffix = filesystem.get_suffix(location)
    if suffix == ".zip":
        return bool(list_layer_names(InputFile.from_location(location)))
    return suffix in VECTOR_SUFFIXES


def _check_options_unset(input_description: str, **options: str | None) -> None:
    for name, value in options.items():
        if value is not None:
            raise UserError(
                t"{Option(name)} does not apply where the truth is {input_description}."
            )
