"""The fitting options that `cluster`, `compare` and the estimators share."""

from contextlib import suppress
from typing import Literal

from urbanchunks import defaults
from urbanchunks.options.base import CommandLine, Options, option, option_class

type Algorithm = Literal["auto", "exact", "sample"]
type MethodName = Literal["kmeans", "fcm", "minibatch-fcm", "gmm", "cosine"]


def _parse_fuzziness(text: str) -> float | str:
    with suppress(ValueError):
        return float(text)
    return text  # `FitOptions` validates it


@option_class
class SolverOptions(Options):
    """The fitting options that do not depend on the number of clusters."""

    help_group = "fitting"

    m: float | str = option(
        "FCM's fuzziness, above 1. auto is 2, or lower where the centres would collapse.",
        "auto|NUMBER",
        default="auto",
        cli=CommandLine(parse=_parse_fuzziness),
    )
    algorithm: Algorithm = option(
        "auto fits a subsample and refines on all samples, sample skips the refinement, and exact "
        "runs the standard iterations.",
        default="auto",
    )
    max_iter: int = option(
        "The maximum number of iterations over all samples.", "N", default=defaults.MAX_ITER
    )
    tol: float | None = option(
        "The convergence tolerance. By default 1e-4, or 1e-3 for gmm, and for exact and "
        "mini-batch FCM.",
        "X",
        default=None,
    )
    batch_size: int = option(
        "The number of samples in a mini-batch.", "N", default=defaults.BATCH_SIZE
    )
    seed: int = option(
        "The random seed. The same seed gives the same labels, on any number of workers.",
        "N",
        default=defaults.SEED,
    )
