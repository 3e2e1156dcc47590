"""The model that `cover` writes: the networks that tell buildings from trees in one survey."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import msgspec
import numpy as np

from urbanchunks.engine.runtime.memory import MemoryEstimate
from urbanchunks.engine.storage.chunked_array import ChunkedArray, get_fill_value
from urbanchunks.engine.storage.documents import JsonObject, encode_document
from urbanchunks.engine.storage.features import Features
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.engine.storage.label_map import LabelMap, Legend, LegendEntry
from urbanchunks.engine.storage.schemas import check_length
from urbanchunks.engine.storage.source import SampleSource
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.gis.features import colours
from urbanchunks.gis.features.compatibility import check_recipes_compatible
from urbanchunks.gis.features.terrain import TerrainFamily
from urbanchunks.gis.landcover.classifier import CLASS_NAMES, LandcoverClassifier, Scorer
from urbanchunks.gis.landcover.feature_window import MIN_TALL_HEIGHT_M
from urbanchunks.gis.landcover.features import LAYERS_BY_SURVEY_TYPE
from urbanchunks.gis.landcover.linear_scorer import FEATURE_NAMES_BY_SURVEY_TYPE, LinearScorer
from urbanchunks.gis.landcover.network import Network
from urbanchunks.gis.landcover.network_scorer import (
    INPUTS_BY_NETWORK,
    NETWORKS_BY_SURVEY_TYPE,
    build_scorers,
    load_default_networks,
)
from urbanchunks.gis.landcover.passes import (
    LAND_COVER_MEMORY,
    ChunkClassifier,
    SurfaceArrays,
    detect_survey_type,
    sample_chunk_ids,
)
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.results.labelling import label_chunks
from urbanchunks.results.labelling_output import LabellingOutput
from urbanchunks.results.model_schemas import LandCoverSchema
from urbanchunks.results.models.base import Model

if TYPE_CHECKING:
    from urbanchunks.results.training_points import TrainingPoints

_COARSE_CELL_M = 2.5  # a crown is then only a few cells wide
# Elevation steps large enough to hide crown texture, and frequent enough to rule out chance.
_COARSE_HEIGHT_STEP_M = 0.25
_MIN_HEIGHT_STEP_COUNT = 10
_MAX_FOOTPRINT_COVERAGE = 0.95  # so that an obvious building without a footprint is still found


@dataclass(frozen=True, kw_only=True)
class LandCoverModel(Model):
    """Classifies each cell as ground, low, building or tree.

    Attributes
    ----------
    survey : str
        What it reads: a `surface`, a cloud's `depths` too, or its `returns` as well.
    cell_m : float
        The width of the cells that it was made for.
    tree_height_m : float
        The least height of a tree.
    training_points : tuple of (x, y) pairs
        The labelled points that it was adapted to, in the map's CRS.
    had_footprints : bool
        Whether its first map also used building footprints, which a model does not store.
    """

    survey: str
    cell_m: float
    networks: Mapping[str, Network]
    linear_scorer: LinearScorer | None = None  # of a model with format version 2
    tree_height_m: float = MIN_TALL_HEIGHT_M
    training_points: tuple[tuple[float, float], ...] = ()
    had_footprints: bool = False
    # These two apply to one grid, and are not stored.
    footprint_mask: ChunkedArray | None = None
    footprint_coverage: float = 0.0  # the fraction of the detected building cells in the mask

    @property
    def title(self) -> str:
        """The method's display name."""
        return "Land cover"

    @property
    def reads_features(self) -> bool:
        """False: the model reads a store's layers."""
        return False

    @classmethod
    def from_source(cls, source: SampleSource, tree_height_m: float) -> Self:
        """Return the default model for the survey type and the cell size of `source`."""
        grid, layers = get_surface_arrays(source)
        survey = detect_survey_type(layers)
        return cls(
            method="cover",
            features=_build_terrain_features(source, layers),
            legend=_build_legend(tree_height_m),
            survey=survey,
            cell_m=grid.cell_m[1],
            networks={n: load_default_networks()[n] for n in NETWORKS_BY_SURVEY_TYPE[survey]},
            tree_height_m=tree_height_m,
        )

    def adapt_to_points(self, source: SampleSource, points: TrainingPoints) -> Self:
        """Return this model, adapted to labelled points on `source`."""
        return replace(
            self,
            networks=points.adapt_networks(self.networks, self._build_chunk_classifier(source)),
            training_points=tuple((x, y) for x, y in points.coordinates.tolist()),
        )

    def add_footprints(self, source: SampleSource, mask: ChunkedArray) -> Self:
        """Return this model, for labelling `source` with the buildings in `mask`."""
        coverage = self._build_chunk_classifier(source).measure_coverage(mask)
        return replace(self, had_footprints=True, footprint_mask=mask, footprint_coverage=coverage)

    def describe_corrections(self) -> list[str]:
        """Return a sentence for each correction that the model stores."""
        corrections = []
        if self.training_points:
            corrections.append(
                "The model was adapted to the buildings and trees among "
                f"{len(self.training_points):,} labelled points."
            )
        if self.tree_height_m != MIN_TALL_HEIGHT_M:
            corrections.append(
                f"Trees are at least {self.tree_height_m:g} m tall, "
                f"instead of {MIN_TALL_HEIGHT_M:g} m."
            )
        return corrections

    def validate_source(self, source: SampleSource, *, writes_memberships: bool) -> None:
        """Raise UserError if `source` has a different survey kind or cell size."""
        if writes_memberships:
            raise UserError(
                t"{Option('memberships', True)} needs a fuzzy model, and this one is from `cover`."
            )
        grid, layers = get_surface_arrays(source)
        advice = "Run `urbanchunks cover` on it instead"
        if missing_layers := [
            name for name in LAYERS_BY_SURVEY_TYPE[self.survey] if name not in layers
        ]:
            raise UserError(
                f"The model needs a point cloud's {missing_layers[-1]}, "
                f"which {source.display_name} "
                f"does not have. {advice}."
            )
        if not math.isclose(grid.cell_m[1], self.cell_m, rel_tol=0.01):
            raise UserError(
                t"The model is for {self.cell_m:g} m cells, and {source.display_name} has "
                t"{grid.cell_m[1]:g} m. {advice}, or ingest with "
                t"{Option('resolution', self.cell_m)}."
            )
        check_recipes_compatible(
            self.features.recipe,
            _build_terrain_features(source, layers).recipe,
            source.display_name,
        )

    def estimate_memory(self, source: SampleSource, *, writes_memberships: bool) -> MemoryEstimate:
        """Return the estimated memory use of labelling."""
        return LAND_COVER_MEMORY

    def label_source(
        self, source: SampleSource, output_location: str, *, writes_memberships: bool
    ) -> LabellingOutput:
        """Write each cell's class, and its height above ground in decimetres."""
        self._log_unused_inputs(source)
        grid, layers = get_surface_arrays(source)
        cells = layers["elevation"]
        labels, height = (
            ChunkedArray(
                f"{output_location}/{name}",
                cells.shape,
                cells.chunks,
                dtype,
                fill_value=get_fill_value(dtype),
            )
            for name, dtype in (("labels", "|u1"), ("height", "<u2"))
        )
        layout = LabelMap(labels, grid, self.legend, layers={"height": height})
        task = self._build_chunk_classifier(source).classify_chunk
        return label_chunks("label-cover", layout, cells.chunk_indices, task)

    def _log_unused_inputs(self, source: SampleSource) -> None:
        if layer_names := list(source.features.recipe.layers):
            log_note(
                t"Land cover uses only heights and return counts, so it does not use "
                t"{Option('layer')} {format_names(layer_names)}. To classify with those, run "
                t"`urbanchunks cluster` and `urbanchunks label`.",
                logging.WARNING,
            )
        if self.had_footprints and not self.footprint_mask:
            log_note(
                t"The model's first map used {Option('buildings')}, but a model does not store "
                t"footprints, so this map has none. To use them, run `urbanchunks cover`.",
                logging.WARNING,
            )

    def _build_chunk_classifier(self, source: SampleSource) -> ChunkClassifier:
        grid, layers = get_surface_arrays(source)
        # By Bayes' rule, since a crown is outside the footprints, and a roof is with 1 - coverage.
        crown_prior = -math.log1p(-min(self.footprint_coverage, _MAX_FOOTPRINT_COVERAGE))
        networks = self.networks or load_default_networks()
        scorers = dict[str, Scorer](build_scorers(networks, self.tree_height_m, crown_prior))
        if self.linear_scorer:
            scorers[self.survey] = self.linear_scorer
        classifier = LandcoverClassifier(grid, self.survey, scorers, self.tree_height_m)
        return ChunkClassifier(classifier, layers, self.footprint_mask)

    def encode_parameters(self) -> JsonObject:
        """Return the classifier's parameters."""
        is_default_height = self.tree_height_m == MIN_TALL_HEIGHT_M
        schema = LandCoverSchema(
            survey_kind=self.survey,
            cell_m=self.cell_m,
            networks=dict(self.networks),
            tree_height_m=None if is_default_height else self.tree_height_m,
            training_points=self.training_points,
            had_footprints=self.had_footprints,
            **(vars(self.linear_scorer) if self.linear_scorer else {}),
        )
        return encode_document(schema)

    @classmethod
    def from_json(cls, document: JsonObject, store_features: Features, legend: Legend) -> Self:
        """Read the classifier's parameters. Raise ValueError if they are invalid."""
        schema = msgspec.convert(document, LandCoverSchema)
        if schema.survey_kind not in LAYERS_BY_SURVEY_TYPE:
            raise ValueError(f"`survey` has the unknown value {schema.survey_kind!r}")
        tree_height_m = schema.tree_height_m or MIN_TALL_HEIGHT_M
        legend = legend or _build_legend(tree_height_m)
        check_length("legend", len(legend), len(CLASS_NAMES))
        is_linear = schema.weights is not None
        return cls(
            method="cover",
            features=store_features,
            legend=legend,
            survey=schema.survey_kind,
            cell_m=schema.cell_m,
            networks={} if is_linear else _select_networks(schema),
            linear_scorer=_build_linear_scorer(schema) if is_linear else None,
            tree_height_m=tree_height_m,
            training_points=schema.training_points,
            had_footprints=schema.had_footprints,
        )


