"""Adjusted class areas within zones, each estimated from the points that it contains."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import shapely

from urbanchunks.gis.accuracy.area_estimates import MIN_POINTS, StratifiedEstimate
from urbanchunks.gis.accuracy.assessment import WeightedAccuracy
from urbanchunks.gis.export.zonal_statistics import ZoneAreas
from urbanchunks.io.class_names import reserve_unique_name


@dataclass(frozen=True)
class ZoneEstimates:
    """The estimates of some zones. They are NaN for a zone with fewer than `MIN_POINTS` points."""

    class_names: list[str]
    point_counts: np.ndarray  # (zone,)
    total_m2: np.ndarray  # (zone,): the mapped part
    mapped_fraction: np.ndarray  # (zone,): of the whole zone
    mapped_m2: np.ndarray  # (zone, class)
    area_m2: np.ndarray  # (zone, class)
    area_ci95_m2: np.ndarray  # (zone, class)

    def compute_fractions(self, areas_m2: np.ndarray) -> np.ndarray:
        """Return (zone, class) areas as fractions of each zone's mapped part."""
        with np.errstate(invalid="ignore"):
            return np.asarray(areas_m2 / self.total_m2[:, None])

    def to_json(self, zone_names: np.ndarray) -> list[dict[str, object]]:
        """Return an entry for each zone that has estimates."""
        keys = "mapped_m2", "area_m2", "area_ci95_m2"
        return [
            {
                "zone": zone_names[zone],
                "points": int(self.point_counts[zone]),
                "mapped_m2": float(self.total_m2[zone]),
                "mapped_share": float(self.mapped_fraction[zone]),
                "classes": {
                    name: {key: getattr(self, key)[zone, index].item() for key in keys}
                    for index, name in enumerate(self.class_names)
                },
            }
            for zone in np.flatnonzero(self.point_counts >= MIN_POINTS)
        ]


class ZoneEstimator:
    """Assigns each point to the zones that contain its cell's centre."""

    def __init__(self, accuracy: WeightedAccuracy) -> None:
        self._points, self._matrix = accuracy.points, accuracy.matrix
        self._tree = shapely.STRtree(shapely.points(self._points.cell_centres))

    def estimate_areas(self, zones: ZoneAreas) -> ZoneEstimates:
        """Return the estimates for `zones`."""
        is_match, label_m2 = self._matrix.is_match, zones.class_area_m2
        zone_indices, point_indices = self._tree.query(zones.geometries, "intersects")
        counts = np.bincount(zone_indices, minlength=len(label_m2))
        stops = np.cumsum(counts)
        intervals = np.full((2, len(label_m2), is_match.shape[1]), np.nan)
        for zone in np.flatnonzero(counts >= MIN_POINTS):
            indices = point_indices[stops[zone] - counts[zone] : stops[zone]]
            intervals[:, zone] = StratifiedEstimate.from_points(
                self._points.select_points(indices), label_m2[zone], is_match, is_small=True
            ).estimate_class_areas()
        return ZoneEstimates(
            self._matrix.class_names,
            counts,
            label_m2.sum(axis=1),
            zones.mapped_fraction,
            label_m2 @ is_match,
            *intervals,
        )

    def append_columns(self, table: pa.Table, zones: ZoneAreas) -> pa.Table:
        """Return the rows of `zones.csv` for `zones`, with their estimates."""
        estimates = self.estimate_areas(zones)
        statistics = {
            "adjusted_m2": estimates.area_m2,
            "ci95_m2": estimates.area_ci95_m2,
            "adjusted_share": estimates.compute_fractions(estimates.area_m2),
            "ci95_share": estimates.compute_fractions(estimates.area_ci95_m2),
        }
        columns = {"points": estimates.point_counts} | {
            f"{name}_{statistic}": values[:, index]
            for index, name in enumerate(estimates.class_names)
            for statistic, values in statistics.items()
        }
        used_names = {name.casefold() for name in table.column_names}
        for name, values in columns.items():
            table = table.append_column(
                reserve_unique_name(name, used_names, "assess_"),
                pa.array(values, mask=np.isnan(values)),
            )
        return table
