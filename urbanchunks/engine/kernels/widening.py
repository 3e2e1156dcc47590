"""Conversion of stored float16 and 8- or 16-bit integers to float32."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from urbanchunks.engine.kernels.jit import borrow_arrays, inline, kernel, subroutine
from urbanchunks.engine.kernels.signatures import Array2D

# The encoding, the bits to flip so that a signed integer is read as unsigned, the nodata value,
# the scale and the offset. This is not a `type` statement, because signatures are built from it.
Conversion = tuple[int, int, int, float, float]
UNENCODED, BYTES, WORDS, HALVES = range(4)
NO_CONVERSION: Conversion = (UNENCODED, 0, -1, 1.0, 0.0)


def _create_reader(item_type: types.Integer) -> Callable[..., int]:
    """Return a device function that reads the unsigned integer at an address and an index."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        start = builder.inttoptr(arguments[0], context.get_value_type(item_type).as_pointer())
        return builder.load(builder.gep(start, [arguments[1]]), align=1)

    return intrinsic(lambda _, address, index: (item_type(types.intp, types.intp), codegen))


_read_byte, _read_word = _create_reader(types.uint8), _create_reader(types.uint16)


@intrinsic
def _convert_half(_: object, bits: types.Integer) -> tuple[Signature, Callable[..., ir.Value]]:
    """Return the float16 with these `bits`. Not every CPU has an instruction for this."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        i32, f32 = ir.IntType(32), ir.FloatType()
        word = context.cast(builder, arguments[0], bits, types.uint32)
        magnitude = builder.and_(word, i32(0x7FFF))
        # Multiplying corrects the exponent's bias, and normalises subnormal values.
        scaled = builder.fmul(builder.bitcast(builder.shl(magnitude, i32(13)), f32), f32(2.0**112))
        is_finite = builder.icmp_signed("<", magnitude, i32(0x7C00))
        exponent = builder.select(is_finite, i32(0), i32(0x7F800000))
        sign = builder.shl(builder.xor(word, magnitude), i32(16))
        result = builder.or_(builder.bitcast(scaled, i32), builder.or_(exponent, sign))
        return builder.bitcast(result, f32)

    return types.float32(bits), codegen


@inline
def _convert_integer(stored: int, conversion: Conversion) -> np.float32:
    _, sign_bit, nodata_value, scale, offset = conversion
    value = np.float32(np.uint16(stored ^ sign_bit))
    is_missing = value == np.float32(nodata_value)
    return np.float32(np.nan) if is_missing else value * np.float32(scale) + np.float32(offset)


@subroutine
def widen_row(address: int, length: int, conversion: Conversion, out: np.ndarray, i: int) -> None:
    """Set the start of `out[i]` to the `length` values that are stored at `address`."""
    out = borrow_arrays(out)
    if conversion[0] == HALVES:
        for j in range(length):
            out[i, j] = _convert_half(_read_word(address, j))
    elif conversion[0] == WORDS:
        for j in range(length):
            out[i, j] = _convert_integer(_read_word(address, j), conversion)
    else:
        for j in range(length):
            out[i, j] = _convert_integer(_read_byte(address, j), conversion)


@kernel
def widen_rows(stored: Array2D[np.uint8], conversion: Conversion, out: Array2D[np.float32]) -> None:
    """Apply `widen_row` to each row of `stored`, which is viewed as bytes."""
    for i in range(len(stored)):
        widen_row(
            np.intp(stored.ctypes.data) + i * stored.strides[0], out.shape[1], conversion, out, i
        )
