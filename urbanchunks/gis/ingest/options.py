"""The ingest options for rasters and point clouds."""

from typing import TYPE_CHECKING

from urbanchunks.io.ingest_options import CommonIngestOptions
from urbanchunks.options.base import option_class
from urbanchunks.options.features import SurfaceFeatureOptions
from urbanchunks.options.inputs import SurfaceInputOptions

# The families import numba, which the ingest of a table does not need.
if TYPE_CHECKING:
    from urbanchunks.gis.features.base import FeatureFamily

_RESAMPLING_RADIUS_CELLS = 3


@option_class
class SurfaceOptions(SurfaceFeatureOptions, SurfaceInputOptions, CommonIngestOptions):
    """How to turn rasters and point clouds into samples."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.features:
            _ = self.family  # validates it

    @property
    def checks_overlaps(self) -> bool:
        """Whether overlapping inputs are compared, to find their roles and offsets."""
        return self.overlaps != "accept"

    @property
    def feature_spec(self) -> str:
        """`features`, or the default for a surface."""
        return self.features or "terrain"

    @property
    def family(self) -> type[FeatureFamily]:
        """The feature family of a surface."""
        from urbanchunks.gis.features.registry import get_feature_family

        return get_feature_family(self.feature_spec)

    @property
    def family_argument(self) -> str:
        """What follows the family's name in `features`."""
        return self.feature_spec.partition(":")[2]

    @property
    def step_m(self) -> float | None:
        """`step`, or the feature family's default step."""
        return self.step or self.family.get_default_step_m(self.family_argument)

    def compute_halo_m(self, cell_m: tuple[float, float]) -> float:
        """Return how far from a sample the input can still affect it."""
        from urbanchunks.gis.features.base import FeatureConfig
        from urbanchunks.gis.ingest.ground_filter import GroundFilter

        halo = self.family.from_config(FeatureConfig(cell_m, self.family_argument)).halo_cells
        halo_m = (_RESAMPLING_RADIUS_CELLS + max(halo)) * max(cell_m) + (self.step_m or 0)
        if not self.family.requires_ground:
            return halo_m
        ground = GroundFilter(cell_m)
        return halo_m + (ground.halo_blocks + 1) * ground.block_side_m
