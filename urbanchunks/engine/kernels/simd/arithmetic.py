"""Operators, functions and reductions on vectors of floats."""

import operator
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, type_callable

from urbanchunks.engine.kernels.simd.vector import (
    I32,
    I64,
    Emitter,
    IntrinsicDefinition,
    VectorType,
    emit_intrinsic_call,
    emit_shuffle,
    emit_splat,
    format_type_suffix,
    get_element_bits,
)

type ResultTypeFunction = Callable[[VectorType], types.Type]


def type_lanewise_operation(
    emit: Emitter, *operands: types.Type, result: ResultTypeFunction | None = None
) -> IntrinsicDefinition:
    """Type an operation on vectors, with scalars broadcast to every lane."""
    vectors = [operand for operand in operands if isinstance(operand, VectorType)]
    vector_type = vectors[-1]

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        values = [
            value
            if isinstance(operand_type, VectorType)
            else emit_splat(
                builder,
                context.cast(builder, value, operand_type, vector_type.dtype),
                vector_type.lanes,
            )
            for value, operand_type in zip(arguments, signature.args, strict=True)
        ]
        return emit(builder, *values)

    return (result(vector_type) if result else vector_type)(*operands), codegen


def _register_operator(
    emit: Emitter, *operations: Callable[..., object], result: ResultTypeFunction | None = None
) -> None:
    """Overload the Python `operations` for vectors, with `emit` generating the code."""

    def typer(a: types.Type, b: types.Type) -> types.Type | None:
        if isinstance(a, VectorType) or isinstance(b, VectorType):
            return type_lanewise_operation(emit, a, b, result=result)[0].return_type
        return None

    def lower(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        return type_lanewise_operation(emit, *signature.args)[1](
            context, builder, signature, arguments
        )

    for operation in operations:
        type_callable(operation)(lambda _: typer)
        for operands in (
            (VectorType, VectorType),
            (VectorType, types.Number),
            (types.Number, VectorType),
        ):
            lower_builtin(operation, *operands)(lower)


def _get_mask_type(like: VectorType) -> VectorType:
    return VectorType(types.boolean, like.lanes)


def _emit_minimum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


_FMA_FLAGS = ("contract",)  # lets a * b + c become one instruction
_register_operator(
    lambda builder, a, b: builder.fadd(a, b, flags=_FMA_FLAGS), operator.add, operator.iadd
)
_register_operator(lambda builder, a, b: builder.fsub(a, b, flags=_FMA_FLAGS), operator.sub)
_register_operator(
    lambda builder, a, b: builder.fmul(a, b, flags=_FMA_FLAGS), operator.mul, operator.imul
)
_register_operator(lambda builder, a, b: builder.fdiv(a, b), operator.truediv)
_register_operator(
    lambda builder, a, b: builder.fcmp_ordered("<", a, b), operator.lt, result=_get_mask_type
)
_register_operator(
    lambda builder, a, b: builder.fcmp_ordered("==", a, b), operator.eq, result=_get_mask_type
)
minimum = intrinsic(lambda _, a, b: type_lanewise_operation(_emit_minimum, a, b))
maximum = intrinsic(lambda _, a, b: type_lanewise_operation(_emit_maximum, a, b))


@intrinsic
def where(_: object, mask: VectorType, a: types.Type, b: types.Type) -> IntrinsicDefinition:
    """Pick `a` in the lanes where `mask` holds, else `b`. One of the two is a vector."""
    return type_lanewise_operation(lambda builder, *values: builder.select(*values), mask, a, b)


@intrinsic
def sqrt(_: object, vector: VectorType) -> IntrinsicDefinition:
    """Return each lane's square root."""
    return type_lanewise_operation(
        lambda b, v: emit_intrinsic_call(b, f"llvm.sqrt.{format_type_suffix(v.type)}", v.type, v),
        vector,
    )


@intrinsic
def rint(_: object, vector: VectorType) -> IntrinsicDefinition:
    """Round each lane to an integer."""
    return type_lanewise_operation(
        lambda b, v: emit_intrinsic_call(b, f"llvm.rint.{format_type_suffix(v.type)}", v.type, v),
        vector,
    )


def _get_exponent_layout(vector_type: ir.VectorType) -> tuple[ir.VectorType, ir.Value, ir.Value]:
    """Return the matching integer vector type, and the IEEE exponent's position and bias."""
    bits, lanes = get_element_bits(vector_type), vector_type.count
    integer_type = ir.VectorType(ir.IntType(bits), lanes)
    shift, bias = (23, 127) if bits == 32 else (52, 1023)
    return integer_type, integer_type([shift] * lanes), integer_type([bias] * lanes)


@intrinsic
def floor_log2(_: object, vector: VectorType) -> IntrinsicDefinition:
    """Return the binary exponent of positive lanes."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        integer_type, shift, bias = _get_exponent_layout(value.type)
        biased_exponent = builder.lshr(builder.bitcast(value, integer_type), shift)
        return builder.sitofp(builder.sub(biased_exponent, bias), value.type)

    return type_lanewise_operation(emit, vector)


@intrinsic
def exp2_integer(_: object, vector: VectorType) -> IntrinsicDefinition:
    """Return 2 to the power of integer-valued lanes, which must be in the dtype's normal range."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        integer_type, shift, bias = _get_exponent_layout(value.type)
        biased_exponent = builder.add(builder.fptosi(value, integer_type), bias)
        return builder.bitcast(builder.shl(biased_exponent, shift), value.type)

    return type_lanewise_operation(emit, vector)


def emit_reduction(
    builder: ir.IRBuilder, value: ir.Value, lanes: int, combine: Emitter
) -> ir.Value:
    while value.type.count > lanes:
        half = value.type.count // 2
        low, high = (
            emit_shuffle(builder, value, value, range(offset, offset + half))
            for offset in (0, half)
        )
        value = combine(builder, low, high)
    return value


def emit_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fadd(a, b, flags=_FMA_FLAGS)


def _create_reduction(combine: Emitter) -> Callable[..., ir.Value]:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return builder.extract_element(emit_reduction(builder, value, 1, combine), I32(0))

    return intrinsic(
        lambda _, vector: type_lanewise_operation(emit, vector, result=lambda like: like.dtype)
    )


reduce_sum = _create_reduction(emit_add)
reduce_max = _create_reduction(_emit_maximum)
reduce_min = _create_reduction(_emit_minimum)


@intrinsic
def get_mask_bits(_: object, mask: VectorType) -> IntrinsicDefinition:
    """Return an unsigned integer whose bit i is set if `mask` holds in lane i."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return builder.zext(builder.bitcast(value, ir.IntType(mask.lanes)), I64)

    return type_lanewise_operation(emit, mask, result=lambda _: types.uint64)


@intrinsic
def pop_lowest_bit(_: object, bits: types.Integer) -> IntrinsicDefinition:
    """Return the index of the lowest set bit of `get_mask_bits`, and `bits` without it."""
    result = types.Tuple([types.intp, types.uint64])

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        index = builder.cttz(arguments[0], ir.IntType(1)(0))
        remaining = builder.and_(arguments[0], builder.sub(arguments[0], I64(1)))
        return context.make_tuple(builder, result, [index, remaining])

    return result(types.uint64), codegen
