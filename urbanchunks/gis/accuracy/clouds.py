"""Classified point clouds as reference data. A cell takes its highest point's class."""

from dataclasses import dataclass

from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.gis.accuracy.class_codes import get_las_class_name
from urbanchunks.gis.accuracy.reference_data import CodeLabelCounts, ReferenceData
from urbanchunks.gis.highest_points import (
    CLASS_CODE_COUNT,
    NO_POINT,
    TASK_BYTES,
    rasterise_highest_points,
)
from urbanchunks.gis.readers.georeferenced_clouds import GeoreferencedCloud


@dataclass(frozen=True, kw_only=True)
class CloudReferenceData(ReferenceData):
    """Clouds whose points have LAS class codes."""

    clouds: list[GeoreferencedCloud]

    @property
    def worker_locations(self) -> list[str]:
        """The locations that remote workers must be able to read."""
        return [self.clouds[0].cloud.file.location]

    def estimate_memory(self) -> MemoryEstimate:
        """Return the memory that `cross_tabulate` takes."""
        return self._estimate_counting_memory(TASK_BYTES, CLASS_CODE_COUNT, 20 * MB)

    def get_class_name(self, code: int) -> str | None:
        """Return the standard name of `code`, spelled as in the legend if it is there."""
        return get_las_class_name(code, self.label_map.legend)

    def count_samples(self, executor: Executor) -> CodeLabelCounts:
        """Count the cells by their highest point's code, and their label."""
        labels = self.label_map.labels
        counts = CodeLabelCounts()
        with rasterise_highest_points(self.clouds, self.grid, labels.chunks, executor) as highest:
            for window in map(highest.get_chunk_window, highest.chunk_indices):
                points = highest.read_window(window)
                has_point = points != NO_POINT
                counts += CodeLabelCounts.from_pairs(
                    labels.read_window(window)[has_point],
                    points[has_point] % CLASS_CODE_COUNT,
                    self.k,
                )
        return counts
