"""The fitting options, checked before any data is read."""

import math
from numbers import Real

import numpy as np

from urbanchunks import defaults
from urbanchunks.engine.limits import MAX_CLUSTERS, MAX_M
from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.options.base import option_class
from urbanchunks.options.fitting import SolverOptions
from urbanchunks.validation import validate_integer


@option_class
class FitOptions(SolverOptions):
    """How to fit a method."""

    k: int = defaults.K
    init: np.ndarray | None = None  # (k, features)
    n_init: int | None = None  # search starts on the sample; by default, grows with the data size

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer(Option("k"), self.k, 1, MAX_CLUSTERS)
        validate_integer(Option("max_iter"), self.max_iter, 1)
        validate_integer(Option("batch_size"), self.batch_size, 1)
        validate_integer(Option("seed"), self.seed, 0)
        if self.n_init is not None:
            validate_integer(Option("n_init"), self.n_init, 1)
        if self.m != "auto" and not (isinstance(self.m, Real) and 1 < self.m <= MAX_M):
            raise UserError(
                t"{Option('m')} must be 'auto', or above 1 and at most {MAX_M:g}, not {self.m!r}."
            )
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 <= self.tol < math.inf):
            raise UserError(t"{Option('tol')} must be 0 or more, not {self.tol!r}.")
        if self.init is not None:
            if self.init.ndim != 2 or len(self.init) != self.k:
                raise UserError(
                    f"The initial centres have shape {self.init.shape}, "
                    f"but {self.k} clusters need a row each."
                )
            if not np.isfinite(self.init).all():
                raise UserError("The initial centres hold NaN or infinity.")
