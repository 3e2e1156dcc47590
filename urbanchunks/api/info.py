"""`info`: describe a store or a result, and verify its chunks."""

from functools import partial

from urbanchunks.api.arguments.info import InfoArguments
from urbanchunks.api.command import command
from urbanchunks.api.summaries import JsonValue
from urbanchunks.engine.limits import CHUNK_BYTES
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MemoryEstimate
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.runtime.stages import batch_jobs, run_jobs
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkIndex
from urbanchunks.engine.storage.output_kinds import RESULT, STORE
from urbanchunks.engine.storage.store import Store
from urbanchunks.redaction import redact_all
from urbanchunks.results.result import Result
from urbanchunks.results.summary import describe_store


@command(InfoArguments)
def info(arguments: InfoArguments, resources: Resources) -> dict[str, JsonValue]:
    """Describe a store or a result.

    Returns
    -------
    dict
        The values that `info --json` prints, such as `n_samples`, `features` and `notes`.

    Examples
    --------
    >>> import numpy as np, urbanchunks
    >>> store = urbanchunks.ingest(np.ones((4, 2)), "ones.zarr")
    >>> urbanchunks.info(store, verify=True)["verified_chunks"]
    1
    """
    location = filesystem.resolve_location(arguments.path)
    is_result = filesystem.exists(f"{location}/{RESULT.metadata_file}")  # even if it is damaged
    if is_result:
        result = Result.open(location)
        arrays = list(result.label_map.arrays.values())
        for array in arrays:
            array.check_chunk_sizes()
        summary = result.summary | {
            "size_bytes": sum(entry[1] for entry in filesystem.list_file_fingerprints(location))
        }
        summary |= {"features": result.model.features.names} if result.model else {}
    else:
        store = Store.open(location)
        arrays, summary = [*store.arrays.values(), *store.sketch.values()], describe_store(store)
    if arguments.verify:
        edited = (RESULT if is_result else STORE).verify_files(location)
        summary |= {"edited_files": edited}
        chunks = [(array.select_chunks([i]), i) for array in arrays for i in array.chunk_indices]
        with (
            Executor(resources) as executor,
            executor.start_scheduler(MemoryEstimate(2 * CHUNK_BYTES), [location]),
        ):
            executor.start_stage("Verify chunks")
            executor.run_tasks(
                "verify-chunks",
                [partial(run_jobs, _verify_chunk, run) for run in batch_jobs(chunks)],
            )
        summary["verified_chunks"] = len(chunks)
    return dict(redact_all(summary))


def _verify_chunk(array_and_index: tuple[ChunkedArray, ChunkIndex]) -> None:
    array, index = array_and_index
    array.read_chunk(index)
