"""Kernels for class logits, and for an online softmax whose state gives a row's prediction and any class's log-odds.

Logits are in bits (base 2). The state is three arrays of shape `(rows,)`:

- `argmax`, int32: the index of the class with the highest logit, or -1;
- `max_logit`, float32: that logit;
- `sum_exp`, float64: the sum of `2 ** (logit - floor(max_logit))` over the other classes.

Rescaling by a power of two is exact and the sum is a float64, so results do not depend on the order in which classes
were added. Replicas therefore agree.
"""

import math
from typing import Any

import numpy as np

from zerobit_service.index.kernels.dot_products import TILE_ROW_COUNT, compute_dot_products, compute_tile_dot_products
from zerobit_service.index.kernels.heap import (
    EMPTY_ENTRY,
    ENTRY_ROW_MASK,
    get_min_score,
    pack_entry,
    push_entry,
    unpack_score,
)
from zerobit_service.index.kernels.jit import jit_inline, jit_kernel
from zerobit_service.index.kernels.simd import CACHE_LINE_BYTES, prefetch

NO_LOGIT = -1e6  # the logit of an absent class
REMOVAL_SLACK_BITS = 1.25  # bounds the rise in a row's log-odds that `remove_classes` does not report
MIN_TILED_COMPONENTS = 24  # from which transposing a block of rows costs less than it saves
_MIN_EXPONENT: Any = np.float32(-1000)
_MAX_INT32 = np.int32(2**31 - 1)
BITS_PER_NAT = np.float32(1 / math.log(2))
# The Taylor series of 2 ** x about x = 0.5, highest degree first.
_EXP2_COEFFICIENTS = tuple(np.float32(2**0.5 * math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))


@jit_inline
def _compute_integer_exp2(exponent: float) -> float:
    """Return `2 ** max(exponent, -1000)` for an integer-valued `exponent`, by writing the float64 exponent field."""
    return np.int64(np.int64(np.int32(max(exponent, _MIN_EXPONENT)) + 1023) << 52).view(np.float64)


@jit_inline
def _compute_shifted_exp2(logit: float, shift: float) -> float:
    """Return `2 ** (logit - shift)` for an integer-valued `shift`.

    Unlike the math library's, this polynomial vectorises and gives the same result on every CPU.
    """
    integer_part = np.floor(np.float32(logit))
    x = np.float32(logit) - integer_part - np.float32(0.5)
    c6, c5, c4, c3, c2, c1, c0 = _EXP2_COEFFICIENTS
    mantissa = (((((c6 * x + c5) * x + c4) * x + c3) * x + c2) * x + c1) * x + c0
    return mantissa * _compute_integer_exp2(integer_part - shift)


@jit_inline
def _compute_maximum(first: np.float32, second: np.float32) -> np.float32:
    """The addition keeps LLVM from compiling an in-place maximum to a masked store, which is slow on AMD's CPUs."""
    return max(first, second) + np.float32(0)


@jit_inline
def _compute_floor_log2(value: float) -> np.int64:
    """Return `floor(log2(value))` for a positive `value`, by reading the float64 exponent field."""
    return (np.float64(value).view(np.int64) >> 52) - 1023


@jit_inline
def _compute_log_sum_exp(shift: float, shifted_sum: float, background_logit: float) -> float:
    """Return `log2(shifted_sum * 2**shift + 2**background_logit)`: the combined logit of the competing classes."""
    logit = shift + np.log2(shifted_sum)
    return np.logaddexp2(logit, background_logit) if background_logit > NO_LOGIT else logit


@jit_inline
def _multiply_rows(
    quantized: np.ndarray, start: int, row_count: int, weights: np.ndarray, class_index: int, products: np.ndarray
) -> None:
    """Write the dot products of `row_count` rows from `start` with one class's weights to int32 `products`."""
    dims, last_row = quantized.shape[1], len(quantized) - 1
    for i in range(0, row_count, 4):
        row = start + i
        if class_index == 0:
            for byte_offset in range(0, 4 * dims, CACHE_LINE_BYTES):
                prefetch(quantized, (row + 32) * dims + byte_offset)
        rows = row, min(row + 1, last_row), min(row + 2, last_row), min(row + 3, last_row)
        products[i], products[i + 1], products[i + 2], products[i + 3] = compute_dot_products(
            quantized, rows, weights, class_index
        )


