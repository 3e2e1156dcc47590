"""The ingest options for tables and matrices."""

from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.io.ingest_options import CommonIngestOptions
from urbanchunks.options.base import option_class
from urbanchunks.options.features import TableFeatureOptions
from urbanchunks.options.inputs import TableInputOptions


@option_class
class TableOptions(TableFeatureOptions, TableInputOptions, CommonIngestOptions):
    """How to turn tables and matrices into samples."""

    @property
    def model_preprocessing(self) -> Preprocessing | None:
        """The preprocessing of the model's training rows."""
        return self.model_features.preprocessing if self.model_features else None

    @property
    def is_join(self) -> bool:
        """Whether these options or the model give the keys of a join."""
        model = self.model_preprocessing
        return bool(self.join or (model and model.join_keys))
