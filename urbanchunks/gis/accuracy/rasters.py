"""Class rasters as reference data."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from xml.etree import ElementTree

import numpy as np
import rasterio.shutil
from affine import Affine
from rasterio.io import DatasetReader, MemoryFile

from urbanchunks.engine.storage.grid import Window
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.errors import UserError
from urbanchunks.gis.accuracy.grids import ClassRaster, ClassWindowReader, GridReferenceData
from urbanchunks.gis.accuracy.reference_data import MAX_REFERENCE_CLASSES, ReferenceData
from urbanchunks.gis.crs import normalise_declared_crs
from urbanchunks.gis.readers.gdal_cells import get_block_layout, open_raster_dataset
from urbanchunks.gis.readers.nodata import MAX_VALID_MAGNITUDE
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.sidecars import read_sidecars
from urbanchunks.io.input_file import InputFile
from urbanchunks.io.nodata import RASTER_NODATA_VALUES
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

_GFT_STRING, _GFU_NAME, _GFU_VALUE_USAGES = "2", "2", ("3", "5")  # in GDAL's attribute tables


@dataclass(frozen=True)
class _GdalClassRaster:
    """One band of class codes."""

    file: InputFile
    band_number: int
    transform: Affine
    shape: tuple[int, ...]
    crs: str | None

    @contextmanager
    def open_reader(self) -> Iterator[ClassWindowReader]:
        with open_raster_dataset(self.file.gdal_path, self.file) as dataset:
            yield partial(self._read_codes, dataset)

    def _read_codes(self, dataset: DatasetReader, window: Window) -> np.ma.MaskedArray:
        row, column, rows, columns = window
        span = (row, row + rows), (column, column + columns)
        codes = dataset.read(self.band_number, window=span, masked=True)
        values = codes.data
        missing = np.ma.getmaskarray(codes)
        if values.dtype.kind != "u" and not values.min() > max(RASTER_NODATA_VALUES):
            missing |= np.isin(values, RASTER_NODATA_VALUES)
        if values.dtype.kind == "f":
            missing |= ~(np.abs(values) < MAX_VALID_MAGNITUDE)
            values[missing] = 0
            if (values != np.floor(values)).any():
                raise UserError(f"{self.file} holds fractions, so it is not a raster of classes.")
            values = values.astype(np.int64)
        return np.ma.masked_array(values, missing)


def open_raster_reference(
    location: str,
    input_files: list[InputFile],
    label_map: LabelMap,
    *,
    field: str | None,
) -> ReferenceData:
    """Read the headers of class rasters. `field` is a band, or a column of an attribute table."""
    tiles = list[ClassRaster]()
    names = dict[int, str]()
    decoder_bytes = 0
    for file in input_files:
        file.check_gdal_sidecars()
        with open_raster_dataset(file.gdal_path, file) as dataset:
            if dataset.transform.is_identity:
                raise UserError(f"{file} does not say where its cells lie.")
            band_number, file_class_names = _find_band_and_class_names(dataset, file, field)
            declared = normalise_declared_crs(dataset.crs.to_wkt() if dataset.crs else None)
            crs = declared or normalise_declared_crs(
                read_sidecars(file, SurfaceReadOptions(is_elevation=False)).crs
            )
            tiles.append(_GdalClassRaster(file, band_number, dataset.transform, dataset.shape, crs))
            decoder_bytes = max(decoder_bytes, get_block_layout(dataset, file).decoder_bytes)
        names = file_class_names | names
        if crs is None and label_map.grid and label_map.grid.crs:
            log_note(f"{location} has no known CRS, so it is taken to be in the map's.")
    return GridReferenceData(
        location=location,
        label_map=label_map,
        tiles=tiles,
        class_names=names,
        max_class_count=MAX_REFERENCE_CLASSES,
        decoder_bytes=decoder_bytes,
    )


def _find_band_and_class_names(
    dataset: DatasetReader, file: InputFile, field: str | None
) -> tuple[int, dict[int, str]]:
    bands = {str(n): n for n in dataset.indexes}
    bands |= {title: n for n, title in enumerate(dataset.descriptions, 1) if title}
    if field not in bands and dataset.count != 1:
        raise UserError(
            t"{file} has {dataset.count} bands. Name the one with the classes with "
            t"{Option('field')}: {', '.join(bands)}."
        )
    # rasterio has no call for a band's category names, but GDAL lists them in a VRT.
    with MemoryFile(ext=".vrt") as copy:
        rasterio.shutil.copy(dataset, copy.name, driver="VRT")
        band_elements = ElementTree.fromstring(copy.read()).findall("VRTRasterBand")
    band_number = bands.get(field or "", 1)
    band = band_elements[band_number - 1]
    column = None if field in bands else field
    names = _parse_attribute_table(band, column)
    if column and not names:
        raise UserError(f"{file} has no band, nor column in an attribute table, named {field!r}.")
    categories = enumerate(entry.text for entry in band.iterfind("CategoryNames/Category"))
    names = names or dict(categories) or _parse_cf_flags(dataset.tags(band_number))
    return band_number, {
        code: name.strip() for code, name in names.items() if name and name.strip()
    }


def _parse_attribute_table(
    band_element: ElementTree.Element, column_name: str | None
) -> dict[int, str | None]:
    """Return the names in a band's attribute table."""
    fields = band_element.findall("GDALRasterAttributeTable/FieldDefn")
    titles = [field.findtext("Name", "").casefold() for field in fields]
    usages = [field.findtext("Usage") for field in fields]
    string_columns = [
        index for index, field in enumerate(fields) if field.findtext("Type") == _GFT_STRING
    ]
    name_columns = [
        index for index in string_columns if usages[index] == _GFU_NAME
    ] or string_columns
    if column_name:
        name_columns = [
            index for index, title in enumerate(titles) if title == column_name.casefold()
        ]
    value_columns = [
        index
        for index, title in enumerate(titles)
        if usages[index] in _GFU_VALUE_USAGES or title == "value"
    ]
    rows = [
        [cell.text for cell in row] for row in band_element.iterfind("GDALRasterAttributeTable/Row")
    ]
    return {
        int(float(row[value_columns[0]] or "")) if value_columns else index: row[name_columns[0]]
        for index, row in enumerate(rows if name_columns else ())
    }


def _parse_cf_flags(tags: dict[str, str]) -> dict[int, str | None]:
    """Return the class names from the CF flag attributes in `tags`."""
    codes = map(int, re.findall(r"-?\d+", tags.get("flag_values", "")))
    return dict(zip(codes, tags.get("flag_meanings", "").split(), strict=False))
