"""The vector type, its width on this CPU, and the LLVM IR that all operations share."""

from collections.abc import Callable, Iterable, Sequence

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import intrinsic, models, register_model

# The features that numba compiles for, and keys its cache on. They are "" for a generic CPU.
CPU_FEATURES = (
    get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")
# Five accumulators and their operands must fit in the register file: 32 wide, or 16 on AVX2.
if "+avx512f" in CPU_FEATURES:
    REGISTER_BYTES, VECTOR_BYTES = 64, 256
elif "+avx" in CPU_FEATURES:
    REGISTER_BYTES, VECTOR_BYTES = 32, 64
else:
    REGISTER_BYTES, VECTOR_BYTES = 16, 64
REGISTERS_PER_VECTOR = VECTOR_BYTES // REGISTER_BYTES
CACHE_LINE_BYTES = 64

I32, I64 = ir.IntType(32), ir.IntType(64)

# What the typing function of a numba intrinsic returns: its signature and its code generator.
type IntrinsicDefinition = tuple[Signature, Callable[..., ir.Value]]
type Emitter = Callable[..., ir.Value]  # takes an IR builder and the operands


class VectorType(types.Type):
    """`lanes` numbers, or the booleans that compare them."""

    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(name=f"Vector({dtype}, {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def get_vector_type(prototype: types.Array | VectorType) -> VectorType:
    return VectorType(prototype.dtype, VECTOR_BYTES * 8 // prototype.dtype.bitwidth)


def get_register_type(context: BaseContext, prototype: types.Array | VectorType) -> ir.VectorType:
    lanes = REGISTER_BYTES * 8 // prototype.dtype.bitwidth
    return ir.VectorType(context.get_value_type(prototype.dtype), lanes)


def get_element_bits(vector_type: ir.VectorType) -> int:
    return 32 if vector_type.element == ir.FloatType() else 64


def emit_shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Iterable[int]) -> ir.Value:
    indices = list(lanes)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(indices)), indices))


def emit_concatenation(builder: ir.IRBuilder, parts: Sequence[ir.Value]) -> ir.Value:
    while len(parts) > 1:
        all_lanes = range(2 * parts[0].type.count)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [emit_shuffle(builder, low, high, all_lanes) for low, high in pairs]
    return parts[0]


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    single_lane = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return emit_shuffle(builder, single_lane, single_lane, [0] * lanes)


def emit_intrinsic_call(
    builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value
) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def format_type_suffix(vector_type: ir.VectorType) -> str:
    return f"v{vector_type.count}f{get_element_bits(vector_type)}"


@intrinsic
def get_lane_count(_: object, prototype: types.Array | VectorType) -> IntrinsicDefinition:
    """Return the number of lanes in a vector of the dtype of `prototype`."""
    return types.intp(prototype), lambda *_: I64(get_vector_type(prototype).lanes)


@intrinsic
def broadcast(
    _: object, prototype: types.Array | VectorType, scalar: types.Number
) -> IntrinsicDefinition:
    """Return a vector of the dtype of `prototype`, with `scalar` in every lane."""
    vector = get_vector_type(prototype)

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        value = context.cast(builder, arguments[1], scalar, vector.dtype)
        return emit_splat(builder, value, vector.lanes)

    return vector(prototype, scalar), codegen
