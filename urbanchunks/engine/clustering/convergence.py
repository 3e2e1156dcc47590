"""Convergence criteria and acceleration for K-Means and Fuzzy c-Means."""

from dataclasses import replace

import numpy as np

from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.iteration import ConvergenceCriterion, IterationStep
from urbanchunks.engine.data.samples import Samples

_MAX_HISTORY_LENGTH = 5  # steps to combine; older ones had other assignments
_MAX_HISTORY_BYTES = 16 << 20  # of centres; each step keeps several arrays of that size


def get_anderson_history_length(centre_bytes: int) -> int:
    """Return how many earlier steps acceleration keeps, for centres of this size."""
    return min(_MAX_HISTORY_LENGTH, _MAX_HISTORY_BYTES // centre_bytes)


class CentreShiftCriterion(ConvergenceCriterion[CentreParameters]):
    """scikit-learn's criterion: squared centre shift <= `tol` * mean feature variance."""

    def __init__(self, tol: float, samples: Samples) -> None:
        super().__init__(tol)
        self.factors = samples.scale_factors
        # Below this, a shift is rounding error: no label has changed.
        self.min_tol = (4 * np.finfo(samples.dtype).eps) ** 2 * samples.n_features

    def advance(self, step: IterationStep[CentreParameters]) -> tuple[CentreParameters, bool]:
        """Return `step.updated`, and whether the shift is within `tol` with no empty cluster."""
        statistics = step.statistics
        centres = (
            step.current.centres - step.current.centres[statistics.weight_sums.argmax()]
        ) * self.factors
        mean = (
            np.einsum("j,jf->f", statistics.weight_sums, centres) + statistics.offset_sums.sum(0)
        ) / statistics.weight_sums.sum()
        deviations = centres - mean
        total = (
            statistics.objective
            + (
                deviations
                * (2 * statistics.offset_sums + statistics.weight_sums[:, None] * deviations)
            ).sum()
        )
        variance = total / statistics.weight_sums.sum() / centres.shape[1]
        is_converged = (_get_scaled_shift(step) ** 2).sum() <= max(
            self.tol, self.min_tol
        ) * variance
        return step.updated, bool(is_converged and statistics.weight_sums.all())


class MembershipChangeCriterion(ConvergenceCriterion[CentreParameters]):
    """Bezdek's criterion: no membership changed by `tol` or more."""

    def advance(self, step: IterationStep[CentreParameters]) -> tuple[CentreParameters, bool]:
        """Return the standard update, or the current centres if they meet the criterion."""
        if step.current.membership_reference and step.statistics.max_membership_change < self.tol:
            return step.current, True
        compared_with = (step.current.centres, self.tol) if self.tol > 0 else None
        return replace(step.updated, membership_reference=compared_with), False


class AndersonAcceleration(ConvergenceCriterion[CentreParameters]):
    """Anderson acceleration, until the relative decrease is below `tol`.

    An extrapolation is reverted if it gains less than the standard update guarantees.
    """

    def __init__(self, tol: float, first_step_tol: float = 0.0) -> None:
        """Stop after the first step if its relative decrease is below `first_step_tol`."""
        super().__init__(tol)
        self.first_step_tol = first_step_tol
        self.history: list[IterationStep[CentreParameters]] = []

    def advance(self, step: IterationStep[CentreParameters]) -> tuple[CentreParameters, bool]:
        """Extrapolate the centres from the steps in `history`."""
        objective = step.statistics.objective
        decrease = 0.0
        if self.history:
            last = self.history[-1]
            decrease = last.statistics.objective - objective
            if len(self.history) > 1 and decrease < _compute_guaranteed_decrease(last):
                self.history = [last]
                return last.updated, False
        if not step.statistics.weight_sums.all():
            self.history = []
            return step.updated, False
        self.history = [*self.history, step][
            -1 - get_anderson_history_length(step.current.centres.nbytes) :
        ]
        # Count the decrease only after an extrapolation: the first reflects the initialisation.
        accelerated_decrease = decrease if len(self.history) > 2 else 0.0
        if (
            max(accelerated_decrease, 2 * _compute_guaranteed_decrease(step))
            <= self.tol * objective
            or objective == 0
        ):
            return step.updated, True
        if (
            step.iteration == 1
            and _compute_guaranteed_decrease(step) <= self.first_step_tol * objective
        ):
            return step.updated, True
        if len(self.history) > 1 and decrease <= 0:
            return step.updated, True
        return self._extrapolate_centres(), False

    def get_final_parameters(self, proposed: CentreParameters) -> CentreParameters:
        """Return the last standard update, since an extrapolation has not been evaluated."""
        return self.history[-1].updated if self.history else proposed

    def _extrapolate_centres(self) -> CentreParameters:
        *earlier, last = self.history
        if not earlier:
            return last.updated
        # einsum, because a BLAS call leaves threads spinning on the cores that the kernel needs.
        sqrt_weights = np.sqrt(last.statistics.weight_sums / last.statistics.weight_sums.sum())[
            :, None
        ]
        changes = (
            np.array([_get_scaled_shift(last) - _get_scaled_shift(step) for step in earlier])
            * sqrt_weights
        )
        gram = np.einsum("akf,bkf->ab", changes, changes)
        gram += np.eye(len(gram)) * (1e-8 * gram.trace() + 1e-300)
        coefficients = np.linalg.solve(
            gram, np.einsum("akf,kf->a", changes, _get_scaled_shift(last) * sqrt_weights)
        )
        moves = np.array([last.updated.centres - step.updated.centres for step in earlier])
        return last.updated.with_centres(
            last.updated.centres - np.einsum("a,akf->kf", coefficients, moves)
        )


def _compute_guaranteed_decrease(step: IterationStep[CentreParameters]) -> float:
    """Return how far the standard update lowers the objective before any sample is reassigned."""
    return float(
        np.einsum(
            "k,kf,kf->",
            step.statistics.weight_sums,
            _get_scaled_shift(step),
            _get_scaled_shift(step),
        )
    )


def _get_scaled_shift(step: IterationStep[CentreParameters]) -> np.ndarray:
    return np.asarray(step.updated.scaled_shift)
