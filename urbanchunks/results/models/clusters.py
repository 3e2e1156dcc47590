"""The model that `cluster` fits: a method's parameters, over a store's features."""

from dataclasses import dataclass, replace
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from urbanchunks.engine.clustering.memory_estimates import estimate_clustering_memory
from urbanchunks.engine.clustering.methods.registry import METHODS
from urbanchunks.engine.clustering.parameters import ModelParameters
from urbanchunks.engine.clustering.passes import check_finite_objective
from urbanchunks.engine.clustering.preparation import make_row_assigner
from urbanchunks.engine.data.source_samples import open_samples
from urbanchunks.engine.runtime.memory import MemoryEstimate
from urbanchunks.engine.storage.documents import JsonObject
from urbanchunks.engine.storage.features import Features, Recipe
from urbanchunks.engine.storage.label_map import Legend
from urbanchunks.engine.storage.row_reader import get_working_dtype
from urbanchunks.engine.storage.schemas import check_length
from urbanchunks.engine.storage.source import SampleSource
from urbanchunks.errors import UserError
from urbanchunks.gis.features.compatibility import check_features_match
from urbanchunks.messages import Option
from urbanchunks.results import legend
from urbanchunks.results.labelling import label_samples
from urbanchunks.results.labelling_output import LabellingOutput
from urbanchunks.results.model_schemas import CentresSchema, MixtureSchema
from urbanchunks.results.models.base import Model
from urbanchunks.results.original_units import OriginalUnitProfiler


@dataclass(frozen=True, kw_only=True)
class ClusterModel(Model):
    """Labels each sample by its features."""

    parameters: ModelParameters

    @property
    def title(self) -> str:
        """The method's display name."""
        return METHODS[self.method].title

    @property
    def centres(self) -> NDArray[np.float64]:
        """(k, features), in the features' units."""
        return self.parameters.centres

    @property
    def k(self) -> int:
        """The number of clusters."""
        return self.parameters.k

    @property
    def m(self) -> float | None:
        """The fuzziness, for the methods that have one."""
        return self.parameters.fuzziness

    def validate_source(self, source: SampleSource, *, writes_memberships: bool) -> None:
        """Raise UserError if the features of `source` differ, or memberships are unavailable."""
        if writes_memberships and not METHODS[self.method].has_memberships:
            raise UserError(
                t"{Option('memberships', True)} needs a model that has them, "
                t"and this is {self.title}."
            )
        check_features_match(self.features, source.features, source.display_name)

    def estimate_memory(self, source: SampleSource, *, writes_memberships: bool) -> MemoryEstimate:
        """Return the estimated memory use of labelling `source`."""
        return estimate_clustering_memory(
            source,
            METHODS[self.method],
            self.k,
            with_memberships=writes_memberships,
            is_fitting=False,
        )

    def label_source(
        self, source: SampleSource, output_location: str, *, writes_memberships: bool
    ) -> LabellingOutput:
        """Label every sample. If the model has no legend, build one from these samples."""
        features, samples = self.features, open_samples(source)
        profiler = OriginalUnitProfiler.from_source(source, features.preprocessing, self.centres)
        if METHODS[self.method].transform_samples(samples) is not samples:
            # The centres are not in the features' units, so no family can describe them.
            profiler = profiler if features.recipe.smoothing_weight else None
            features = replace(features, recipe=Recipe())
        labelling_output = label_samples(
            source,
            self.parameters,
            self.features,
            output_location,
            profiler=profiler,
            has_memberships=METHODS[self.method].has_memberships,
            writes_memberships=writes_memberships,
        )
        if self.features.recipe.smoothing_weight:  # descriptions are of unblended values too
            labelling_output = replace(labelling_output, quality=labelling_output.profiles)
        entries = self.legend or legend.build_legend(
            features, self.centres, labelling_output, source
        )
        return replace(
            labelling_output, label_map=replace(labelling_output.label_map, legend=entries)
        )

    def label_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the int32 label, or -1, of each row of features."""
        assign = make_row_assigner(
            self.parameters, self.features, self.features, get_working_dtype(rows.dtype)
        )
        assignment = assign(rows, labels=True)
        check_finite_objective(assignment.statistics)
        return assignment.labels

    def encode_parameters(self) -> JsonObject:
        """Return the method's parameters."""
        return self.parameters.to_json()

    @classmethod
    def from_json(
        cls, document: JsonObject, method: str, features: Features, legend: Legend
    ) -> Self:
        """Read the method's parameters. Raise ValueError if they do not match the other keys."""
        if method not in METHODS:
            raise ValueError(f"`method` has the unknown value {method!r}")
        schema = msgspec.convert(document, MixtureSchema if method == "gmm" else CentresSchema)
        schema.check_shapes(len(features.names))
        if legend:
            check_length("legend", len(legend), len(schema.centres))
        parameters = METHODS[method].parameters_class.from_json(document)
        if not np.isfinite(parameters.centres * features.scale).all():
            raise ValueError("the product of `centres` and `scale` must be finite")
        return cls(method=method, features=features, legend=legend, parameters=parameters)
