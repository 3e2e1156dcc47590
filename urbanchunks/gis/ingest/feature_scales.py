"""The scale factors of a surface's features: its family's, and those of its added layers."""

from collections.abc import Mapping
from dataclasses import dataclass

from urbanchunks.errors import UserError
from urbanchunks.gis.features.base import FeatureFamily
from urbanchunks.gis.ingest.mosaic import RasterLayer
from urbanchunks.io import sample_writer
from urbanchunks.io.feature_scaling import compute_layer_scale
from urbanchunks.messages import Option


@dataclass(frozen=True)
class FeatureScaler:
    """Applies the `scale` option. `feature_names` starts with `family_feature_names`."""

    scale_option: str
    family: FeatureFamily
    family_feature_names: list[str]
    feature_names: list[str]
    added_layers: Mapping[str, RasterLayer]

    def get_fixed_scale(self) -> list[float] | None:
        """Return the factors of the family's features, or None if they are standardised."""
        if self.scale_option == "robust":
            raise UserError(t"{Option('scale', 'robust')} does not apply to rasters and clouds.")
        if self.scale_option == "none":
            return [1.0] * len(self.family_feature_names)
        if self.scale_option == "standard" or self.family.scale_factors is None:
            return None
        factors = dict(zip(self.family.feature_names, self.family.scale_factors, strict=True))
        return [factors[name] for name in self.family_feature_names]

    def compute_scale(self, written_chunks: list[sample_writer.ChunkWriteResult]) -> list[float]:
        """Return every feature's factor. Standard scales use the moments of `written_chunks`."""
        standard = dict(
            zip(
                self.feature_names,
                sample_writer.compute_standard_scale(written_chunks, len(self.feature_names)),
                strict=True,
            )
        )
        scale = self.get_fixed_scale() or [standard[name] for name in self.family_feature_names]
        if self.scale_option != "auto":
            none = self.scale_option == "none"
            return scale + [1.0 if none else standard[n] for n in self.feature_names[len(scale) :]]
        family_spreads = [
            factor / standard[name]
            for name, factor in zip(self.family_feature_names, scale, strict=True)
        ]
        for layer in self.added_layers.values():
            spreads = [1 / standard[band] for band in layer.bands]
            scale += compute_layer_scale(
                family_spreads, spreads, is_categorical=bool(layer.class_codes)
            )
        return scale
