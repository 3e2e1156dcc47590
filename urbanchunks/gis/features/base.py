"""The base class of feature families, which compute per-cell features from named layers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from urbanchunks.engine.kernels.jit import Kernel
from urbanchunks.engine.limits import CHUNK_BYTES
from urbanchunks.engine.storage.encoding import Packing
from urbanchunks.errors import UserError
from urbanchunks.messages import Option

Array = np.ndarray
LayerArrays = Mapping[str, Array]  # float32 (row, column) by name. NaN is missing.
RowColumnPair = tuple[int, int]  # rows, columns


@dataclass(frozen=True)
class FeatureConfig:
    """A family's configuration: the input's cell size and layers, and the user's options."""

    cell_m: tuple[float, float]  # height, width
    argument: str = ""  # what follows the colon in `--features`
    layer_names: tuple[str, ...] = ()  # the layers available in the input
    columns: tuple[str, ...] = ()  # as in `--columns`


@dataclass(frozen=True)
class CentreProfile:
    """The centre and mean height of one cluster."""

    centre: Mapping[str, float]  # by feature name, in the features' units
    mean_height_m: float | None = None  # its cells' mean height above ground, where that is known


class ClusterDescription(NamedTuple):
    """A cluster's description, and its colour if its type implies one."""

    text: str
    colour: str | None = None


class FeatureFamily(ABC):
    """A family, set up for one grid. It is sent to workers, so make it a frozen dataclass."""

    name: ClassVar[str]
    usage: ClassVar[str]  # as `--features` spells it
    # The input is a surface, whose layers the store keeps.
    is_elevation_based: ClassVar[bool] = True
    requires_ground: ClassVar[bool] = False  # it reads the layer `ground`
    is_resolution_dependent: ClassVar[bool] = False  # whether the features depend on the cell size
    revision: ClassVar[int] = 0  # incremented when the features' definitions change
    has_row_samples: ClassVar[bool] = False  # a sample is a whole row of the grid, not a cell
    selectable_features: ClassVar[
        tuple[str, ...]
    ] = ()  # the features that `--columns` may pick among
    # The title and x axis of the report's feature chart, if all the features have one unit.
    profile_axis_labels: ClassVar[tuple[str, str] | None] = None
    footnote: ClassVar[str] = ""  # the report's note on the features
    # The number of float32 arrays of a window's size that `compute_features` holds.
    working_array_count: ClassVar[int] = 2
    task_bytes: ClassVar[int] = 5 * CHUNK_BYTES  # measured task memory, plus a margin
    packing: ClassVar[Packing | None] = None  # if set, `compute_features` returns packed values
    kernels: ClassVar[tuple[Kernel, ...]] = ()  # to compile in advance, in order of first use

    @classmethod
    def validate_argument(cls, argument: str) -> None:
        """Reject a bad argument, before any data is read."""
        if argument:
            raise UserError(
                t"{Option('features', cls.name)} takes no size, but was given {argument!r}."
            )

    @classmethod
    @abstractmethod
    def from_config(cls, config: FeatureConfig) -> Self:
        """Return the family for this input."""

    @classmethod
    def get_default_step_m(cls, argument: str) -> float | None:
        """Return the default `--step`, if it is not every cell."""
        return None

    @property
    @abstractmethod
    def feature_names(self) -> list[str]:
        """The features, in order."""

    @property
    def scale_factors(self) -> list[float] | None:
        """The factor for each feature's distances, or None to standardise them."""
        return [1.0] * len(self.feature_names)

    @property
    @abstractmethod
    def required_layers(self) -> list[str]:
        """The layers that `compute_features` reads."""

    @property
    def halo_cells(self) -> RowColumnPair:
        """The rows and columns around a cell that its features depend on."""
        return 0, 0

    @abstractmethod
    def compute_features(self, layers: LayerArrays, stride: RowColumnPair) -> Array:
        """Return float32 (feature, y, x) for every `stride`th cell inside the halo."""

    @classmethod
    def describe_cluster(cls, profile: CentreProfile) -> ClusterDescription | None:
        """Describe a cluster, or return None to describe it by its most distinctive features.

        Read the centre by name: `--columns` may have left features out, and `--layer` added some.
        """
        return None
