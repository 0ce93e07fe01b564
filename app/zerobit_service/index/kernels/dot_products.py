"""Integer dot products of int8 vectors with one query, as LLVM IR.

The intrinsics that take padded queries read whole multiples of `QUERY_PADDING` elements. They read past the end of a
row, where the query is zero, and so also past the last row: the vectors must be followed by padding rows.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from zerobit_service.index.kernels.jit import CPU_FEATURES
from zerobit_service.index.kernels.simd import (
    CACHE_LINE_BYTES,
    I32,
    I64,
    LANE_COUNT,
    emit_broadcast,
    emit_call,
    emit_element_pointer,
    emit_pairwise_add,
    emit_shuffle,
    emit_vector,
    intrinsic,
)

QUERY_PADDING = 2 * CACHE_LINE_BYTES  # a padded query's length is a multiple of this
TILE_ROW_COUNT = 4 * LANE_COUNT  # their accumulators fill half of AVX2's registers

REGISTER_BYTES = 64 if "+avx512vnni" in CPU_FEATURES else 32  # of the operands of `_emit_byte_multiply_add`

I16 = ir.IntType(16)
# Each of these types fills one cache line.
INT16_VECTOR = ir.VectorType(I16, CACHE_LINE_BYTES // 2)
INT32_VECTOR = ir.VectorType(I32, LANE_COUNT)
FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)

WIDE_INT32_VECTOR = ir.VectorType(I32, INT16_VECTOR.count)


def _emit_vector_load(builder: Any, pointer: Any, offset: Any, vector_type: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), vector_type.as_pointer()), align=1)


def _emit_partial_dot_products(
    builder: Any, row_pointers: list[Any], query_pointer: Any, length: Any, step: int
) -> list[Any]:
    """Multiply the first `length` elements of each int8 row by an int16 query, `step` elements per iteration.

    Returns one `INT32_VECTOR` per row, whose lanes sum to its dot product. `length` must be a multiple of `step`,
    and `step` of `WIDE_INT32_VECTOR.count`.
    """

    def emit_widening_load(pointer: Any, offset: Any) -> Any:
        vector_type = ir.VectorType(pointer.type.pointee, WIDE_INT32_VECTOR.count)
        return builder.sext(_emit_vector_load(builder, pointer, offset, vector_type), WIDE_INT32_VECTOR)

    accumulators = [cgutils.alloca_once_value(builder, INT32_VECTOR(None)) for _ in row_pointers]
    with cgutils.for_range_slice(builder, I64(0), length, I64(step)) as (start, _):
        for unrolled_offset in range(0, step, WIDE_INT32_VECTOR.count):
            offset = builder.add(start, I64(unrolled_offset))
            query_values = emit_widening_load(query_pointer, offset)
            for row_pointer, accumulator in zip(row_pointers, accumulators, strict=True):
                # On most CPUs, the multiplication and the addition of adjacent lanes are one instruction (pmaddwd).
                pair_sums = emit_pairwise_add(
                    builder, builder.mul(emit_widening_load(row_pointer, offset), query_values)
                )
                builder.store(builder.add(builder.load(accumulator), pair_sums), accumulator)
    return [builder.load(accumulator) for accumulator in accumulators]


@intrinsic
def compute_dot_product(_: Any, vectors: Any, row: Any, queries: Any, query_index: Any) -> Any:
    """Return the int32 `vectors[row] @ queries[query_index]`.

    `vectors` is int8 `(rows, dims)` and `queries` is int16 `(queries, padded dims)`. Both are contiguous.
    """

    def emit_body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_array, query_array = (context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 2))
        dims, padded_dims = (builder.extract_value(array.shape, 1) for array in (vector_array, query_array))
        row_pointer = builder.gep(vector_array.data, [builder.mul(args[1], dims)])
        query_pointer = builder.gep(query_array.data, [builder.mul(args[3], padded_dims)])
        (partial_sums,) = _emit_partial_dot_products(builder, [row_pointer], query_pointer, padded_dims, QUERY_PADDING)
        return emit_call(builder, f"llvm.vector.reduce.add.v{LANE_COUNT}i32", I32, partial_sums)

    return types.int32(vectors, types.int64, queries, types.int64), emit_body


@intrinsic
def compute_dot_products(_: Any, vectors: Any, rows: Any, queries: Any, query_index: Any) -> Any:
    """Return the tuple of int32 `vectors[row] @ queries[query_index]` for a tuple of 2, 4 or 8 `rows`.

    `vectors` is int8 `(rows, dims)` and `queries` is int16 `(queries, dims)`. Both are contiguous and need no padding.
    """
    row_count, step = rows.count, WIDE_INT32_VECTOR.count
    result_type = types.UniTuple(types.int32, row_count)

    def emit_body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        dims = builder.extract_value(context.make_array(vectors)(context, builder, args[0]).shape, 1)
        row_pointers = [
            emit_element_pointer(context, builder, vectors, args[0], builder.mul(row, dims))
            for row in cgutils.unpack_tuple(builder, args[1])
        ]
        query_pointer = emit_element_pointer(context, builder, queries, args[2], builder.mul(args[3], dims))
        tail_start = builder.and_(dims, I64(-step))
        sums = _emit_partial_dot_products(builder, row_pointers, query_pointer, tail_start, step)

        while sums[0].type.count * len(sums) > row_count:  # the rows share the horizontal additions
            pairs = zip(sums[::2], sums[1::2], strict=True) if len(sums) > 1 else [(sums[0], sums[0])]
            lane_count = sums[0].type.count * min(len(sums), 2)
            sums = [
                builder.add(*(emit_shuffle(builder, *pair, range(i, lane_count, 2)) for i in (0, 1))) for pair in pairs
            ]

        accumulator = cgutils.alloca_once_value(builder, sums[0])
        with cgutils.for_range_slice(builder, tail_start, dims, I64(1)) as (offset, _):
            query_value, *row_values = (
                builder.sext(builder.load(builder.gep(pointer, [offset])), I32)
                for pointer in (query_pointer, *row_pointers)
            )
            products = builder.mul(emit_vector(builder, row_values), emit_broadcast(builder, query_value, row_count))
            builder.store(builder.add(builder.load(accumulator), products), accumulator)
        totals = builder.load(accumulator)
        scalars = [builder.extract_element(totals, I32(i)) for i in range(row_count)]
        return context.make_tuple(builder, result_type, scalars)

    return result_type(vectors, rows, queries, types.int64), emit_body


@intrinsic
def compute_tile_dot_products(_: Any, tile: Any, queries: Any, query_index: Any, out: Any) -> Any:
    """Write the dot products of `TILE_ROW_COUNT` rows with `queries[query_index]` to int32 `out`.

    `tile` is int16 `(dims / 2, TILE_ROW_COUNT, 2)` and `queries` is int16 `(queries, dims)`. Both are contiguous.
    In that layout each row has its own lane, so there is no widening and no horizontal addition.
    """

    def emit_body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        dims = builder.extract_value(context.make_array(queries)(context, builder, args[1]).shape, 1)
        tile_pointer = emit_element_pointer(context, builder, tile, args[0], I64(0))
        query_pointer = emit_element_pointer(context, builder, queries, args[1], builder.mul(args[2], dims))
        first_rows = range(0, TILE_ROW_COUNT, LANE_COUNT)
        accumulators = [cgutils.alloca_once_value(builder, INT32_VECTOR(None)) for _ in first_rows]
        with cgutils.for_range_slice(builder, I64(0), dims, I64(2)) as (column, _):
            pairs = emit_broadcast(builder, _emit_vector_load(builder, query_pointer, column, I32), LANE_COUNT)
            query_values = builder.sext(builder.bitcast(pairs, INT16_VECTOR), WIDE_INT32_VECTOR)
            for first_row, accumulator in zip(first_rows, accumulators, strict=True):
                offset = builder.add(builder.mul(column, I64(TILE_ROW_COUNT)), I64(2 * first_row))
                values = builder.sext(_emit_vector_load(builder, tile_pointer, offset, INT16_VECTOR), WIDE_INT32_VECTOR)
                pair_sums = emit_pairwise_add(builder, builder.mul(values, query_values))
                builder.store(builder.add(builder.load(accumulator), pair_sums), accumulator)
        for first_row, accumulator in zip(first_rows, accumulators, strict=True):
            out_pointer = emit_element_pointer(context, builder, out, args[3], I64(first_row))
            builder.store(builder.load(accumulator), builder.bitcast(out_pointer, INT32_VECTOR.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.none(tile, queries, types.int64, out), emit_body


def _emit_byte_multiply_add(builder: Any, accumulator: Any, magnitudes: Any, values: Any) -> Any:
    """Add four products of 7-bit `magnitudes` and int8 `values` to each int32 lane of `accumulator`.

    LLVM does not select x86's instructions for this pattern (vpdpbusd, pmaddubsw), so they are called by name.
    """
    operands, pair_type = (magnitudes, values), ir.VectorType(I16, REGISTER_BYTES // 2)
    if "+avx512vnni" in CPU_FEATURES:
        packed_operands = (builder.bitcast(operand, INT32_VECTOR) for operand in operands)
        return emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", INT32_VECTOR, accumulator, *packed_operands)
    if "+avx2" in CPU_FEATURES:
        pair_sums = emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", pair_type, *operands)
    else:
        wide_type = ir.VectorType(I16, REGISTER_BYTES)
        pair_sums = emit_pairwise_add(builder, builder.mul(*(builder.sext(operand, wide_type) for operand in operands)))
    wide_pair_sums = builder.sext(pair_sums, ir.VectorType(I32, pair_type.count))
    return builder.add(accumulator, emit_pairwise_add(builder, wide_pair_sums))


def _emit_horizontal_sums(builder: Any, emit_row_sums: Callable[[int], Any], rows: range) -> Any:
    """Reduce one vector for each of `rows` to one vector, sharing the additions.

    If there are as many rows as lanes, lane i is the sum for `rows[i]`. The order is depth-first, to use few registers.
    """
    if len(rows) == 1:
        return emit_row_sums(rows[0])
    first, second = (_emit_horizontal_sums(builder, emit_row_sums, half) for half in (rows[::2], rows[1::2]))
    lane_count, bit = first.type.count, rows.step
    # Lanes whose index has `bit` set take the second vector. One shuffle is a blend, which is cheaper than the other.
    shuffles = ([(i ^ flip) + lane_count * bool(i & bit) for i in range(lane_count)] for flip in (0, bit))
    return builder.add(*(emit_shuffle(builder, first, second, lanes) for lanes in shuffles))


@intrinsic
def compute_approximate_cosines(
    _: Any,
    vectors: Any,
    inverse_norms: Any,
    first_row: Any,
    int8_queries: Any,
    query_index: Any,
    offset: Any,
    scale: Any,
    out: Any,
) -> Any:
    """Write `(dot product + offset) * inverse norm * scale` to float32 `out`, for `LANE_COUNT` rows from `first_row`.

    `vectors` is int8 `(rows, dims)` and `inverse_norms` is float32 `(rows,)`. `int8_queries` is int8
    `(queries, 2, padded dims)`: the magnitudes of a query's elements, then sign masks (-1 if negative, else 0).
    A sign is applied by XOR, which turns a row's element v into -v - 1; `offset` must compensate for the -1.
    """

    def emit_body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_array, query_array = (context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 3))
        dims = builder.extract_value(vector_array.shape, 1)
        padded_dims = builder.extract_value(query_array.shape, 2)
        row_pointer = builder.gep(vector_array.data, [builder.mul(args[2], dims)])
        query_pointer = builder.gep(query_array.data, [builder.mul(builder.mul(args[4], I64(2)), padded_dims)])

        byte_vector, lane_count = ir.VectorType(ir.IntType(8), REGISTER_BYTES), REGISTER_BYTES // 4
        accumulator = cgutils.alloca_once_value(builder, emit_broadcast(builder, args[5], LANE_COUNT))
        with cgutils.for_range_slice(builder, I64(0), padded_dims, I64(QUERY_PADDING)) as (start, _):
            columns = [builder.add(start, I64(offset)) for offset in range(0, QUERY_PADDING, REGISTER_BYTES)]
            query_parts = [
                [
                    _emit_vector_load(builder, query_pointer, i, byte_vector)
                    for i in (column, builder.add(column, padded_dims))
                ]
                for column in columns
            ]

            def emit_row_sums(row: int) -> Any:
                sums, row_offset = ir.VectorType(I32, lane_count)(None), builder.mul(dims, I64(row))
                for column, (magnitudes, signs) in zip(columns, query_parts, strict=True):
                    values = _emit_vector_load(builder, row_pointer, builder.add(row_offset, column), byte_vector)
                    sums = _emit_byte_multiply_add(builder, sums, magnitudes, builder.xor(values, signs))
                return sums

            groups = [
                _emit_horizontal_sums(builder, emit_row_sums, range(row, row + lane_count))
                for row in range(0, LANE_COUNT, lane_count)
            ]
            totals = emit_shuffle(builder, groups[0], groups[-1], range(LANE_COUNT))
            builder.store(builder.add(builder.load(accumulator), totals), accumulator)

        norm_pointer = emit_element_pointer(context, builder, inverse_norms, args[1], I64(0))
        row_factors = _emit_vector_load(builder, norm_pointer, args[2], FLOAT32_VECTOR)
        cosines = builder.fmul(builder.sitofp(builder.load(accumulator), FLOAT32_VECTOR), row_factors)
        cosines = builder.fmul(cosines, emit_broadcast(builder, args[6], LANE_COUNT))
        out_pointer = emit_element_pointer(context, builder, out, args[7], I64(0))
        builder.store(cosines, builder.bitcast(out_pointer, FLOAT32_VECTOR.as_pointer()), align=4)
        return context.get_dummy_value()

    argument_types = vectors, inverse_norms, types.int64, int8_queries, types.int64, types.int32, types.float32, out
    return types.none(*argument_types), emit_body


@intrinsic
def compute_threshold_mask(_: Any, scores: Any, start: Any, count: Any, threshold: Any) -> Any:
    """Return a mask whose bit i is set if `i < count` and `scores[start + i] >= threshold`.

    `scores` is float32 `(n,)`. `LANE_COUNT` scores are always read.
    """

    def emit_body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        score_pointer = emit_element_pointer(context, builder, scores, args[0], I64(0))
        values = _emit_vector_load(builder, score_pointer, args[1], FLOAT32_VECTOR)
        is_match = builder.fcmp_ordered(">=", values, emit_broadcast(builder, args[3], LANE_COUNT))
        valid_count = emit_call(builder, "llvm.smin.i64", I64, args[2], I64(LANE_COUNT))
        valid_bits = builder.sub(builder.shl(I64(1), valid_count), I64(1))
        return builder.and_(builder.zext(builder.bitcast(is_match, ir.IntType(LANE_COUNT)), I64), valid_bits)

    return types.int64(scores, types.int64, types.int64, types.float32), emit_body
