"""The classified point clouds that train the networks, and the reference class of each point."""

from dataclasses import dataclass
from pathlib import Path

import laspy
import numpy as np
from scipy.spatial import KDTree

from urbanchunks.gis.landcover.feature_window import MIN_TALL_HEIGHT_M

CLASS_NAMES = ("open", "building", "tree")
OPEN, BUILDING, TREE, UNKNOWN = 0, 1, 2, -1
CREDIT = (
    "Fitted to IGN Lidar HD (Etalab 2.0), AHN (CC0), LiDAR-PNOA 2018 (CC BY 4.0 scne.es) and "
    "NEON (CC0)."
)
LAS_FIELDS = {"x": "f8", "y": "f8", "z": "f8", "return_number": "u1", "number_of_returns": "u1"}
POINT_DTYPE = np.dtype(
    [*LAS_FIELDS.items(), ("ground", "f4"), ("pulse", "i4"), ("reference", "i1")]
)
_GROUND_CODE, _BUILDING_CODE, _WATER_CODE = 2, 6, 9
_NOISE_CODES = (7, 12, 18, 65, 66)  # noise, overlap, artefacts and virtual points


@dataclass(frozen=True)
class Site:
    """A directory of classified clouds."""

    name: str
    group: str  # related sites, which cross-validation holds out together
    cell_m: float = 1.0  # the smallest evaluated cell size that its point density supports
    vegetation_codes: tuple[int, ...] = (3, 4, 5)
    has_buildings: bool = True
    is_forest: bool = False
    has_separate_plots: bool = False  # whether each file is ingested by itself

    def read_plots(self, clouds_directory: Path) -> list[np.ndarray]:
        """Return the points of each contiguous plot, as arrays of `POINT_DTYPE`."""
        paths = sorted((clouds_directory / self.name).glob("*.laz"))
        plots = [[path] for path in paths] if self.has_separate_plots else [paths]
        return [self._read_points(plot_paths) for plot_paths in plots]

    def _read_points(self, paths: list[Path]) -> np.ndarray:
        clouds = [laspy.read(path) for path in paths]
        codes = np.concatenate([cloud.classification for cloud in clouds])
        points = np.zeros(len(codes), POINT_DTYPE)
        for name in LAS_FIELDS:
            points[name] = np.concatenate([cloud[name] for cloud in clouds])
        times = np.concatenate([cloud.gps_time for cloud in clouds])
        pulse_keys = np.where(points["number_of_returns"] > 1, times, -np.arange(len(times)))
        points["pulse"] = np.unique(pulse_keys, return_inverse=True)[1]
        xy, is_ground = np.column_stack([points["x"], points["y"]]), codes == _GROUND_CODE
        points["ground"] = points["z"][is_ground][KDTree(xy[is_ground]).query(xy)[1]]
        is_low = points["z"] - points["ground"] < MIN_TALL_HEIGHT_M
        points["reference"] = np.select(
            [
                codes == _BUILDING_CODE,
                is_low | (codes == _WATER_CODE),
                np.isin(codes, self.vegetation_codes),
            ],
            [BUILDING, OPEN, TREE],
            UNKNOWN,
        )
        return points[~np.isin(codes, _NOISE_CODES)]


SITES = (
    Site("montpellier", "montpellier"),
    Site("seville", "seville"),
    Site("delft", "netherlands", vegetation_codes=(1,)),
    Site("amsterdam", "netherlands", vegetation_codes=(1,)),
    Site("amsterdam-2463", "netherlands", vegetation_codes=(1,)),
    Site("amsterdam-2496", "netherlands", vegetation_codes=(1,)),
    Site("breton-town", "brittany", cell_m=2),
    Site("breton-villages", "brittany", cell_m=2),
    Site("alpine-village", "rural france"),
    Site("farm-building", "rural france"),
    Site("river-bridge", "rural france", has_buildings=False),
    Site("riverside-wood", "rural france", has_buildings=False, is_forest=True),
    Site("corsican-cliff", "rural france", has_buildings=False),
    Site("forest", "brittany", cell_m=5, has_buildings=False, is_forest=True),
    Site(
        "maryland-forest",
        "eastern usa",
        has_buildings=False,
        is_forest=True,
        has_separate_plots=True,
    ),
    Site(
        "sierra-slopes", "western usa", has_buildings=False, is_forest=True, has_separate_plots=True
    ),
    Site(
        "cascades-slopes",
        "western usa",
        has_buildings=False,
        is_forest=True,
        has_separate_plots=True,
    ),
)
