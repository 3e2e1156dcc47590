"""The base class of fitted models."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from urbanchunks.engine.runtime.memory import MemoryEstimate
from urbanchunks.engine.storage.documents import JsonObject, encode_document
from urbanchunks.engine.storage.features import Features
from urbanchunks.engine.storage.label_map import Legend
from urbanchunks.engine.storage.source import SampleSource
from urbanchunks.engine.storage.versions import build_format_header
from urbanchunks.errors import UserError
from urbanchunks.public_api import redact_exceptions
from urbanchunks.results.labelling_output import LabellingOutput
from urbanchunks.results.model_schemas import ModelSchema

if TYPE_CHECKING:
    import dask.array
    import pandas
    import xarray

type PredictedLabels = NDArray[np.int32] | xarray.DataArray | dask.array.Array | pandas.Series


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    """A fitted model. `registry` lists its kinds."""

    method: str
    features: Features  # of the store that it was fitted to
    legend: Legend = ()  # empty until the clusters have been described

    @property
    @abstractmethod
    def title(self) -> str:
        """The method's display name."""

    @property
    def original_model(self) -> Model:
        """The model that was fitted, before `urbanchunks.label` named its labels."""
        return self

    @property
    def reads_features(self) -> bool:
        """Whether the model reads a store's features rather than its layers."""
        return True

    def get_class_index(self, label: int) -> int:
        """Return the class index of the original model's `label`."""
        return label

    def get_class_aliases(self) -> dict[str, str]:
        """Return the current name of each class that `urbanchunks.label` renamed or merged.

        The keys are the former names, normalised.
        """
        return {}

    def describe_corrections(self) -> list[str]:
        """Return a sentence for each of the user's corrections that the model stores."""
        return []

    @property
    def m(self) -> float | None:
        """The fuzziness, for the methods that have one."""
        return None

    @redact_exceptions
    def predict(self, data: object) -> PredictedLabels:
        """Return the label of each row or cell, or -1 where missing values leave it none.

        Parameters
        ----------
        data : DataFrame, array of shape (rows, features), or xarray
            Columns are found by name, and prepared as the model's own were. An xarray needs a
            `feature` dimension, as `open_store` gives. dask's arrays and frames work too.
            A model of joined tables also takes a list of those tables.

        Returns
        -------
        labels : int32 array of shape (rows,), or an xarray without `feature`
            Lazy if `data` is an xarray or a dask array. If the model groups raw rows, a pandas
            Series with the label of each group, indexed by its keys.

        Examples
        --------
        >>> import pandas as pd, urbanchunks
        >>> result = urbanchunks.cluster(pd.DataFrame({"noise": [50.0, 52, 70, 72]}), k=2)
        >>> result.model.predict(pd.DataFrame({"site": ["A", "B"], "noise": [75, 40]})).tolist()
        [1, 0]
        """
        from urbanchunks.results.models.in_memory import predict_labels

        return predict_labels(data, self.features, self.label_rows)

    def label_rows(self, rows: NDArray[np.floating]) -> NDArray[np.int32]:
        """Return the int32 label, or -1, of each row of features."""
        raise UserError(
            "This model labels whole maps. Use urbanchunks.predict on a store or tiles."
        )

    @abstractmethod
    def validate_source(self, source: SampleSource, *, writes_memberships: bool) -> None:
        """Raise UserError if the model cannot label `source` or provide the memberships."""

    @abstractmethod
    def estimate_memory(self, source: SampleSource, *, writes_memberships: bool) -> MemoryEstimate:
        """Return the estimated memory use of labelling `source`."""

    @abstractmethod
    def label_source(
        self, source: SampleSource, output_location: str, *, writes_memberships: bool
    ) -> LabellingOutput:
        """Write the labels of `source` as arrays in the directory `output_location`."""

    @abstractmethod
    def encode_parameters(self) -> JsonObject:
        """Return the keys of `model.json` that are specific to the method."""

    def to_json(self) -> JsonObject:
        """Return the contents of `model.json`."""
        legend = [entry.to_schema() for entry in self.original_model.legend]
        return (
            build_format_header("model")
            | encode_document(ModelSchema(self.method, legend))
            | self.features.to_json()
            | self.encode_parameters()
        )
