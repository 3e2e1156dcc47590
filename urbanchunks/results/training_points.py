"""Adaptation of the crown networks to a user's labelled points."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from urbanchunks.engine.storage.grid import Grid
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.gis.accuracy.vectors import read_class_points
from urbanchunks.gis.landcover.classifier import CLASS_NAMES
from urbanchunks.gis.landcover.feature_window import MIN_TALL_HEIGHT_M
from urbanchunks.gis.landcover.features import LAYERS_BY_SURVEY_TYPE
from urbanchunks.gis.landcover.network import Network
from urbanchunks.gis.landcover.passes import ChunkClassifier
from urbanchunks.gis.point_lookup import compute_cell_indices, read_cell_values
from urbanchunks.io.class_names import normalise_class_name
from urbanchunks.messages import Option
from urbanchunks.notes import log_note


@dataclass(frozen=True)
class TrainingPoints:
    """The labelled points that are on the map."""

    location: str
    coordinates: np.ndarray  # (point, 2)
    class_names: np.ndarray  # (point,), normalised

    @classmethod
    def read(
        cls,
        location: str,
        grid: Grid,
        *,
        field: str | None,
        layer_name: str | None,
        classes: Mapping[str, Iterable[object]] | None,
    ) -> TrainingPoints:
        """Read a vector file. `classes` has the file's values that each class name stands for."""
        points = read_class_points(location, grid, field=field, layer_name=layer_name)
        overrides = {
            normalise_class_name(str(value)): normalise_class_name(name)
            for name, values in (classes or {}).items()
            for value in values
        }
        names = [
            overrides.get(name, name) for name in map(normalise_class_name, points.class_names)
        ]
        if other_names := [
            repr(spelling)
            for spelling, name in zip(points.class_names, names, strict=True)
            if name not in CLASS_NAMES
        ]:
            log_note(
                t"In {location}, {format_names(other_names)} are taken as neither building nor "
                t"tree. If one is, name it with {Option('classes', {'tree': 'VALUE'})}."
            )
        is_on_map = compute_cell_indices(grid, *points.coordinates.T)[0] >= 0
        if outside_count := np.count_nonzero(~is_on_map):
            log_note(f"Left out {outside_count:,} point(s) of {location} that are off the map.")
        point_names = np.array(names)[points.class_codes]
        return cls(location, points.coordinates[is_on_map], point_names[is_on_map])

    def adapt_networks(
        self, networks: Mapping[str, Network], chunk_classifier: ChunkClassifier
    ) -> dict[str, Network]:
        """Return `networks`, with each crown network fitted to the points that have its layers."""
        classifier, layers = chunk_classifier.classifier, chunk_classifier.layers
        rows, columns = compute_cell_indices(classifier.grid, *self.coordinates.T)
        values = {name: read_cell_values(array, rows, columns) for name, array in layers.items()}
        is_usable = values["elevation"] - values["ground"] >= MIN_TALL_HEIGHT_M
        is_usable &= np.isin(self.class_names, ("building", "tree"))
        self._report_usable_points(is_usable)
        adapted = dict(networks)
        for survey_type in networks.keys() & LAYERS_BY_SURVEY_TYPE.keys():
            last_layer = LAYERS_BY_SURVEY_TYPE[survey_type][-1]
            if (is_used := is_usable & np.isfinite(values[last_layer])).any():
                reader = ChunkClassifier(replace(classifier, survey_type=survey_type), layers)
                adapted[survey_type] = networks[survey_type].adapt_to_samples(
                    reader.read_crown_inputs(rows[is_used], columns[is_used]),
                    self.class_names[is_used] == "tree",
                )
        return adapted

    def _report_usable_points(self, is_usable: np.ndarray) -> None:
        condition = f"on cells at least {MIN_TALL_HEIGHT_M:g} m above the ground"
        if not is_usable.any():
            raise UserError(
                t"{Option('train')} needs points of the class building or tree {condition}, and "
                t"{self.location} has none. Check {Option('field')} and {Option('classes')}."
            )
        tree_count = np.count_nonzero(self.class_names[is_usable] == "tree")
        log_note(
            f"Of the {len(is_usable):,} training points, the model learns from the "
            f"{is_usable.sum() - tree_count:,} buildings and {tree_count:,} trees {condition}."
        )
