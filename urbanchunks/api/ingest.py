"""`ingest`: convert tiles, point clouds, arrays and tables to a store."""

import os
from typing import cast

from urbanchunks.api.arguments.ingest import IngestArguments
from urbanchunks.api.command import command
from urbanchunks.api.ingest_options import IngestOptions
from urbanchunks.api.ingest_pipeline import write_store
from urbanchunks.api.summaries import IngestSummary
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.resource_usage import JobUsage
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.storage.output_kinds import STORE
from urbanchunks.engine.storage.output_transaction import OutputTransaction
from urbanchunks.engine.storage.store import Store
from urbanchunks.redaction import redact, redact_all
from urbanchunks.results.summary import describe_store


class Ingested(os.PathLike[str]):
    """A newly written store, accepted wherever a store's path is.

    Attributes
    ----------
    location : str
    summary : dict
        What `info` returns, with the time and memory that the ingest took.

    Examples
    --------
    >>> import numpy as np, urbanchunks
    >>> store = urbanchunks.ingest(np.eye(3), "eye.zarr")
    >>> urbanchunks.info(store)["n_samples"]
    3
    """

    def __init__(self, store: Store, resource_usage: JobUsage) -> None:
        self.location = store.location
        usage = {name: value for name, value in resource_usage.items() if name != "trace"}
        self.summary = cast(IngestSummary, redact_all(describe_store(store) | usage))

    def __fspath__(self) -> str:
        return self.location

    def __repr__(self) -> str:
        return f"<Store of {self.summary['n_samples']:,} samples at {redact(self.location)}>"


@command(IngestArguments)
def ingest(arguments: IngestArguments, resources: Resources) -> Ingested:
    """Write tiles, point clouds, arrays or tables as a store that `cluster` can read.

    Returns
    -------
    Ingested
        It serves as the store's path. Its `summary` has its statistics, and what was assumed.

    Examples
    --------
    >>> import pandas as pd, urbanchunks
    >>> wards = pd.DataFrame({"ward": ["A", "B", "C"], "noise": [51.0, 64.0, 58.0]})
    >>> store = urbanchunks.ingest(wards, "wards.zarr")
    >>> store.summary["features"], store.summary["keys"]
    (['noise'], ['ward'])
    """
    options = IngestOptions.from_options(arguments)
    with (
        Executor(resources) as executor,
        OutputTransaction(arguments.output, STORE, arguments.force) as transaction,
    ):
        write_store(arguments.inputs, options, executor, transaction, transaction.staging)
        resource_usage = executor.measure_job_usage()
    return Ingested(Store.open(transaction.location), resource_usage)
