"""A bit-sliced copy of long codes, which lets a scan read at most half of the bits, for 512 rows at a time.

With B bits, let Z be the number of zeros in a code, and S its number of ones among the planes where the query q has
its less frequent bit value. With T = 2S + Z, the Hamming distance is B + |q| - T if that value is one, and T - B + |q|
if it is zero. Carry-save adders compute T for a whole block, with one vector for each of its binary digits, starting
from the stored digits of Z.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from zerobit_service.index.kernels.jit import jit_kernel
from zerobit_service.index.kernels.simd import (
    I64,
    emit_broadcast,
    emit_element_pointer,
    emit_prefetch,
    intrinsic,
    popcount,
)

PLANE_BLOCK_ROWS = 512  # so that each plane of a block is one cache line
WORDS_PER_PLANE = PLANE_BLOCK_ROWS // 64
COUNTER_BITS = 11  # binary digits of T and Z. The top digit of Z is always zero, so it pads the list of planes to sum.
PLANES_PER_ADDER_TREE = 16
# A plan is an int64 array with these header fields, followed by the word offsets of the planes to sum.
PLAN_FLIP_MASK, PLAN_GROUP_COUNT, PLAN_LIMIT_OFFSET, PLAN_HEADER_SIZE = range(4)


def build_bit_planes(code_words: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield named chunks of the int64 `(blocks, COUNTER_BITS + B, WORDS_PER_PLANE)` planes of `(rows, words)` codes."""
    word_count = code_words.shape[1]
    chunk_rows = 32 * PLANE_BLOCK_ROWS
    for start in range(0, len(code_words), chunk_rows):
        chunk = code_words[start : start + chunk_rows]
        padded_codes = np.zeros((-(-len(chunk) // PLANE_BLOCK_ROWS) * PLANE_BLOCK_ROWS, word_count), np.uint64)
        padded_codes[: len(chunk)] = chunk.view(np.uint64)
        zero_counts = np.bitwise_count(~padded_codes).sum(axis=1, dtype=np.uint64, keepdims=True)
        planes = _transpose_bits(np.hstack([zero_counts, padded_codes]).reshape(-1, PLANE_BLOCK_ROWS, word_count + 1))
        yield "planes", np.delete(planes, slice(COUNTER_BITS, 64), axis=1).view(np.int64)


def _transpose_bits(blocks: np.ndarray) -> np.ndarray:
    """Transpose uint64 `(blocks, PLANE_BLOCK_ROWS, words)` to `(blocks, 64 * words, WORDS_PER_PLANE)`.

    Each 64 by 64 bit matrix is transposed by recursively swapping its off-diagonal submatrices.
    """
    matrices = blocks.reshape(len(blocks), WORDS_PER_PLANE, 64, -1).transpose(2, 0, 3, 1).copy()
    for shift in (32, 16, 8, 4, 2, 1):
        low_rows, high_rows = matrices.reshape(32 // shift, 2, -1).transpose(1, 0, 2)
        delta = (low_rows >> shift ^ high_rows) & np.uint64((2**64 - 1) // (2**shift + 1))
        low_rows ^= delta << shift
        high_rows ^= delta
    return matrices.transpose(1, 2, 0, 3).reshape(len(blocks), -1, WORDS_PER_PLANE)


@jit_kernel
def build_plane_plan(query: tuple[int, ...], plan: np.ndarray) -> None:
    """Fill int64 `(PLAN_HEADER_SIZE + B,)` `plan` with the planes where `query` has its less frequent bit value."""
    bit_count = 64 * len(query)
    one_count = 0
    for word in query:
        one_count += popcount(word)
    minority_value = int(2 * one_count < bit_count)
    plan[PLAN_HEADER_SIZE:] = (COUNTER_BITS - 1) * WORDS_PER_PLANE
    plane_count = 0
    for bit in range(bit_count):
        if query[bit >> 6] >> (bit & 63) & 1 == minority_value:
            plan[PLAN_HEADER_SIZE + plane_count] = (COUNTER_BITS + bit) * WORDS_PER_PLANE
            plane_count += 1
    # Complementing T reduces the first case to the second: distance < limit if T < limit + plan[PLAN_LIMIT_OFFSET].
    plan[PLAN_FLIP_MASK] = -minority_value
    plan[PLAN_GROUP_COUNT] = -(-plane_count // PLANES_PER_ADDER_TREE)
    plan[PLAN_LIMIT_OFFSET] = (
        (1 << COUNTER_BITS) - 1 - bit_count - one_count if minority_value else bit_count - one_count
    )


@intrinsic
def match_plane_block(
    _: Any, planes: Any, block_offset: Any, prefetch_distance: Any, plan: Any, limit: Any, out: Any
) -> Any:
    """Set a bit in int64 `(WORDS_PER_PLANE,)` `out` for each row of a block whose distance is below `limit`.

    The block starts at `planes.flat[block_offset]`. Unless `prefetch_distance` is zero, the whole block that many words
    later is prefetched, because sequential reads from memory are much faster than scattered ones. Returns whether any
    bit is set.
    """

    def emit_body(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        plane_type = ir.VectorType(I64, WORDS_PER_PLANE)
        block_pointer = emit_element_pointer(context, builder, planes, args[0], args[1])

        def load_plan_field(index: Any) -> Any:
            return builder.load(emit_element_pointer(context, builder, plan, args[3], index))

        def load_plane(offset: Any) -> Any:
            return builder.load(builder.bitcast(builder.gep(block_pointer, [offset]), plane_type.as_pointer()), align=8)

        def prefetch_planes(first_plane: Any, plane_count: int) -> None:
            with builder.if_then(builder.icmp_signed("!=", args[2], I64(0))):
                offset = builder.add(args[2], builder.mul(first_plane, I64(WORDS_PER_PLANE)))
                pointer = builder.gep(block_pointer, [offset])
                for i in range(plane_count):
                    emit_prefetch(builder, builder.gep(pointer, [I64(i * WORDS_PER_PLANE)]))

        prefetch_planes(I64(0), COUNTER_BITS)
        zero_count_digits = [load_plane(I64(i * WORDS_PER_PLANE)) for i in range(COUNTER_BITS)]
        digit_pointers = [cgutils.alloca_once_value(builder, digit) for digit in zero_count_digits]

        def add_planes(level: int, plan_indices: list[Any]) -> Any:
            """Add `2**level` planes into digits 1 to `level` with a tree of full adders, and return the carry."""
            if level == 0:
                return load_plane(load_plan_field(plan_indices[0]))
            middle = len(plan_indices) // 2
            left = add_planes(level - 1, plan_indices[:middle])
            right = add_planes(level - 1, plan_indices[middle:])
            digit = builder.load(digit_pointers[level])
            half_sum = builder.xor(left, right)
            builder.store(builder.xor(digit, half_sum), digit_pointers[level])
            return builder.or_(builder.and_(left, right), builder.and_(digit, half_sum))

        with cgutils.for_range(builder, load_plan_field(I64(PLAN_GROUP_COUNT))) as loop:
            start = builder.mul(loop.index, I64(PLANES_PER_ADDER_TREE))
            prefetch_planes(builder.add(builder.add(start, start), I64(COUNTER_BITS)), 2 * PLANES_PER_ADDER_TREE)
            carry = add_planes(
                PLANES_PER_ADDER_TREE.bit_length() - 1,
                [builder.add(start, I64(PLAN_HEADER_SIZE + i)) for i in range(PLANES_PER_ADDER_TREE)],
            )
            for digit_pointer in digit_pointers[PLANES_PER_ADDER_TREE.bit_length() :]:
                digit = builder.load(digit_pointer)
                builder.store(builder.xor(digit, carry), digit_pointer)
                carry = builder.and_(digit, carry)

        # T < bound unless T + (2**COUNTER_BITS - bound) carries out of the top digit.
        bound = builder.add(args[4], load_plan_field(I64(PLAN_LIMIT_OFFSET)))
        flip_mask = emit_broadcast(builder, load_plan_field(I64(PLAN_FLIP_MASK)), WORDS_PER_PLANE)
        addend = builder.sub(I64(1 << COUNTER_BITS), bound)
        addend = builder.select(builder.icmp_signed("<", addend, I64(0)), I64(0), addend)
        carry = ir.Constant(plane_type, None)
        for digit_index, digit_pointer in enumerate(digit_pointers):
            digit = builder.xor(builder.load(digit_pointer), flip_mask)
            extended_bit = builder.ashr(builder.shl(addend, I64(63 - digit_index)), I64(63))
            addend_digit = emit_broadcast(builder, extended_bit, WORDS_PER_PLANE)
            carry = builder.or_(builder.and_(digit, carry), builder.and_(addend_digit, builder.or_(digit, carry)))
        match_bitmap = builder.not_(carry)
        out_pointer = emit_element_pointer(context, builder, out, args[5], I64(0))
        builder.store(match_bitmap, builder.bitcast(out_pointer, plane_type.as_pointer()), align=8)
        has_match = builder.icmp_signed("!=", match_bitmap, ir.Constant(plane_type, None))
        lane_bits = builder.bitcast(has_match, ir.IntType(WORDS_PER_PLANE))
        return builder.icmp_unsigned("!=", lane_bits, lane_bits.type(0))

    return types.boolean(planes, types.int64, types.int64, plan, types.int64, out), emit_body
