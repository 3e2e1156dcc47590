"""Writes the sketch of a wide store during an ingest."""

from collections.abc import Iterator
from contextlib import contextmanager

from urbanchunks.engine.clustering.sampler import Sampler
from urbanchunks.engine.clustering.sketch import projection
from urbanchunks.engine.clustering.sketch.basis import PcaBasis
from urbanchunks.engine.clustering.sketch.projection import Projector
from urbanchunks.engine.data.samples import Samples
from urbanchunks.engine.data.source_samples import open_samples
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.source import create_store_source
from urbanchunks.engine.storage.store import Store
from urbanchunks.errors import Interruption, UserError

# A stored sketch is sized for `_SKETCH_MAX_K`, the largest typical k, and is written only if it can
# represent `_SKETCH_MIN_K` centres.
_SKETCH_MAX_K = 25
_SKETCH_MIN_K = 3


def write_store_sketch(store: Store, projector: Projector | None) -> dict[str, ChunkedArray]:
    """Write a store's sketch beside its features, and return its arrays, or none.

    `projector` is from `plan_projection`, if the ingest has applied it to the chunks it wrote.
    """
    n_samples = store.arrays["features"].valid_count
    if not projection.is_large_enough_to_sketch(len(store.features.names), n_samples):
        return {}
    samples = open_samples(create_store_source(store))
    planned = projector or plan_projection(samples, n_samples)
    if planned is None:
        return {}
    arrays: dict[str, ChunkedArray] = {}

    def write_sketch(basis: PcaBasis) -> projection.Sketch:
        filesystem.remove(f"{store.location}/sketch")
        current = planned if basis is planned.basis else Projector(basis, samples.dtype, n_samples)
        arrays.update(projection.write_sketch(samples, current, store.location))
        return projection.open_sketch(arrays, samples)

    with _ignore_unusable_values():
        projection.build_checked_sketch(write_sketch, planned.basis, _SKETCH_MAX_K, 0)
        return arrays
    filesystem.remove(f"{store.location}/sketch")
    return {}


def plan_projection(samples: Samples, n_samples: int) -> Projector | None:
    """Return None if there are too few samples, or no small basis can represent their centres."""
    if projection.is_large_enough_to_sketch(samples.n_features, n_samples):
        with _ignore_unusable_values():
            basis = Sampler(samples, _SKETCH_MAX_K, 0).basis
            if basis.can_represent_centres(_SKETCH_MIN_K):
                basis = basis.truncate_components(_SKETCH_MAX_K)
                return Projector(basis, samples.dtype, n_samples)
    return None


@contextmanager
def _ignore_unusable_values() -> Iterator[None]:
    """Leave it to the fit to report that squared values are out of range."""
    try:
        yield
    except Interruption:
        raise
    except UserError:
        pass
