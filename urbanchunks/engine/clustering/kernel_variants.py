"""The kernel variants that a default fit uses, so that they can be compiled in advance."""

from collections.abc import Iterator

import numpy as np

from urbanchunks.engine.kernels import (
    assignment,
    hartigan,
    pairwise,
    reassignment,
    sampling,
    sketch,
)
from urbanchunks.engine.limits import SKETCH_FEATURES
from urbanchunks.engine.runtime.precompilation import KernelVariant


def iter_fit_kernels(n_features: int, dtype: np.dtype) -> Iterator[KernelVariant]:
    """Yield the variants for samples of this width and working `dtype`, in order of first use."""
    yield from (
        (kernel, dtype) for kernel in (sampling.draw_poisson_sample, assignment.assign_samples)
    )
    yield from ((kernel, dtype) for kernel in (hartigan.compute_swap_gains, hartigan.run_hartigan))
    if n_features >= SKETCH_FEATURES:
        yield from (
            (kernel, dtype)
            for kernel in (
                sketch.project_samples,
                sketch.assign_by_bounds,
                reassignment.reassign_rows,
            )
        )
    yield pairwise.add_squared_distances, np.dtype(np.float64)
