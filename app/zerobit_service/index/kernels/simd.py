"""Helpers that emit LLVM IR, and the bit-level intrinsics that numba lacks.

The IR is portable: LLVM selects the instructions for each CPU. A *code* is a tuple of int64 words. Its length is part
of its numba type, so every code width compiles to an unrolled loop.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # the stubs count the typing context as an argument

LANE_COUNT = 16  # rows that one vectorised intrinsic processes
CACHE_LINE_BYTES = 64
I32, I64 = ir.IntType(32), ir.IntType(64)


def emit_call(builder: Any, function_name: str, return_type: Any, *args: Any) -> Any:
    signature = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, function_name), args)


def emit_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, flat_index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [flat_index])


def emit_shuffle(builder: Any, first: Any, second: Any, lane_indices: Any) -> Any:
    """Select `lane_indices` from the concatenation of the vectors `first` and `second`."""
    lane_indices = list(lane_indices)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lane_indices)), lane_indices))


def emit_pairwise_add(builder: Any, vector: Any) -> Any:
    """Compute `vector[0::2] + vector[1::2]`."""
    return builder.add(*(emit_shuffle(builder, vector, vector, range(start, vector.type.count, 2)) for start in (0, 1)))


def emit_vector(builder: Any, scalars: list[Any]) -> Any:
    vector = ir.Constant(ir.VectorType(scalars[0].type, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, I32(lane))
    return vector


def emit_broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    return emit_vector(builder, [scalar] * lane_count)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Prefetch for reading (0), into every cache level (3), as data (1)."""
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


@intrinsic
def popcount(_: Any, word: Any) -> Any:
    """Return the number of set bits in an int64 `word`."""
    return types.int64(word), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of an int64 `word`, which must not be zero."""
    return types.int64(word), lambda context, builder, signature, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def prefetch(_: Any, array: Any, flat_index: Any) -> Any:
    """Prefetch the cache line of `array.flat[flat_index]`. An index out of range is harmless."""

    def emit_body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_prefetch(builder, emit_element_pointer(context, builder, array, *args))
        return context.get_dummy_value()

    return types.none(array, types.int64), emit_body


@intrinsic
def load_code(_: Any, codes: Any, row: Any, code_template: Any) -> Any:
    """Return `codes[row]` as a tuple. `codes` is contiguous int64 `(rows, len(code_template))`."""
    word_count = code_template.count
    code_type = types.UniTuple(types.int64, word_count)

    def emit_body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row_pointer = emit_element_pointer(context, builder, codes, args[0], builder.mul(args[1], I64(word_count)))
        words = [builder.load(builder.gep(row_pointer, [I64(i)])) for i in range(word_count)]
        return context.make_tuple(builder, code_type, words)

    return code_type(codes, types.int64, code_template), emit_body


@intrinsic
def compute_hamming_distance(_: Any, codes: Any, row: Any, query: Any) -> Any:
    """Return the Hamming distance from `codes[row]` to `query`. `codes` is contiguous int64 `(rows, len(query))`."""

    def emit_body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row_pointer = emit_element_pointer(context, builder, codes, args[0], builder.mul(args[1], I64(query.count)))
        distance = I64(0)
        for i, query_word in enumerate(cgutils.unpack_tuple(builder, args[2])):
            stored_word = builder.load(builder.gep(row_pointer, [I64(i)]))
            distance = builder.add(distance, builder.ctpop(builder.xor(stored_word, query_word)))
        return distance

    return types.int64(codes, types.int64, query), emit_body


def _emit_limit_mask(builder: Any, distances: Any, limit: Any) -> Any:
    """Return an int64 whose bit i is set if lane i of the int32 vector `distances` is below the int64 `limit`."""
    is_match = builder.icmp_signed("<", distances, emit_broadcast(builder, builder.trunc(limit, I32), LANE_COUNT))
    return builder.zext(builder.bitcast(is_match, ir.IntType(LANE_COUNT)), I64)


@intrinsic
def compute_distance_mask(_: Any, codes: Any, row: Any, query: Any, limit: Any) -> Any:
    """Return a mask whose bit i is set if the Hamming distance from `codes[row + i]` to `query` is below `limit`.

    `codes` is contiguous int64 `(rows, len(query))`. `LANE_COUNT` rows are always read.
    """
    word_count = query.count

    def emit_body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        block_type = ir.VectorType(I64, LANE_COUNT * word_count)
        row_pointer = emit_element_pointer(context, builder, codes, args[0], builder.mul(args[1], I64(word_count)))
        block = builder.load(builder.bitcast(row_pointer, block_type.as_pointer()), align=8)
        differing_bits = builder.xor(block, emit_vector(builder, cgutils.unpack_tuple(builder, args[2]) * LANE_COUNT))
        counts = emit_call(builder, f"llvm.ctpop.v{block_type.count}i64", block_type, differing_bits)
        counts = builder.trunc(counts, ir.VectorType(I32, block_type.count))
        counts_per_row = word_count
        while counts_per_row % 2 == 0:  # adding adjacent lanes is cheaper than a strided shuffle
            counts_per_row //= 2
            counts = emit_pairwise_add(builder, counts)
        distances = emit_shuffle(builder, counts, counts, range(0, counts.type.count, counts_per_row))
        for i in range(1, counts_per_row):
            addend = emit_shuffle(builder, counts, counts, range(i, counts.type.count, counts_per_row))
            distances = builder.add(distances, addend)
        return _emit_limit_mask(builder, distances, args[3])

    return types.int64(codes, types.int64, query, types.int64), emit_body


@intrinsic
def compute_split_distance_mask(_: Any, parts: Any, row: Any, query_parts: Any, limit: Any) -> Any:
    """Like `compute_distance_mask`, for codes that are split into `parts`.

    `parts` is a tuple of contiguous `(rows,)` arrays of up to 32 bits, and `query_parts` has an int64 for each.
    """

    def emit_body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        distance_type = ir.VectorType(I32, LANE_COUNT)
        distances = ir.Constant(distance_type, None)
        arrays, query_values = cgutils.unpack_tuple(builder, args[0]), cgutils.unpack_tuple(builder, args[2])
        for array_type, array, query_value in zip(parts, arrays, query_values, strict=True):
            block_type = ir.VectorType(ir.IntType(array_type.dtype.bitwidth), LANE_COUNT)
            row_pointer = emit_element_pointer(context, builder, array_type, array, args[1])
            block = builder.load(builder.bitcast(row_pointer, block_type.as_pointer()), align=1)
            query = emit_broadcast(builder, builder.trunc(query_value, block_type.element), LANE_COUNT)
            function_name = f"llvm.ctpop.v{LANE_COUNT}{block_type.element}"
            counts = emit_call(builder, function_name, block_type, builder.xor(block, query))
            distances = builder.add(distances, builder.zext(counts, distance_type))
        return _emit_limit_mask(builder, distances, args[3])

    return types.int64(parts, types.int64, query_parts, types.int64), emit_body
