"""A vector type for numba, so that a formula is written once and runs on many samples at a time.

A vector spans a few of the CPU's registers; LLVM maps it onto AVX-512, AVX2 or NEON. Vectors
support `+ - * / < ==` with each other and with scalars. Loads and stores address a 2-D array whose
rows are contiguous, and check no bounds.
"""

from urbanchunks.engine.kernels.simd.arithmetic import (
    exp2_integer,
    floor_log2,
    get_mask_bits,
    maximum,
    minimum,
    pop_lowest_bit,
    reduce_max,
    reduce_min,
    reduce_sum,
    rint,
    sqrt,
    where,
)
from urbanchunks.engine.kernels.simd.integers import add_byte_products, store_bytes, sum_lane_pairs
from urbanchunks.engine.kernels.simd.memory import (
    add_folded,
    load,
    load_masked,
    load_repeated,
    load_stacked,
    prefetch_l1,
    prefetch_l2,
    store,
    store_register_sums,
    transpose_block,
)
from urbanchunks.engine.kernels.simd.vector import (
    CACHE_LINE_BYTES,
    REGISTER_BYTES,
    REGISTERS_PER_VECTOR,
    VECTOR_BYTES,
    VectorType,
    broadcast,
    get_lane_count,
)

__all__ = [
    "CACHE_LINE_BYTES",
    "REGISTERS_PER_VECTOR",
    "REGISTER_BYTES",
    "VECTOR_BYTES",
    "VectorType",
    "add_byte_products",
    "add_folded",
    "broadcast",
    "exp2_integer",
    "floor_log2",
    "get_lane_count",
    "get_mask_bits",
    "load",
    "load_masked",
    "load_repeated",
    "load_stacked",
    "maximum",
    "minimum",
    "pop_lowest_bit",
    "prefetch_l1",
    "prefetch_l2",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "rint",
    "sqrt",
    "store",
    "store_bytes",
    "store_register_sums",
    "sum_lane_pairs",
    "transpose_block",
    "where",
]
