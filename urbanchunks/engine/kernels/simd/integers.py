"""Dot products of 8-bit integers, of which a register holds four times as many as of float32."""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.extending import intrinsic

from urbanchunks.engine.kernels.simd.arithmetic import type_lanewise_operation
from urbanchunks.engine.kernels.simd.memory import emit_pointer, emit_store
from urbanchunks.engine.kernels.simd.vector import (
    CPU_FEATURES,
    I32,
    IntrinsicDefinition,
    VectorType,
    emit_concatenation,
    emit_intrinsic_call,
    emit_shuffle,
    emit_splat,
)

_I8, _I16 = ir.IntType(8), ir.IntType(16)
# The register bytes and the LLVM name of x86's `pmaddubsw`, if the CPU has it.
if "+avx512bw" in CPU_FEATURES:
    _PAIR_PRODUCT_INSTRUCTION = (64, "llvm.x86.avx512.pmaddubs.w.512")
elif "+avx2" in CPU_FEATURES:
    _PAIR_PRODUCT_INSTRUCTION = (32, "llvm.x86.avx2.pmadd.ub.sw")
else:
    _PAIR_PRODUCT_INSTRUCTION = (0, "")


def _emit_pair_products(builder: ir.IRBuilder, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Multiply two vectors of bytes, and add adjacent products as int16."""
    count, (register_bytes, name) = signed.type.count, _PAIR_PRODUCT_INSTRUCTION
    if not name:
        wide = ir.VectorType(_I16, count)
        products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
        return builder.add(
            *(emit_shuffle(builder, products, products, range(i, count, 2)) for i in (0, 1))
        )
    parts = []
    for start in range(0, count, register_bytes):
        lanes = range(start, start + register_bytes)
        operands = (emit_shuffle(builder, value, value, lanes) for value in (unsigned, signed))
        result_type = ir.VectorType(_I16, register_bytes // 2)
        parts.append(emit_intrinsic_call(builder, name, result_type, *operands))
    return emit_concatenation(builder, parts)


@intrinsic
def add_byte_products(
    _: object,
    array: types.Array,
    row: types.Integer,
    column: types.Integer,
    factors: VectorType,
    sums: VectorType,
) -> IntrinsicDefinition:
    """Multiply each four int8 `factors` by the four uint8 that start at `array[row, column]`.

    Returns the int16 `sums` plus the sums of adjacent products, modulo 2 ** 16. The sum of two
    adjacent products must fit in int16.
    """

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        pointer = emit_pointer(context, builder, array, *arguments[:3])
        word = builder.load(builder.bitcast(pointer, I32.as_pointer()), align=1)
        repeated = builder.bitcast(emit_splat(builder, word, factors.lanes // 4), arguments[3].type)
        return builder.add(arguments[4], _emit_pair_products(builder, repeated, arguments[3]))

    return sums(array, types.intp, types.intp, factors, sums), codegen


@intrinsic
def sum_lane_pairs(_: object, vector: VectorType) -> IntrinsicDefinition:
    """Return the sums of adjacent int16 lanes, as float32."""
    lanes = vector.lanes // 2

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        words = builder.bitcast(value, ir.VectorType(I32, lanes))
        shift = words.type([16] * lanes)
        low, high = (builder.ashr(half, shift) for half in (builder.shl(words, shift), words))
        return builder.sitofp(builder.add(low, high), ir.VectorType(ir.FloatType(), lanes))

    return type_lanewise_operation(emit, vector, result=lambda _: VectorType(types.float32, lanes))


@intrinsic
def store_bytes(
    _: object, array: types.Array, row: types.Integer, column: types.Integer, vector: VectorType
) -> IntrinsicDefinition:
    """Write the lowest byte of each float32 lane, starting at `array[row, column]`."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Sequence[ir.Value]
    ) -> None:
        words = builder.bitcast(arguments[3], ir.VectorType(I32, vector.lanes))
        pointer = emit_pointer(context, builder, array, *arguments[:3])
        emit_store(builder, pointer, builder.trunc(words, ir.VectorType(_I8, vector.lanes)))

    return types.void(array, types.intp, types.intp, vector), codegen
