"""A parser for whitespace-separated decimal numbers."""

import numpy as np

from urbanchunks.engine.kernels.jit import inline, kernel
from urbanchunks.engine.kernels.signatures import Array1D

_POWERS_OF_TEN = 10.0 ** np.arange(309)
_SPACE, _PLUS, _COMMA, _MINUS, _POINT, _ZERO, _LOWERCASE_BIT = 32, 43, 44, 45, 46, 48, 32
_A, _E, _F, _I, _N = (ord(letter) for letter in "aefin")


@inline
def _parse_digit(text: np.ndarray, offset: int) -> int:
    return int(np.int64(text[np.uintp(offset)])) - _ZERO


@inline
def _matches_letters(text: np.ndarray, offset: int, a: int, b: int, c: int) -> bool:
    return (
        text[offset] | _LOWERCASE_BIT == a
        and text[offset + 1] | _LOWERCASE_BIT == b
        and text[offset + 2] | _LOWERCASE_BIT == c
    )


@kernel
def parse_numbers(text: Array1D[np.uint8], out: Array1D[np.float32]) -> tuple[int, int, bool]:
    """Parse `text`, which must end in whitespace, into `out`, which has capacity len(text) / 2.

    A comma is a decimal mark; `nan` and `inf` give NaN. Returns the count, the position of the
    first token that is not a number (or -1), and whether any number had a decimal mark.
    """
    position, count, has_decimal_mark = 0, 0, False
    while position < len(text):
        first_byte = text[np.uintp(position)]
        if first_byte <= _SPACE:
            position += 1
            continue
        start = position
        position += first_byte in (_MINUS, _PLUS)
        integer_mantissa, digit_count, power, is_fractional = 0, 0, 0, False
        while True:
            digit = _parse_digit(text, position)
            if 0 <= digit <= 9:
                if integer_mantissa < 10**17:
                    integer_mantissa = integer_mantissa * 10 + digit
                    power -= is_fractional
                else:
                    power += not is_fractional
                digit_count += 1
            elif not is_fractional and digit + _ZERO in (_POINT, _COMMA):
                is_fractional = True
            else:
                break
            position += 1
        mantissa, has_decimal_mark = float(integer_mantissa), has_decimal_mark or is_fractional
        if text[np.uintp(position)] > _SPACE or not digit_count:
            if digit_count and text[position] | _LOWERCASE_BIT == _E:
                sign = -1 if text[position + 1] == _MINUS else 1
                position += 2 if text[position + 1] in (_MINUS, _PLUS) else 1
                exponent, digit_count = 0, 0
                while 0 <= _parse_digit(text, position) <= 9:
                    exponent, digit_count, position = (
                        min(exponent * 10 + _parse_digit(text, position), 9999),
                        1,
                        position + 1,
                    )
                power += sign * exponent
            elif not digit_count and (
                _matches_letters(text, position, _N, _A, _N)
                or _matches_letters(text, position, _I, _N, _F)
            ):
                mantissa, digit_count, position = np.nan, 1, position + 3
            if text[position] > _SPACE or not digit_count:
                return count, start, has_decimal_mark
        scale = _POWERS_OF_TEN[min(abs(power), 308)]
        value = mantissa / scale if power < 0 else mantissa * scale
        out[np.uintp(count)] = -value if first_byte == _MINUS else value
        count += 1
    return count, -1, has_decimal_mark
