"""The samples and the sketch that fits share, and the count of passes over all of the data."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from urbanchunks.engine.clustering import coreset
from urbanchunks.engine.clustering.init import optimal_1d
from urbanchunks.engine.clustering.sketch import projection
from urbanchunks.engine.clustering.sketch.basis import PcaBasis
from urbanchunks.engine.clustering.value_range import check_value_range
from urbanchunks.engine.clustering.weighted_sample import Coreset
from urbanchunks.engine.data.samples import ReaderSamples, Samples
from urbanchunks.engine.limits import SAMPLE_BYTES, get_max_sample_rows

# An in-memory sketch may use as much memory as drawing the coreset did.
_MAX_IN_MEMORY_SKETCH_BYTES = 2 * SAMPLE_BYTES
# A pass spends as long on reading and summing as on this many centres or directions.
_READ_COST_IN_CENTRES = 9


@dataclass
class Sampler:
    """Draws each sample when it is first needed. Fits with up to `k` clusters can share one."""

    samples: Samples
    k: int
    seed: int
    scratch_location: str | None = None  # a directory that workers can read, for a sketch
    pass_count: int = field(default=0, init=False)
    _sketch_cache: dict[int, projection.Sketch] = field(
        default_factory=dict, init=False
    )  # keyed by component count

    @cached_property
    def pilot(self) -> Coreset:
        """A small uniform sample of a few chunks."""
        pilot = coreset.draw_pilot_sample(
            self.samples, self.k, np.random.default_rng([self.seed, 1])
        )
        check_value_range(pilot.sample.values, self.samples.scale_factors, self.samples.dtype)
        return pilot

    @cached_property
    def coreset(self) -> Coreset:
        """The weighted sample that fits start on."""
        rng = np.random.default_rng([self.seed, 2])
        max_rows = get_max_sample_rows(self.samples.n_features, self.samples.dtype, self.k)
        sample = coreset.build_coreset(self.samples, self.pilot, self.k, max_rows, rng)
        self.pass_count += sample.pass_count
        return sample

    @cached_property
    def histogram(self) -> tuple[np.ndarray, float]:
        """The histogram bins of single-feature data, and the median that is their origin."""
        self.pass_count += 1
        return optimal_1d.compute_histogram(self.samples, self.pilot.sample)

    @cached_property
    def basis(self) -> PcaBasis:
        """The pilot's principal directions."""
        return projection.fit_sketch_basis(self.pilot.sample, self.seed)

    @cached_property
    def _approximate_basis(self) -> PcaBasis:
        return projection.fit_sketch_basis(self.pilot.sample, self.seed, is_approximate=True)

    @cached_property
    def _stored_sketch(self) -> projection.Sketch | None:
        samples = self.samples
        if not (isinstance(samples, ReaderSamples) and samples.stored_sketch):
            return None
        sketch = projection.open_sketch(samples.stored_sketch, samples)
        return sketch if np.array_equal(sketch.basis.factors, samples.scale_factors) else None

    def get_sketch(self, k: int, passes_saved: float) -> projection.Sketch | None:
        """Return a sketch whose basis can represent `k` centres, or None.

        Uses the stored sketch if there is one. Otherwise builds one if that costs less than
        `passes_saved` passes.
        """
        if self._stored_sketch:
            return (
                self._stored_sketch if self._stored_sketch.basis.can_represent_centres(k) else None
            )

        def is_cost_effective(basis: PcaBasis) -> bool:
            cost = _READ_COST_IN_CENTRES + basis.truncate_components(k).n_components
            return basis.can_represent_centres(k) and cost < passes_saved * (
                _READ_COST_IN_CENTRES + k
            )

        is_large = passes_saved and projection.is_large_enough_to_sketch(
            self.samples.n_features, self.pilot.population_size
        )
        if not (
            is_large
            and is_cost_effective(self._approximate_basis)
            and is_cost_effective(self.basis)
        ):
            return None
        basis = self.basis.truncate_components(k)
        if basis.n_components not in self._sketch_cache and (build := self._get_builder(basis)):
            sketch = projection.build_checked_sketch(build, basis, k, self.seed)
            self._sketch_cache[basis.n_components] = sketch
        sketch_or_none = self._sketch_cache.get(basis.n_components)
        return (
            sketch_or_none
            if sketch_or_none and sketch_or_none.basis.can_represent_centres(k)
            else None
        )

    def _get_builder(self, basis: PcaBasis) -> Callable[[PcaBasis], projection.Sketch] | None:
        """Return a function that builds a sketch on disk or in memory, if either is possible."""
        samples, n_samples = self.samples, self.pilot.population_size
        sketch_bytes = n_samples * (basis.n_components + 1) * samples.dtype.itemsize
        fits_in_memory = sketch_bytes <= _MAX_IN_MEMORY_SKETCH_BYTES
        directory = self.scratch_location if isinstance(samples, ReaderSamples) else None
        if not (directory or fits_in_memory):
            if not (isinstance(samples, ReaderSamples) and samples.is_in_memory):
                return None
            directory = tempfile.mkdtemp(prefix="urbanchunks-")
            weakref.finalize(samples, shutil.rmtree, directory, ignore_errors=True)

        def build_sketch(basis: PcaBasis) -> projection.Sketch:
            self.pass_count += 1
            if not (directory and isinstance(samples, ReaderSamples)):
                return projection.build_sketch_in_memory(samples, basis, n_samples)
            location = f"{directory}/{self.pass_count}"
            projector = projection.Projector(basis, samples.dtype, n_samples)
            return projection.open_sketch(
                projection.write_sketch(samples, projector, location), samples
            )

        return build_sketch
