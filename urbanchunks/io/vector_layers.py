"""The layers of a vector file, and the encoding of their text, for zones and tables alike."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from urbanchunks.engine.storage import filesystem
from urbanchunks.io.input_file import InputFile
from urbanchunks.io.text_encoding import UTF_8, detect_encoding
from urbanchunks.notes import log_note

# pyogrio's default for a Shapefile that declares no encoding. It maps each byte to one character.
_BYTE_ENCODING = "ISO-8859-1"
_BATCH_FEATURES = 10_000


def list_layer_names(file: InputFile) -> list[str]:
    """Return the layers of a vector file, or none for any other file."""
    import pyogrio

    try:
        return list(pyogrio.list_layers(filesystem.to_pyogrio_path(file.gdal_path))[:, 0])
    except pyogrio.errors.DataSourceError:
        filesystem.check_service(file.location)
        return []


def detect_layer_encoding(location: str, info: Mapping[str, Any]) -> str | None:
    """Return the encoding of a Shapefile that declares none, unless it is UTF-8.

    `info` is the layer's header, from `pyogrio.read_info`. Any other layer gives None.
    """
    import pyogrio

    if info["driver"] != "ESRI Shapefile" or info["encoding"] != _BYTE_ENCODING:
        return None
    for start in range(0, info["features"], _BATCH_FEATURES):
        meta, _, _, columns = pyogrio.raw.read(
            filesystem.to_pyogrio_path(location),
            layer=info["layer_name"],
            read_geometry=False,
            skip_features=start,
            max_features=_BATCH_FEATURES,
        )
        cells = chain(meta["fields"], *(column for column in columns if column.dtype == object))
        encoding = detect_encoding("\n".join(filter(None, cells)).encode(_BYTE_ENCODING))
        if encoding != UTF_8:
            log_note(
                f"{location} has no .cpg file to name its encoding, and was read as {encoding}."
            )
            return encoding
    return None
