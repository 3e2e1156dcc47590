"""Loads, stores, prefetches and transposition of vectors."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.extending import intrinsic

from urbanchunks.engine.kernels.simd.arithmetic import emit_add, emit_reduction
from urbanchunks.engine.kernels.simd.vector import (
    I32,
    I64,
    REGISTER_BYTES,
    REGISTERS_PER_VECTOR,
    Emitter,
    IntrinsicDefinition,
    VectorType,
    emit_concatenation,
    emit_intrinsic_call,
    emit_shuffle,
    emit_splat,
    format_type_suffix,
    get_element_bits,
    get_register_type,
    get_vector_type,
)

_INDEX_PAIR_TYPE = types.UniTuple(types.intp, 2)


def emit_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    array: ir.Value,
    row: ir.Value,
    column: ir.Value,
) -> ir.Value:
    fields = context.make_array(array_type)(context, builder, array)
    offset = builder.mul(row, builder.extract_value(fields.strides, 0))
    start = builder.gep(builder.bitcast(fields.data, ir.IntType(8).as_pointer()), [offset])
    return builder.gep(builder.bitcast(start, fields.data.type), [column])


def _emit_load(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    vector_type: ir.VectorType,
    lane_count: ir.Value | None = None,
) -> ir.Value:
    """Load a vector; with `lane_count`, read only that many lanes and leave the rest 0."""
    pointer = builder.bitcast(pointer, vector_type.as_pointer())
    if lane_count is None:
        return builder.load(pointer, align=1)
    width = vector_type.count
    lane_indices = ir.VectorType(I32, width)(list(range(width)))
    mask = builder.icmp_signed(
        "<", lane_indices, emit_splat(builder, builder.trunc(lane_count, I32), width)
    )
    name = f"llvm.masked.load.{format_type_suffix(vector_type)}.p0"
    return emit_intrinsic_call(builder, name, vector_type, pointer, I32(1), mask, vector_type(None))


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def _type_memory_access(
    result: types.Type, emit: Emitter, array: types.Array, *rest: types.Type
) -> IntrinsicDefinition:
    """Type an operation on the memory at `array[row, column]`."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        pointer = emit_pointer(context, builder, array, *arguments[:3])
        return emit(
            builder, pointer, context.get_value_type(get_vector_type(array)), *arguments[3:]
        )

    return result(array, types.intp, types.intp, *rest), codegen


@intrinsic
def load(
    _: object, array: types.Array, row: types.Integer, column: types.Integer
) -> IntrinsicDefinition:
    """Return the vector that starts at `array[row, column]`."""
    return _type_memory_access(get_vector_type(array), _emit_load, array)


@intrinsic
def load_masked(
    _: object,
    array: types.Array,
    row: types.Integer,
    column: types.Integer,
    lane_count: types.Integer,
) -> IntrinsicDefinition:
    """Like `load`, but read only `lane_count` lanes. The others are 0."""
    return _type_memory_access(get_vector_type(array), _emit_load, array, types.intp)


@intrinsic
def store(
    _: object, array: types.Array, row: types.Integer, column: types.Integer, vector: VectorType
) -> IntrinsicDefinition:
    """Write `vector` starting at `array[row, column]`."""
    return _type_memory_access(
        types.void, lambda b, pointer, _, v: emit_store(b, pointer, v), array, vector
    )


@intrinsic
def add_folded(
    _: object, array: types.Array, row: types.Integer, column: types.Integer, vector: VectorType
) -> IntrinsicDefinition:
    """Sum `vector` down to one register, and add that starting at `array[row, column]`."""

    def emit(builder: ir.IRBuilder, pointer: ir.Value, _: object, value: ir.Value) -> None:
        folded = emit_reduction(
            builder, value, REGISTER_BYTES * 8 // get_element_bits(value.type), emit_add
        )
        emit_store(
            builder, pointer, emit_add(builder, folded, _emit_load(builder, pointer, folded.type))
        )

    return _type_memory_access(types.void, emit, array, vector)


