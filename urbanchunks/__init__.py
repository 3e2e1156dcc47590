"""Cluster city LIDAR, or any matrix larger than RAM, with K-Means and Fuzzy c-Means."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from urbanchunks.api.assess import assess as assess
    from urbanchunks.api.change import change as change
    from urbanchunks.api.cluster import cluster as cluster
    from urbanchunks.api.compare import compare as compare
    from urbanchunks.api.cover import cover as cover
    from urbanchunks.api.export import export as export
    from urbanchunks.api.info import info as info
    from urbanchunks.api.ingest import Ingested as Ingested
    from urbanchunks.api.ingest import ingest as ingest
    from urbanchunks.api.label import label as label
    from urbanchunks.api.open_store import open_store as open_store
    from urbanchunks.api.predict import predict as predict
    from urbanchunks.api.sample import sample as sample
    from urbanchunks.engine.estimators.clusterers import FuzzyCMeans as FuzzyCMeans
    from urbanchunks.engine.estimators.clusterers import KMeans as KMeans
    from urbanchunks.engine.estimators.minibatch import MiniBatchFuzzyCMeans as MiniBatchFuzzyCMeans
    from urbanchunks.engine.estimators.minibatch import MiniBatchKMeans as MiniBatchKMeans
    from urbanchunks.engine.estimators.mixture import GaussianMixture as GaussianMixture
    from urbanchunks.errors import UserError as UserError
    from urbanchunks.results.result import Result as Result

__version__ = "0.3.0"

# Each name is imported on first use, to keep startup fast.
_MODULE_BY_NAME = {
    "FuzzyCMeans": "engine.estimators.clusterers",
    "GaussianMixture": "engine.estimators.mixture",
    "Ingested": "api.ingest",
    "KMeans": "engine.estimators.clusterers",
    "MiniBatchFuzzyCMeans": "engine.estimators.minibatch",
    "MiniBatchKMeans": "engine.estimators.minibatch",
    "Result": "results.result",
    "UserError": "errors",
    "assess": "api.assess",
    "change": "api.change",
    "cluster": "api.cluster",
    "compare": "api.compare",
    "cover": "api.cover",
    "export": "api.export",
    "info": "api.info",
    "ingest": "api.ingest",
    "label": "api.label",
    "open_store": "api.open_store",
    "predict": "api.predict",
    "sample": "api.sample",
}
__all__ = list(_MODULE_BY_NAME)

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