def _select_networks(schema: LandCoverSchema) -> dict[str, Network]:
    names = NETWORKS_BY_SURVEY_TYPE[schema.survey_kind]
    for name in names:
        if name not in schema.networks:
            raise ValueError(f"`networks` is missing the required key `{name}`")
        if schema.networks[name].input_names != INPUTS_BY_NETWORK[name]:
            raise ValueError(f"`networks.{name}` has unknown `inputs`")
    return {name: schema.networks[name] for name in names}


def _build_linear_scorer(schema: LandCoverSchema) -> LinearScorer:
    names, weights = FEATURE_NAMES_BY_SURVEY_TYPE[schema.survey_kind], schema.weights or {}
    if missing := set(names) - weights.keys():
        raise ValueError(f"`weights` is missing the required key `{min(missing)}`")
    if schema.threshold is None or schema.centres is None:
        raise ValueError("`weights` requires `threshold` and `centres`")
    return LinearScorer({name: weights[name] for name in names}, schema.threshold, schema.centres)


def _build_legend(tree_height_m: float) -> Legend:
    low_description = f"plants and objects under {MIN_TALL_HEIGHT_M:g} m"
    if tree_height_m != MIN_TALL_HEIGHT_M:
        low_description = f"plants under {tree_height_m:g} m, objects under {MIN_TALL_HEIGHT_M:g} m"
    descriptions = ("open ground", low_description, "buildings", "trees")
    class_colours = (colours.GROUND, colours.LOW_OBJECT, colours.BUILDING, colours.TREE)
    return tuple(map(LegendEntry, descriptions, class_colours, CLASS_NAMES, strict=True))


