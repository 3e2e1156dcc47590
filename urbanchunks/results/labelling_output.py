"""The output of a labelling pass: a label map and its statistics."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from urbanchunks.engine.clustering.metrics import ClusterMetrics
from urbanchunks.engine.storage.chunked_array import ChunkIndex
from urbanchunks.engine.storage.label_map import LabelMap


class PreviewRows(NamedTuple):
    """A few samples of one chunk, for the report's 2-D view."""

    values: np.ndarray  # (rows, features)
    labels: np.ndarray  # (rows,)


@dataclass(frozen=True)
class LabellingOutput:
    """A label map whose chunks are written."""

    label_map: LabelMap
    cluster_sizes: np.ndarray  # (k,) samples with each label
    objective: float | None = None
    quality: ClusterMetrics | None = None  # the features' means and spreads, and the indices
    # For each chunk, the largest membership of the cells in the uncertainty preview.
    max_memberships: dict[ChunkIndex, np.ndarray] = field(default_factory=dict)
    preview_rows: list[PreviewRows] = field(default_factory=list)  # empty for a grid
    # `quality` with means and spreads in the columns' original units, if the fit saw others.
    original_profiles: ClusterMetrics | None = None

    @property
    def profiles(self) -> ClusterMetrics | None:
        """The means and spreads that are shown to users."""
        return self.original_profiles or self.quality
