"""The notes and warnings about a fit. Each interface decides how to report them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from urbanchunks.engine.clustering.iteration import FitResult
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.parameters import ModelParameters
from urbanchunks.engine.clustering.selection import KSelection
from urbanchunks.messages import Message, Option, build_message

type DiagnosticKind = Literal["info", "ambiguous_k", "collapsed", "not_converged"]


@dataclass(frozen=True)
class Diagnostic:
    """A message about a fit. Every kind except "info" is a warning."""

    kind: DiagnosticKind
    message: Message

    @property
    def log_level(self) -> int:
        """The `logging` level to report the message at."""
        return logging.INFO if self.kind == "info" else logging.WARNING


def diagnose_k_selection(selection: KSelection) -> Diagnostic:
    """Report the selected k, as a warning if its clusters are not well separated."""
    return Diagnostic(
        "info" if selection.is_well_separated else "ambiguous_k", build_message(selection.note)
    )


def diagnose_fit(
    method: ClusteringMethod, options: FitOptions, fit_result: FitResult[ModelParameters]
) -> Iterator[Diagnostic]:
    """Yield the method's notes, then warnings of collapsed centres and of non-convergence."""
    for note in method.list_notes(fit_result, options):
        yield Diagnostic("info", build_message(note))
    if fit_result.is_collapsed:
        remedy = t"fewer clusters" if options.m == "auto" else t"{Option('m', 'auto')} or a lower m"
        message = build_message(
            t"The fit collapsed: at m = {fit_result.parameters.fuzziness:.4g} some centres "
            t"coincide, so their clusters are not distinct. Use {remedy}."
        )
        yield Diagnostic("collapsed", message)
    if not fit_result.is_converged:
        message = build_message(
            t"Not converged after {options.max_iter} iterations. Increase {Option('max_iter')}."
        )
        yield Diagnostic("not_converged", message)