def get_surface_arrays(source: SampleSource) -> tuple[Grid, SurfaceArrays]:
    """Return the grid and layers of `source`, which must have elevation and ground."""
    if not (source.grid and source.store and {"elevation", "ground"} <= source.store.arrays.keys()):
        raise UserError(
            t"Land cover needs a surface and its ground, which {source.display_name} does not "
            t"hold. Ingest height rasters or point clouds with {Option('features', 'terrain')}."
        )
    cell_m, full_m = source.grid.cell_m[1], source.features.recipe.resolution_m
    if full_m and cell_m > 1.5 * full_m:  # a step is two cells or more
        raise UserError(
            t"{source.display_name} was made with {Option('step')}, so it has only one cell in "
            t"every {cell_m:g} m, and roofs would look as rough as trees. Ingest without "
            t"{Option('step')}."
        )
    arrays = source.store.arrays
    return source.grid, {
        name: arrays[name] for name in LAYERS_BY_SURVEY_TYPE["returns"] if name in arrays
    }


def iter_surface_warnings(model: LandCoverModel, source: SampleSource) -> Iterator[str]:
    """Yield the properties of `source` that make trees hard to distinguish from roofs."""
    if model.survey == "returns":
        return
    if model.cell_m > _COARSE_CELL_M:
        yield f"{model.cell_m:g} m cells"
    cells = get_surface_arrays(source)[1]["elevation"]
    chunk_ids = sample_chunk_ids(cells)
    heights = np.unique(
        cells.read_window(
            cells.get_chunk_window(cells.get_chunk_index(chunk_ids[len(chunk_ids) // 2]))
        )
    )
    steps_m = np.diff(heights[np.isfinite(heights)])
    if len(steps_m) >= _MIN_HEIGHT_STEP_COUNT and steps_m.min() >= _COARSE_HEIGHT_STEP_M:
        yield f"heights rounded to {steps_m.min():.2g} m"


def _build_terrain_features(source: SampleSource, layers: SurfaceArrays) -> Features:
    """Return the cheapest features that include a ground layer, for `predict` to ingest."""
    family = TerrainFamily((1, 1), "multiple_returns" in layers)
    recipe = replace(
        source.features.recipe, features=family.name, revision=family.revision, layers={}
    )
    return Features(family.feature_names, family.scale_factors, recipe)
