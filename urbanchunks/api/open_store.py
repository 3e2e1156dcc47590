"""`open_store`: a store as an xarray dataset."""

import xarray as xr

from urbanchunks import defaults
from urbanchunks.engine.data.store_tracking import link_features_to_store
from urbanchunks.engine.storage.filesystem import Location
from urbanchunks.engine.storage.source import create_store_source
from urbanchunks.engine.storage.store import Store
from urbanchunks.engine.storage.xarray_dataset import open_dataset
from urbanchunks.public_api import redact_exceptions


@redact_exceptions
def open_store(store: Location = defaults.STORE, *, scaled: bool = False) -> xr.Dataset:
    """Open a store as a lazy `xarray.Dataset`, with its CRS.

    Unlike those of `xarray.open_zarr`, its chunks are memory-mapped and checked as they are read,
    and a lost one is an error rather than a gap. Estimators read it as quickly as `cluster` does.

    Parameters
    ----------
    store : path or URL, default "urban.zarr"
        A store that `ingest` wrote.
    scaled : bool, default False
        Multiply the features by the factors that `cluster` applies. Estimators never scale, so they
        need this to find the same clusters. Unlike `cluster`, they skip a table's incomplete rows,
        and do not clip its outliers.

    Returns
    -------
    xarray.Dataset
        `features` has shape (feature, y, x) for a grid, or (sample, feature) for rows. A grid may
        also have `elevation` and `ground`, of shape (y, x). `attrs["scale"]` holds the factors.

    Examples
    --------
    >>> import numpy as np, urbanchunks
    >>> np.save("rows.npy", np.arange(12.0).reshape(6, 2))
    >>> store = urbanchunks.ingest("rows.npy", "rows.zarr")
    >>> urbanchunks.open_store(store, scaled=True).features.shape
    (6, 2)
    """
    opened = Store.open(store)
    source = create_store_source(opened)
    dataset = open_dataset(opened.location, opened.arrays)
    features = link_features_to_store(dataset, source, scaled=scaled)
    dataset["features"] = dataset["features"].copy(deep=False, data=features)
    # A model applies its own scaling, so it rejects scaled features.
    dataset["features"].attrs["scaled"] = int(scaled)
    dataset.attrs["scale"] = source.features.scale
    return dataset
