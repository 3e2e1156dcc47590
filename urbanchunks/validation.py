"""Validators for individual option values."""

import math
from numbers import Integral, Real

from urbanchunks.errors import UserError
from urbanchunks.messages import MessageLike, Option


def validate_integer(
    name: Option | MessageLike, value: object, minimum: int, maximum: float = math.inf
) -> None:
    """Raise `UserError` unless `value` is an integer from `minimum` to `maximum`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not minimum <= int(value) <= maximum
    ):
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise UserError(t"{name} must be a whole number {bounds}, not {value!r}.")


def validate_choice(name: Option | MessageLike, value: object, choices: tuple[str, ...]) -> None:
    """Raise `UserError` unless `value` is in `choices`."""
    if value not in choices:
        raise UserError(t"{name} must be one of {', '.join(choices)}, not {value!r}.")


def validate_positive(name: Option | MessageLike, value: object) -> None:
    """Raise `UserError` unless `value` is finite and greater than 0."""
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise UserError(t"{name} must be a number above 0, not {value!r}.")