@jit_kernel
def compute_logits(
    quantized: np.ndarray,
    scales: np.ndarray,
    code_only: np.ndarray,
    weights: np.ndarray,
    gains: np.ndarray,
    biases: np.ndarray,
) -> np.ndarray:
    """Return float32 `(components, rows)` logits in bits, from `(quantized @ weights.T) * gain * scale + bias` in nats.

    `quantized` is int8 `(rows, dims)`; `scales` and `code_only` are `(rows,)`. The rest are the fields of
    `ClassWeights`: int16 `(components, dims)` weights, `(components,)` gains, and `(components, 2)` biases whose second
    column applies where `code_only` is true.
    """
    row_count, dims = quantized.shape
    logits = np.empty((len(weights), row_count), np.float32)
    products = np.empty(256, np.int32)
    can_tile = len(weights) >= MIN_TILED_COMPONENTS and dims % 2 == 0
    tile = np.zeros((dims // 2 * can_tile, TILE_ROW_COUNT, 2), np.int16)
    max_block_size = TILE_ROW_COUNT if can_tile else 256 if len(weights) > 2 else 32
    for start in range(0, row_count, max_block_size):  # a block stays in the CPU cache while every class reads it
        block_size = min(max_block_size, row_count - start)
        block_scales = scales[start : start + block_size]
        block_code_only = code_only[start : start + block_size]
        is_tiled = can_tile and 2 * block_size > TILE_ROW_COUNT
        for i in range(block_size if is_tiled else 0):
            values = quantized[start + i]
            for pair in range(len(tile)):
                tile[pair, i, 0], tile[pair, i, 1] = values[2 * pair], values[2 * pair + 1]
        for class_index in range(len(weights)):
            if is_tiled:
                compute_tile_dot_products(tile, weights, class_index, products)
            else:
                _multiply_rows(quantized, start, block_size, weights, class_index, products)
            gain = gains[class_index]
            bias, code_only_bias = biases[class_index, 0], biases[class_index, 1]
            block_logits = logits[class_index, start : start + block_size]
            for i in range(block_size):
                block_logits[i] = BITS_PER_NAT * (
                    np.float32(products[i]) * gain * block_scales[i] + (code_only_bias if block_code_only[i] else bias)
                )
    return logits


@jit_kernel
def sum_components(logits: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Reduce float32 `(components, rows)` logits to `(classes, rows)` by log-sum-exp. `offsets` is `(classes + 1,)`."""
    class_logits, sums = np.empty((len(offsets) - 1, logits.shape[1]), np.float32), np.empty(logits.shape[1])
    for class_index in range(len(class_logits)):  # iterating over an array would lose its rows' contiguity
        maxima = class_logits[class_index]
        component_logits = logits[offsets[class_index] : offsets[class_index + 1]]
        maxima[:] = component_logits[0]
        if len(component_logits) == 1:
            continue
        for component_index in range(1, len(component_logits)):
            values = component_logits[component_index]
            for i in range(len(sums)):
                maxima[i] = _compute_maximum(maxima[i], values[i])
        sums[:] = 0
        for component_index in range(len(component_logits)):
            values = component_logits[component_index]
            for i in range(len(sums)):
                sums[i] += _compute_shifted_exp2(values[i], np.floor(np.float64(maxima[i])))
        for i in range(len(sums)):
            maxima[i] = np.floor(np.float64(maxima[i])) + np.log2(sums[i])
    return class_logits


@jit_kernel
def add_classes(
    logits: np.ndarray, class_indices: np.ndarray, argmax: np.ndarray, max_logit: np.ndarray, sum_exp: np.ndarray
) -> None:
    """Add classes with `(classes, rows)` `logits` to the state, in place.

    `class_indices` is int32 `(classes,)`. A tie goes to the lower class index, as in `classify`.
    """
    old_argmax, old_max_logit = argmax.copy(), max_logit.copy()
    for logit_row in range(len(logits)):
        class_logits = logits[logit_row]
        for i in range(len(argmax)):
            max_logit[i] = _compute_maximum(max_logit[i], class_logits[i])
    for i in range(len(argmax)):
        argmax[i] = argmax[i] if max_logit[i] == old_max_logit[i] else _MAX_INT32
    for logit_row, class_index in enumerate(class_indices):
        class_logits = logits[logit_row]
        for i in range(len(argmax)):
            argmax[i] = min(argmax[i], np.int32(class_index | _MAX_INT32 * (class_logits[i] != max_logit[i])))
    shifts = np.floor(max_logit)
    for i in range(len(argmax)):
        old_max = old_max_logit[i]
        sum_exp[i] *= _compute_integer_exp2(np.floor(old_max) - shifts[i])
        sum_exp[i] += _compute_shifted_exp2(old_max, shifts[i]) * (argmax[i] != old_argmax[i])
    for logit_row, class_index in enumerate(class_indices):
        class_logits = logits[logit_row]
        for i in range(len(argmax)):
            sum_exp[i] += _compute_shifted_exp2(class_logits[i], shifts[i]) * (argmax[i] != class_index)


@jit_kernel
def remove_classes(logits: np.ndarray, argmax: np.ndarray, max_logit: np.ndarray, sum_exp: np.ndarray) -> np.ndarray:
    """Subtract classes with `(classes, rows)` `logits` from the state, in place.

    Returns bool `(rows,)`, true where the exponent of `sum_exp` changed; only there can the odds of the `argmax` class
    have doubled. A row's `argmax` is set to -1, and the row must be recomputed, if another class's log-odds may have
    risen by `REMOVAL_SLACK_BITS`, or if cancellation may have made the rounding error in `sum_exp` significant.
    """
    has_exponent_changed = np.zeros(len(argmax), np.bool_)
    for logit_row in range(len(logits)):
        class_logits = logits[logit_row]
        for i in range(len(argmax)):
            row_max, old_sum = max_logit[i], sum_exp[i]
            new_sum = old_sum - _compute_shifted_exp2(min(class_logits[i], row_max), np.floor(np.float64(row_max)))
            old_exponent, new_exponent = _compute_floor_log2(old_sum), _compute_floor_log2(new_sum)
            is_invalid = (old_exponent >> 4 != new_exponent >> 4) | (
                _compute_floor_log2(old_sum + 0.5) != _compute_floor_log2(new_sum + 0.5)
            )
            argmax[i] = argmax[i] | -np.int32(is_invalid)
            sum_exp[i] = new_sum
            has_exponent_changed[i] = has_exponent_changed[i] | (old_exponent != new_exponent)
    return has_exponent_changed


@jit_kernel
def push_argmax_rows(
    argmax: np.ndarray,
    max_logit: np.ndarray,
    sum_exp: np.ndarray,
    background_logits: np.ndarray,
    slots: np.ndarray,
    row_indices: np.ndarray,
    heaps: np.ndarray,
) -> None:
    """Push the row at each of `slots` onto its `argmax` class's heap in `(classes, k)` `heaps`, by its log-odds.

    The state and `row_indices` are indexed by slot. `background_logits` has one element for each of `slots`.
    """
    for i, slot in enumerate(slots):
        competing_logit = _compute_log_sum_exp(
            np.floor(np.float64(max_logit[slot])), sum_exp[slot], background_logits[i]
        )
        push_entry(heaps[argmax[slot]], pack_entry(max_logit[slot] - competing_logit, row_indices[slot]))


@jit_kernel
def copy_softmax_state(
    index_mapping: np.ndarray,
    old_argmax: np.ndarray,
    old_max_logit: np.ndarray,
    old_sum_exp: np.ndarray,
    argmax: np.ndarray,
    max_logit: np.ndarray,
    sum_exp: np.ndarray,
) -> None:
    """Copy the old state to the new, translating `argmax` through int32 `(old classes,)` `index_mapping`."""
    for i in range(len(argmax)):
        argmax[i], max_logit[i], sum_exp[i] = index_mapping[np.uint32(old_argmax[i])], old_max_logit[i], old_sum_exp[i]


@jit_kernel
def compute_max_probabilities(max_logit: np.ndarray, sum_exp: np.ndarray) -> np.ndarray:
    """Return the float32 `(rows,)` softmax probability of each row's `argmax` class."""
    probabilities = np.empty(len(max_logit), np.float32)
    for i in range(len(max_logit)):
        max_exp = _compute_shifted_exp2(max_logit[i], np.floor(np.float64(max_logit[i])))
        probabilities[i] = max_exp / (max_exp + sum_exp[i])
    return probabilities


@jit_kernel
def gather_softmax_state(
    rows: np.ndarray, argmax: np.ndarray, max_logit: np.ndarray, sum_exp: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the state at `(n,)` `rows`. Unlike NumPy indexing, it overlaps the cache misses."""
    out = np.empty(len(rows), np.int32), np.empty(len(rows), np.float32), np.empty(len(rows))
    for i in range(-16, len(rows)):
        if i + 16 < len(rows):
            prefetch(argmax, rows[i + 16])
            prefetch(max_logit, rows[i + 16])
            prefetch(sum_exp, rows[i + 16])
        if i >= 0:
            out[0][i], out[1][i], out[2][i] = argmax[rows[i]], max_logit[rows[i]], sum_exp[rows[i]]
    return out


@jit_kernel
def blend_scores(
    scores: np.ndarray,
    argmax: np.ndarray,
    max_logit: np.ndarray,
    sum_exp: np.ndarray,
    query_probabilities: np.ndarray,
    class_share: float,
) -> None:
    """Replace each finite cosine in `(queries, n)` `scores` with `(1 - w) * cosine + w * sqrt(p * q)`.

    w is `class_share`, p is the probability of the item's predicted class, and q is
    that class's in `(queries, classes)` `query_probabilities`. The state has one row per finite score, in order.
    """
    item_probabilities = compute_max_probabilities(max_logit, sum_exp)
    row = 0
    for query_index in range(len(scores)):
        for column in range(scores.shape[1]):
            if scores[query_index, column] > -np.inf:
                agreement = np.sqrt(query_probabilities[query_index, argmax[row]] * item_probabilities[row])
                scores[query_index, column] = (1 - class_share) * scores[query_index, column] + class_share * agreement
                row += 1


@jit_kernel
def merge_blended_top_k(
    entries: np.ndarray,
    argmax: np.ndarray,
    max_logit: np.ndarray,
    sum_exp: np.ndarray,
    query_probabilities: np.ndarray,
    class_share: float,
    query_indices: np.ndarray,
    top_entries: np.ndarray,
    min_cosines: np.ndarray,
) -> np.ndarray:
    """Rescore `(len(query_indices), n)` heaps of cosines with `blend_scores`, and keep each query's top k.

    The results are written to `(queries, k)` `top_entries` in ascending order. `(queries,)` `min_cosines` is raised to
    the cosine that a row needs to enter them. Returns the queries for which a row outside `entries` may reach it.
    """
    scores = np.empty(entries.shape, np.float32)
    k = top_entries.shape[1]
    for flat_index, entry in enumerate(entries.flat):
        scores.flat[flat_index] = -np.inf if entry == EMPTY_ENTRY else unpack_score(entry)
    blend_scores(scores, argmax, max_logit, sum_exp, query_probabilities[query_indices], class_share)
    is_incomplete = np.zeros(len(query_indices), np.bool_)
    heap = np.empty(k, np.int64)
    for i, query_index in enumerate(query_indices):
        heap[:] = EMPTY_ENTRY
        for column, entry in enumerate(entries[i]):
            row = ENTRY_ROW_MASK - (entry & ENTRY_ROW_MASK)
            push_entry(heap, entry if entry == EMPTY_ENTRY else pack_entry(scores[i, column], row))
        # An earlier result can be better: it may have a row that exceeded its list's bound, which is now pruned.
        if heap[0] >= top_entries[query_index, 0]:
            for column in range(k):
                top_entries[query_index, column] = heap[0]
                push_entry(heap, np.iinfo(np.int64).max)
        kth_score = get_min_score(top_entries[query_index])
        max_class_term = class_share * np.sqrt(query_probabilities[query_index].max())
        min_cosines[query_index] = (kth_score - max_class_term) / (1 - class_share) - 1e-5
        is_incomplete[i] = (
            entries[i].min() != EMPTY_ENTRY and unpack_score(entries[i].min()) >= min_cosines[query_index]
        )
    return query_indices[is_incomplete]


@jit_kernel
def push_rows_by_log_odds(
    logits: np.ndarray,
    replaced_logits: np.ndarray,
    class_indices: np.ndarray,
    argmax: np.ndarray,
    max_logit: np.ndarray,
    sum_exp: np.ndarray,
    background_logits: np.ndarray,
    row_indices: np.ndarray,
    is_eligible: np.ndarray,
    bitmap: np.ndarray,
    heaps: np.ndarray,
    heap_indices: np.ndarray,
) -> None:
    """Push n rows onto one heap per class, by their log-odds: the logit minus the competing classes' log-sum-exp.

    `logits` and `replaced_logits` are `(classes, n)`. Row j of `logits` fills `heaps[heap_indices[j]]`. The state's
    class `class_indices[j]`, whose logits are `replaced_logits[j]`, does not compete: it is the same class, or the one
    that a draft replaces. `(n,)` `background_logits` always compete. A row must be true in `(n,)` `is_eligible`, and
    its element of `(n,)` `row_indices` must be set in `bitmap`, unless that is empty.
    """
    lower_bounds = np.empty(len(argmax), np.float32)  # on the competing log-sum-exp, for a class other than `argmax`
    for i in range(len(argmax)):
        sum_bound = np.floor(max_logit[i]) + np.float32(_compute_floor_log2(sum_exp[i]))
        lower_bounds[i] = max(max_logit[i], sum_bound, background_logits[i]) if is_eligible[i] else np.float32(np.inf)
    for j, class_index in enumerate(class_indices):
        class_logits = logits[j]
        heap = heaps[heap_indices[j]]
        threshold = get_min_score(heap) - np.float32(0.01)
        for start in range(0, len(argmax), 32):  # a vectorised test skips most blocks
            stop = min(start + 32, len(argmax))
            has_candidate = False
            block_logits = class_logits[start:stop]
            block_bounds = lower_bounds[start:stop]
            block_argmax = argmax[start:stop]
            for i in range(stop - start):
                has_candidate |= (block_logits[i] - block_bounds[i] > threshold) | (block_argmax[i] == class_index)
            for i in range(start, stop if has_candidate else start):
                if not (class_logits[i] - lower_bounds[i] > threshold or (argmax[i] == class_index and is_eligible[i])):
                    continue
                if len(bitmap) and not bitmap[row_indices[i] >> 6] >> (row_indices[i] & 63) & 1:
                    continue
                shift = np.floor(np.float64(max_logit[i]))
                competing_sum = sum_exp[i]
                if argmax[i] != class_index:
                    competing_sum += _compute_shifted_exp2(max_logit[i], shift) - _compute_shifted_exp2(
                        min(replaced_logits[j, i], max_logit[i]), shift
                    )
                if class_logits[i] - shift - _compute_floor_log2(competing_sum) > threshold:
                    log_odds = class_logits[i] - _compute_log_sum_exp(shift, competing_sum, background_logits[i])
                    push_entry(heap, pack_entry(log_odds, row_indices[i]))
                    threshold = get_min_score(heap) - np.float32(0.01)
