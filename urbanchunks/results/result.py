"""A finished result directory."""

import html
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.documents import JsonObject
from urbanchunks.engine.storage.label_map import LabelMap, read_run
from urbanchunks.engine.storage.output_kinds import RESULT
from urbanchunks.engine.storage.store import Store
from urbanchunks.engine.storage.xarray_dataset import open_dataset
from urbanchunks.errors import UserError
from urbanchunks.redaction import redact
from urbanchunks.results.models.base import Model
from urbanchunks.results.models.registry import load_model
from urbanchunks.results.run import StoredRun, get_default_title, validate_run

if TYPE_CHECKING:
    import xarray


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(StoredRun):
    """A result directory written by `cluster`, `predict`, `cover`, `change` or `label`.

    Every key of its `run.json` except `files` is an attribute, such as `objective` and `quality`.

    Attributes
    ----------
    location : str
        The result directory.
    model : Model or None
        What labels other data in the same way, with `centres` of shape (k, features).
    labels : xarray.DataArray of shape (y, x) or (sample,)
        Lazy, with any coordinates and CRS. NaN is missing.
    memberships : xarray.DataArray of shape (cluster, y, x) or (sample, cluster), or None
        Lazy, if the run was asked for them.
    label_map : LabelMap
        The labels' chunks, their grid and their legend.

    Examples
    --------
    >>> import numpy as np, urbanchunks
    >>> np.save("x.npy", np.array([[0.0], [1.0], [10.0], [11.0]]))
    >>> _ = urbanchunks.cluster("x.npy", "clusters", k=2)
    >>> result = urbanchunks.Result.open("clusters")
    >>> result.objective, result.labels.values.tolist()
    (1.0, [0.0, 0.0, 1.0, 1.0])
    """

    location: str
    model: Model | None

    @classmethod
    def open(cls, path: filesystem.Location) -> Result:
        """Read a result directory.

        Parameters
        ----------
        path : path or URL

        Returns
        -------
        Result
        """
        location = filesystem.resolve_location(path)
        run = validate_run(read_run(location), f"{location}/{RESULT.metadata_file}")
        model = load_model(location) if "model.json" in run["entries"] else None
        return cls(location=location, model=model, **run)

    def __fspath__(self) -> str:
        return self.location

    @property
    def summary(self) -> JsonObject:
        """The run's statistics, without its traces."""
        return {
            "result": redact(self.location),
            "title": self.model.title if self.model else get_default_title(self.method),
        } | self.to_summary_json()

    @cached_property
    def label_map(self) -> LabelMap:
        """The labels' chunks, their grid and their legend."""
        return LabelMap.from_run(self.location, self.to_json())

    @property
    def cluster_sizes(self) -> np.ndarray:
        """The number of samples with each label."""
        return np.array([cluster["size"] for cluster in self.clusters])

    @property
    def labels(self) -> xarray.DataArray:
        """The labels as a lazy xarray, with coordinates and CRS. NaN is missing."""
        return self._open_lazy_array("labels")

    @property
    def memberships(self) -> xarray.DataArray | None:
        """The memberships as a lazy xarray, or None if none were written."""
        return self._open_lazy_array("memberships") if self.label_map.memberships else None

    def _open_lazy_array(self, name: str) -> xarray.DataArray:
        self._check_not_replaced()
        root = f"{self.location}/result.zarr"
        return open_dataset(root, {name: self.label_map.arrays[name]})[name]

    def find_store(self) -> Store | None:
        """Return the store that was labelled, if it still exists and is unchanged."""
        try:
            store = Store.open_if_store(self.store) if self.store else None
        except UserError:
            return None
        return store if store and store.fingerprint == self.store_stamp else None

    def __repr__(self) -> str:
        return f"<Result of {self.method}, k={self.k}, at {redact(self.location)}>"

    def _repr_html_(self) -> str:
        self._check_not_replaced()
        page = html.escape(
            filesystem.read_byte_array(f"{self.location}/report.html").tobytes().decode()
        )
        return f'<iframe srcdoc="{page}" style="width:100%;height:720px;border:0"></iframe>'

    def _check_not_replaced(self) -> None:
        current_run = read_run(self.location)
        if (current_run.get("arrays"), current_run.get("seconds")) != (self.arrays, self.seconds):
            raise UserError(
                f"{self.location} now holds another run than this Result's. "
                "To read the new one, use Result.open."
            )
