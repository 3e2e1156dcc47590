"""The QGIS style of a vector layer of labels. QGIS loads it from beside the layer's file."""

from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from urbanchunks.engine.storage.label_map import Legend
from urbanchunks.results.legend import format_label

UNLABELLED_COLOUR = "#dddddd"
# By the geometries' dimension: the symbol's type, its layer's class, and the colour's property.
_SYMBOL_KINDS = (
    ("marker", "SimpleMarker", "color"),
    ("line", "SimpleLine", "line_color"),
    ("fill", "SimpleFill", "color"),
)


def write_vector_style(path: Path, legend: Legend, dimension: int) -> None:
    """Write a style that colours points (`dimension` 0), lines (1) or polygons (2) by `label`."""
    entries = [(str(j), format_label(j, entry), entry.colour) for j, entry in enumerate(legend)]
    entries.append(("", "no label", UNLABELLED_COLOUR))  # an empty value matches all other rows
    root = Element("qgis", version="3.28", styleCategories="Symbology")
    renderer = SubElement(root, "renderer-v2", type="categorizedSymbol", attr="label")
    categories, symbols = SubElement(renderer, "categories"), SubElement(renderer, "symbols")
    for index, (value, text, colour) in enumerate(entries):
        name = str(index)
        SubElement(categories, "category", value=value, label=text, symbol=name, render="true")
        symbols.append(_build_symbol(name, colour, dimension))
    ElementTree(root).write(path, encoding="utf-8")


def _build_symbol(name: str, colour: str, dimension: int) -> Element:
    symbol_type, layer_class, colour_property = _SYMBOL_KINDS[dimension]
    symbol = Element("symbol", name=name, type=symbol_type, alpha="1")
    layer = SubElement(symbol, "layer", {"class": layer_class, "enabled": "1"})
    options = SubElement(layer, "Option", type="Map")
    rgba = ",".join(map(str, [*bytes.fromhex(colour[1:]), 255]))
    SubElement(options, "Option", name=colour_property, value=rgba, type="QString")
    return symbol
