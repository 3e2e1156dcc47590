"""Reading of a window's layers and computation of its features, shared by all feature families."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from urbanchunks.engine.storage.encoding import Packing
from urbanchunks.engine.storage.grid import Window
from urbanchunks.gis.features.base import FeatureFamily, LayerArrays, RowColumnPair
from urbanchunks.gis.ingest.ground import GroundLayers
from urbanchunks.gis.ingest.mosaic import Mosaic


class LayerReader(Protocol):
    """Reads some named layers, on the full-resolution grid."""

    def read_window(self, window: Window) -> LayerArrays:
        """Return each layer's cells."""


@dataclass(frozen=True)
class MosaicLayerReader:
    """Layers read straight from their tiles."""

    mosaic: Mosaic

    def read_window(self, window: Window) -> LayerArrays:
        """Return each band's cells."""
        return dict(zip(self.mosaic.bands, self.mosaic.read_window(window), strict=True))


@dataclass(frozen=True)
class ScratchLayerReader:
    """Reads `ground_layers`, translating each window by `offset_cells`."""

    ground_layers: GroundLayers
    layer_names: tuple[str, ...]
    offset_cells: RowColumnPair

    def read_window(self, window: Window) -> LayerArrays:
        """Return each layer's cells."""
        return self.ground_layers.read_layers(
            self.layer_names, window.translate(*self.offset_cells)
        )


@dataclass(frozen=True)
class FeatureComputation:
    """The layers to store unchanged, and the families whose features are stacked."""

    stored_layer_names: tuple[str, ...]
    families: tuple[FeatureFamily, ...]
    # The selected features, or None for all.
    feature_indices: tuple[int, ...] | None = None

    @property
    def input_layer_names(self) -> list[str]:
        """The names of the layers that the computation reads."""
        used = (name for family in self.families for name in family.required_layers)
        return list(dict.fromkeys([*self.stored_layer_names, *used]))

    @property
    def halo_cells(self) -> RowColumnPair:
        """The rows and columns that it reads around a window."""
        rows, columns = np.max(
            [(0, 0), *(family.halo_cells for family in self.families)], 0
        ).tolist()
        return rows, columns

    @property
    def values_per_cell(self) -> int:
        """The number of values held in memory per full-resolution cell."""
        return max(
            [len(self.input_layer_names), *(family.working_array_count for family in self.families)]
        )

    @property
    def packing(self) -> Packing | None:
        """The packing of the features. One family's is not kept beside the features of another."""
        return self.families[0].packing if len(self.families) == 1 else None

    def __call__(
        self, readers: tuple[LayerReader, ...], window: Window, stride: RowColumnPair
    ) -> dict[str, np.ndarray]:
        """Return each kept layer, and `features`, for every `stride`th cell of `window`."""
        outer = window.pad(*self.halo_cells)
        layers = {
            name: cells for reader in readers for name, cells in reader.read_window(outer).items()
        }
        inner_slices = window.to_slices(outer)
        arrays = {
            name: layers[name][inner_slices][:: stride[0], :: stride[1]]
            for name in self.stored_layer_names
        }
        parts = []
        for family in self.families:
            family_slices = window.pad(*family.halo_cells).to_slices(outer)
            part = family.compute_features(
                {n: layers[n][family_slices] for n in family.required_layers}, stride
            )
            parts.append(
                family.packing.unpack(part) if family.packing and not self.packing else part
            )
        if parts:
            features = parts[0] if len(parts) == 1 else np.concatenate(parts)
            arrays["features"] = (
                features if self.feature_indices is None else features[list(self.feature_indices)]
            )
        return arrays
