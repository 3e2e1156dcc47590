"""The iteration loop that all methods share."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from urbanchunks.engine.clustering.parameters import ModelParameters, SufficientStatistics
from urbanchunks.engine.clustering.passes import check_finite_objective
from urbanchunks.engine.clustering.sketch.bounds import BoundedLabeller
from urbanchunks.engine.data.samples import Samples


@dataclass(frozen=True)
class IterationStep[P: ModelParameters]:
    """One iteration: the evaluated parameters, their statistics, and the standard update."""

    iteration: int
    current: P
    statistics: Any
    updated: P


@dataclass(frozen=True)
class FitResult[P: ModelParameters]:
    """The final state of `run_iterations`."""

    parameters: P
    objective: float  # at the last parameters measured, so never below that of `parameters`
    iteration_count: int
    is_converged: bool
    is_collapsed: bool = False  # some centres coincide
    labeller: BoundedLabeller | None = None  # computes the labels without a full pass

    @property
    def centres(self) -> np.ndarray:
        """The parameters' centres."""
        return self.parameters.centres


class ConvergenceCriterion[P: ModelParameters](ABC):
    """Decides, after each step, which parameters come next and whether they are final."""

    def __init__(self, tol: float) -> None:
        self.tol = tol

    @abstractmethod
    def advance(self, step: IterationStep[P]) -> tuple[P, bool]:
        """Return the next parameters, and whether to stop at them."""

    def get_final_parameters(self, proposed: P) -> P:
        """Return the parameters to keep if `max_iter` is reached."""
        return proposed


def compute_statistics(samples: Samples, parameters: ModelParameters) -> Any:
    """Return the parameters' statistics over all the samples, from one pass."""
    kernel = parameters.make_statistics_kernel(samples)
    return check_finite_objective(samples.reduce(parameters.task_name, kernel, operator.add))


def run_iterations[P: ModelParameters](
    samples: Samples,
    parameters: P,
    criterion: ConvergenceCriterion[P],
    max_iter: int,
    callback: Callable[[IterationStep[P]], None] | None = None,
    statistics_function: Callable[[P], SufficientStatistics] | None = None,
) -> FitResult[P]:
    """Alternate statistics and updates, a pass at a time, until `criterion` stops.

    `statistics_function` replaces `compute_statistics` with a cheaper equivalent.
    """
    objective = np.inf
    for iteration in range(1, max_iter + 1):
        statistics = (
            statistics_function(parameters)
            if statistics_function
            else compute_statistics(samples, parameters)
        )
        objective = min(objective, statistics.objective)
        step = IterationStep(
            iteration, parameters, statistics, parameters.update(statistics, samples)
        )
        if callback:
            callback(step)
        parameters, is_converged = criterion.advance(step)
        if is_converged:
            # A pass that only confirms the previous parameters is not counted.
            return FitResult(parameters, objective, iteration - (parameters is step.current), True)
    return FitResult(criterion.get_final_parameters(parameters), objective, max_iter, False)
