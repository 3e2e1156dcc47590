"""Ingests raw input for `cluster` and `predict` into a store that lasts for one run."""

import os

from urbanchunks.api.ingest_options import IngestOptions
from urbanchunks.api.ingest_pipeline import write_store
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.storage.filesystem import resolve_location
from urbanchunks.engine.storage.output_transaction import OutputTransaction
from urbanchunks.engine.storage.source import SampleSource, create_store_source
from urbanchunks.engine.storage.store import Store
from urbanchunks.errors import UserError
from urbanchunks.messages import Option


def ingest_temporary_store(
    transaction: OutputTransaction, inputs: list[object], options: IngestOptions, executor: Executor
) -> SampleSource:
    """Begin `transaction`, ingest `inputs` into its scratch directory, and return the samples."""
    paths = (each for each in inputs if isinstance(each, str | os.PathLike))
    if transaction.location in map(resolve_location, paths):
        raise UserError(
            t"The output {transaction.location} is also an input. Choose another "
            t"{Option('output')}."
        )
    directory = f"{transaction.scratch}/store"
    write_store(inputs, options, executor, transaction, directory)
    # The store records these notes, and the result copies them from it.
    executor.note_collector.messages.clear()
    return create_store_source(Store.open(directory))
