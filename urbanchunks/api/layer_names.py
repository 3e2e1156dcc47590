"""Resolves `sheet` for a command that reads several vector files."""

from urbanchunks.engine.storage import filesystem
from urbanchunks.io.input_file import InputFile
from urbanchunks.io.vector_layers import list_layer_names
from urbanchunks.options.converters import Locations, to_list


def select_layer_names(sheet: str | None, *inputs: Locations | None) -> list[str | None]:
    """Return each input's layer: `sheet` for the first that has it, or else for the last one."""
    *earlier, last = [index for index, locations in enumerate(inputs) if locations] or [0]
    matches = (i for i in earlier if sheet and _has_layer(inputs[i], sheet))
    selected = next(matches, last)
    return [sheet if index == selected else None for index in range(len(inputs))]


def _has_layer(locations: Locations | None, layer_name: str) -> bool:
    location = filesystem.resolve_location(to_list(locations)[0])
    return layer_name in list_layer_names(InputFile.from_location(location))