def _create_stacked_load(row_step: int) -> Callable[..., ir.Value]:
    def typer(
        _: object, array: types.Array, row: types.Integer, column: types.Integer
    ) -> IntrinsicDefinition:
        def codegen(
            context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Sequence[ir.Value]
        ) -> ir.Value:
            values, first, start_column = arguments
            rows = [
                builder.add(first, I64(row_step * step)) for step in range(REGISTERS_PER_VECTOR)
            ]
            register = get_register_type(context, array)
            parts = [
                _emit_load(
                    builder,
                    emit_pointer(context, builder, array, values, row, start_column),
                    register,
                )
                for row in rows
            ]
            return emit_concatenation(builder, parts)

        return get_vector_type(array)(array, types.intp, types.intp), codegen

    return intrinsic(typer)


# Fill a vector's registers from `array[row, column]`: from consecutive rows, or from one row.
load_stacked, load_repeated = _create_stacked_load(1), _create_stacked_load(0)


@intrinsic
def store_register_sums(
    _: object, array: types.Array, row: types.Integer, column: types.Integer, vector: VectorType
) -> IntrinsicDefinition:
    """Write the total of each of `vector`'s registers, starting at `array[row, column]`."""

    def emit(builder: ir.IRBuilder, pointer: ir.Value, _: object, value: ir.Value) -> None:
        while (count := value.type.count) > REGISTERS_PER_VECTOR:
            half = count // REGISTERS_PER_VECTOR // 2
            low = [lane for lane in range(count) if lane // half % 2 == 0]
            halves = (
                emit_shuffle(builder, value, value, [n + offset for n in low])
                for offset in (0, half)
            )
            value = emit_add(builder, *halves)
        emit_store(builder, pointer, value)

    return _type_memory_access(types.void, emit, array, vector)


def _create_prefetch(locality: int) -> Callable[..., ir.Value]:
    def codegen(
        _: object, builder: ir.IRBuilder, __: object, arguments: Sequence[ir.Value]
    ) -> None:
        pointer = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())
        emit_intrinsic_call(
            builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1)
        )

    return intrinsic(lambda _, address: (types.void(types.intp), codegen))


# Prefetch the cache line at a byte address, which need not be valid, into the L1 or L2 cache.
prefetch_l1, prefetch_l2 = _create_prefetch(3), _create_prefetch(2)


@intrinsic
def transpose_block(
    _: object,
    source: types.Array,
    source_index: types.BaseTuple,
    last_index: types.BaseTuple,
    target: types.Array,
    target_index: types.BaseTuple,
) -> IntrinsicDefinition:
    """Transpose a register-wide square from `source[source_index]` to `target[target_index]`.

    Nothing past the row and column `last_index` is read: later rows repeat the last row, and later
    columns are 0.
    """
    side = REGISTER_BYTES * 8 // source.dtype.bitwidth

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Sequence[ir.Value]
    ) -> None:
        (row, column), (last_row, last_column), (first_target_row, target_column) = (
            cgutils.unpack_tuple(builder, arguments[position]) for position in (1, 2, 4)
        )
        register = get_register_type(context, source)
        count = builder.add(builder.sub(last_column, column), I64(1))
        rows = []
        for step in range(side):
            source_row = builder.add(row, I64(step))
            clamped_row = builder.select(
                builder.icmp_signed("<", source_row, last_row), source_row, last_row
            )
            pointer = emit_pointer(context, builder, source, arguments[0], clamped_row, column)
            rows.append(_emit_load(builder, pointer, register, count))
        half = side // 2
        interleaved_lanes = [lane + offset for lane in range(side) for offset in (0, side)]
        for _round in range(side.bit_length() - 1):
            rows = [
                emit_shuffle(builder, rows[step], rows[step + half], indices)
                for step in range(half)
                for indices in (interleaved_lanes[:side], interleaved_lanes[side:])
            ]
        for step, value in enumerate(rows):
            target_row = builder.add(first_target_row, I64(step))
            emit_store(
                builder,
                emit_pointer(context, builder, target, arguments[3], target_row, target_column),
                value,
            )

    return types.void(source, _INDEX_PAIR_TYPE, _INDEX_PAIR_TYPE, target, _INDEX_PAIR_TYPE), codegen
