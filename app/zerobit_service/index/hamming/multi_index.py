"""Exact sub-linear search of codes up to 64 bits: multi-index hashing (Norouzi, Punjani and Fleet).

Each of m tables holds every distinct code, in contiguous buckets keyed by one 16-bit substring. Step s probes the
buckets of table s mod m whose key differs from the query's substring in s // m bits. By the pigeonhole principle, every
code within distance s has been visited by the end of step s.

The search is bound by cache misses. So a table stores only a code's *residue*, the 48 bits outside the key, with its
high 32 bits and its low 16 in separate arrays. The high bits alone exclude nearly every code of the later steps, which
probe the most buckets.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from zerobit_service.index.hamming.top_k import (
    MAX_DISTANCE,
    allocate_shortlists,
    push_candidate,
    reset_shortlist,
    write_sorted_ranks,
)
from zerobit_service.index.kernels.jit import jit_kernel, jit_without_refcounts
from zerobit_service.index.kernels.simd import (
    LANE_COUNT,
    compute_split_distance_mask,
    count_trailing_zeros,
    popcount,
    prefetch,
)

BUCKET_COUNT = 1 << 16  # per table
SUBSTRING_MASK = BUCKET_COUNT - 1
RESIDUE_MASK = (1 << 48) - 1

_POPCOUNTS = np.bitwise_count(np.arange(BUCKET_COUNT))
FLIP_MASKS = np.argsort(_POPCOUNTS, kind="stable").astype(np.uint16)  # every 16-bit value, by ascending popcount
FLIP_MASK_OFFSETS = np.concatenate([[0], np.cumsum(np.bincount(_POPCOUNTS))])  # where each popcount starts
MAX_BUCKETS_PER_STEP = int(np.diff(FLIP_MASK_OFFSETS).max())


class MultiIndexConfig(NamedTuple):
    """Heuristics that affect only speed, and are compiled into the kernels. Costs are in the unit of `planner`."""

    prefetch_distance: int = 16  # buckets or blocks between a prefetch and its use
    bucket_cost: int = 60  # of probing one bucket, excluding its codes
    lookup_cost: int = 200  # of finding the rows of one code


MULTI_INDEX = MultiIndexConfig()


class MultiIndexTables(NamedTuple):
    """The hash tables and posting lists: 28 bytes per distinct 64-bit code, plus 4 per row whose code is shared."""

    posting_heads: np.ndarray  # int32 per code of the last table: its only row, or ~(its offset in `posting_rows`)
    posting_rows: np.ndarray  # int32: each shared code's rows in ascending order, with the last one complemented
    high_bits: np.ndarray  # uint32: of each table's residues, padded to a multiple of LANE_COUNT; the last is sorted
    low_bits: np.ndarray  # uint16, in the same order
    bucket_offsets: np.ndarray  # uint32: BUCKET_COUNT + 1 offsets per table


@jit_kernel
def _remove_key(codes: Any, shift: int) -> Any:
    """Return the residue of one int64 code, or of each in an array, in the table whose key starts at bit `shift`."""
    low_mask = (1 << shift) - 1
    return (codes >> 16 & ~low_mask | codes & low_mask) & RESIDUE_MASK


@jit_kernel
def _insert_key(residue: int, key: int, shift: int) -> int:
    """The inverse of `_remove_key`."""
    low_mask = (1 << shift) - 1
    return (residue & ~low_mask) << 16 | key << shift | residue & low_mask


@jit_kernel
def _sort_by_substring(codes: np.ndarray, rows: np.ndarray, shift: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Stable counting sort of int64 `(n,)` `codes` by the substring at bit `shift`, with int32 `rows` unless empty.

    Returns the codes, the rows, and the uint32 `(BUCKET_COUNT + 1,)` bucket offsets.
    """
    bucket_offsets = np.zeros(BUCKET_COUNT + 1, np.uint32)
    for code in codes:
        bucket_offsets[(code >> shift & SUBSTRING_MASK) + 1] += 1
    for bucket in range(BUCKET_COUNT):
        bucket_offsets[bucket + 1] += bucket_offsets[bucket]
    cursors = bucket_offsets.copy()
    sorted_codes = np.empty(len(codes), np.int64)
    sorted_rows = np.empty(len(rows), np.int32)
    for i, code in enumerate(codes):
        sorted_index = cursors[code >> shift & SUBSTRING_MASK]
        cursors[code >> shift & SUBSTRING_MASK] += 1
        sorted_codes[sorted_index] = code
        if len(rows):
            sorted_rows[sorted_index] = rows[i]
    return sorted_codes, sorted_rows, bucket_offsets


def build_multi_index_tables(code_words: np.ndarray, bits: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the fields of `MultiIndexTables` for int64 `(rows, 1)` codes, as named chunks.

    A caller can write each chunk to disk before the next is computed.
    """
    shifts = range(0, bits, 16)
    codes = code_words.reshape(-1)
    rows = np.arange(len(code_words), dtype=np.int32)
    for shift in shifts:  # LSD radix sort
        codes, rows, _ = _sort_by_substring(codes, rows, shift)

    is_boundary = np.concatenate([[True], codes[1:] != codes[:-1], [True]])
    is_first, is_last = is_boundary[:-1], is_boundary[1:]
    is_shared = ~(is_first & is_last)
    posting_rows = np.where(is_last[is_shared], ~rows[is_shared], rows[is_shared])
    rows[is_first & is_shared] = ~np.flatnonzero(is_first[is_shared])
    yield "posting_heads", rows[is_first]
    yield "posting_rows", posting_rows

    codes, rows = codes[is_first], np.empty(0, np.int32)  # rebinding frees the full arrays
    padding = 0, -len(codes) % LANE_COUNT
    offsets_by_table = []
    for shift in shifts:
        residues, _, bucket_offsets = _sort_by_substring(codes, rows, shift)
        residues = _remove_key(residues, shift)
        offsets_by_table.append(bucket_offsets)
        yield "low_bits", np.pad(residues.astype(np.uint16), padding)
        residues >>= 16
        yield "high_bits", np.pad(residues.astype(np.uint32), padding)
    yield "bucket_offsets", np.concatenate(offsets_by_table)


@jit_without_refcounts
def _load_residue(high_bits: np.ndarray, low_bits: np.ndarray, index: int) -> int:
    return np.int64(high_bits[np.uint64(index)]) << 16 | low_bits[np.uint64(index)]


@jit_kernel
def _push_matching_rows(
    tables: MultiIndexTables,
    bitmap: np.ndarray,
    query: int,
    candidate_codes: np.ndarray,
    scratch: np.ndarray,
    capacity: int,
    shortlist: np.ndarray,
) -> int:
    """Push up to `capacity` allowed rows for each of int64 `(n,)` `candidate_codes`. Return the number of lookups.

    Codes are taken in order of distance, so that the shortlist's MAX_DISTANCE falls early. `scratch` has at least n
    elements: it holds the codes at the current distance, then their indices in the last table, or -1 if absent.
    """
    posting_heads, posting_rows, high_bits, low_bits, bucket_offsets = tables
    last_table = len(bucket_offsets) // (BUCKET_COUNT + 1) - 1
    codes_start = last_table * (len(high_bits) // (last_table + 1))
    offsets_start = last_table * (BUCKET_COUNT + 1)
    lookup_count = 0
    distance = 64
    for code in candidate_codes:
        distance = min(distance, popcount(code ^ query))
    while distance <= shortlist[MAX_DISTANCE]:
        code_count = 0
        next_distance = 65
        for code in candidate_codes:
            code_distance = popcount(code ^ query)
            scratch[code_count] = code
            code_count += code_distance == distance
            next_distance = min(next_distance, code_distance if code_distance > distance else 65)
        # Prefetching, binary search and pushing are separate passes, so that different codes' cache misses overlap.
        for i in range(code_count):
            bucket = offsets_start + (scratch[i] >> 16 * last_table & SUBSTRING_MASK)
            middle_index = codes_start + (bucket_offsets[bucket] + bucket_offsets[bucket + 1]) // 2
            prefetch(high_bits, middle_index)
            prefetch(low_bits, middle_index)
            prefetch(posting_heads, middle_index - codes_start)
        for i in range(code_count):
            residue = _remove_key(scratch[i], 16 * last_table)
            bucket = offsets_start + (scratch[i] >> 16 * last_table & SUBSTRING_MASK)
            code_index = np.int64(bucket_offsets[bucket])
            range_size = bucket_offsets[bucket + 1] - code_index
            while range_size > 1:
                half_size = range_size // 2
                code_index += half_size * (
                    _load_residue(high_bits, low_bits, codes_start + code_index + half_size) <= residue
                )
                range_size -= half_size
            is_present = range_size and _load_residue(high_bits, low_bits, codes_start + code_index) == residue
            scratch[i] = code_index if is_present else -1
            prefetch(posting_heads, code_index)
        for i in range(code_count):
            posting = np.int64(posting_heads[scratch[i]]) if scratch[i] >= 0 else np.int64(0)
            pushed_count = 0
            has_more_rows = bool(scratch[i] >= 0)
            while has_more_rows and pushed_count < capacity:
                row = posting
                has_more_rows = False
                if posting < 0:
                    row = np.int64(posting_rows[~posting])
                    has_more_rows = bool(row >= 0)
                    row = max(row, ~row)
                    posting = posting - 1
                if not len(bitmap) or bitmap[row >> 6] >> (row & 63) & 1:
                    push_candidate(shortlist, distance, row)
                    pushed_count += 1
        lookup_count += code_count
        distance = next_distance
    return lookup_count


@jit_kernel
def _select_blocks(high_bits: np.ndarray, starts: np.ndarray, stops: np.ndarray, query: int, limit: int) -> np.ndarray:
    """Return the blocks of the buckets `starts[i]:stops[i]` that have high bits nearer than `limit` to `query`.

    A block is the `LANE_COUNT` codes of a cache line of `high_bits`, so it may extend into other buckets. A row of the
    int64 `(blocks, 2)` result has the index i and the block's start.
    """
    blocks = np.empty(((stops.sum() - starts.sum()) // LANE_COUNT + 2 * len(starts), 2), np.int64)
    block_count = np.uint64(0)
    prefetch_distance = min(MULTI_INDEX.prefetch_distance, len(starts))
    for i in range(-prefetch_distance, len(starts)):
        prefetch_index = np.uint32(min(i + prefetch_distance, len(starts) - 1))
        for code_offset in range(0, 3 * LANE_COUNT, LANE_COUNT):  # only the lines that will be read
            prefetch(high_bits, min(starts[prefetch_index] + code_offset, stops[prefetch_index] - 1))
        if i < 0 or starts[i] == stops[i]:
            continue
        stop = stops[i]
        for block_start in range(starts[i] & -LANE_COUNT, stop, LANE_COUNT):
            if block_start + 12 * LANE_COUNT < stop:
                prefetch(high_bits, block_start + 12 * LANE_COUNT)
            has_match = compute_split_distance_mask((high_bits,), block_start, (query,), limit) != 0
            blocks[block_count, 0], blocks[block_count, 1] = i, block_start
            block_count += np.uint64(has_match)  # a branch would often be mispredicted
    return blocks[: np.int64(block_count)]


@jit_kernel
def _probe_tables(
    tables: MultiIndexTables,
    bitmap: np.ndarray,
    query: int,
    capacity: int,
    budget: int,
    shortlist: np.ndarray,
    workspace: np.ndarray,
) -> bool:
    """Fill one query's shortlist step by step. Return False if the actual or projected cost exceeds `2 * budget`.

    `budget` is the cost of a scan, and `workspace` is int64 `(4, n)` scratch space from `search_multi_index`.
    """
    high_bits, low_bits, bucket_offsets = tables.high_bits, tables.low_bits, tables.bucket_offsets
    table_count = len(bucket_offsets) // (BUCKET_COUNT + 1)
    distinct_count = len(tables.posting_heads)
    candidates = workspace[0, : 4 * capacity + 128]
    scratch = workspace[1]
    # Trained codes collide so often that the rows with exactly the query's code may complete the search.
    candidates[0] = query
    _push_matching_rows(tables, bitmap, query, candidates[:1], scratch, capacity, shortlist)
    step = int(shortlist[MAX_DISTANCE] == 0)
    cost = 0
    while step <= min(shortlist[MAX_DISTANCE], 16 * table_count):
        table_index, flip_count = step % table_count, step // table_count
        codes_start = table_index * (len(high_bits) // table_count)
        offsets_start = table_index * (BUCKET_COUNT + 1)
        query_key, query_residue = query >> 16 * table_index & SUBSTRING_MASK, _remove_key(query, 16 * table_index)
        flips_start, flips_stop = FLIP_MASK_OFFSETS[flip_count], FLIP_MASK_OFFSETS[flip_count + 1]
        if 4 * cost > budget:  # MAX_DISTANCE is now close to its final value, so it predicts the remaining steps
            remaining_buckets = 0
            for later_step in range(step, min(shortlist[MAX_DISTANCE], 16 * table_count) + 1):
                remaining_buckets += (
                    FLIP_MASK_OFFSETS[later_step // table_count + 1] - FLIP_MASK_OFFSETS[later_step // table_count]
                )
            if remaining_buckets * (MULTI_INDEX.bucket_cost + distinct_count // BUCKET_COUNT) > 2 * budget:
                return False
        # The buckets' offsets are read first, in a loop tight enough for their cache misses to overlap.
        flip_masks = FLIP_MASKS[flips_start:flips_stop]
        table_offsets = bucket_offsets[offsets_start:]
        starts, stops = workspace[2][: len(flip_masks)], workspace[3][: len(flip_masks)]
        for i in range(len(flip_masks)):
            bucket = np.uint32(query_key ^ flip_masks[i])
            starts[i], stops[i] = (
                codes_start + table_offsets[bucket],
                codes_start + table_offsets[bucket + np.uint32(1)],
            )
            cost += MULTI_INDEX.bucket_cost + stops[i] - starts[i]
        if cost > 2 * budget:
            return False
        candidate_count = 0
        limit = shortlist[MAX_DISTANCE] + 1 - flip_count  # of the distance between residues
        # The low bits are another table's key, so they differ in at least this many bits unless an earlier step has
        # visited the code. That table is the second for the first, and the first for the others.
        min_low_distance = flip_count + (table_index > 0) if table_count > 1 else 0
        query_parts = query_residue >> 16, query_residue
        blocks = _select_blocks(high_bits, starts, stops, query_parts[0], limit - min_low_distance)
        for block in range(min(MULTI_INDEX.prefetch_distance, len(blocks))):
            prefetch(low_bits, blocks[block, 1])
        for block in range(len(blocks)):
            prefetch(low_bits, blocks[min(block + MULTI_INDEX.prefetch_distance, len(blocks) - 1), 1])
            i, block_start = blocks[block, 0], blocks[block, 1]
            match_bits = compute_split_distance_mask((high_bits, low_bits), block_start, query_parts, limit)
            if not match_bits:
                continue
            match_bits &= (1 << min(stops[i] - block_start, LANE_COUNT)) - (1 << max(starts[i] - block_start, 0))
            while match_bits:
                residue = _load_residue(high_bits, low_bits, block_start + count_trailing_zeros(match_bits))
                code = _insert_key(residue, query_key ^ flip_masks[i], 16 * table_index)
                match_bits &= match_bits - 1
                first_step = step  # a code is in every table, and counts only at the first step that visits it
                for other_table in range(table_count):
                    substring_distance = popcount((code ^ query) >> 16 * other_table & SUBSTRING_MASK)
                    first_step = min(first_step, substring_distance * table_count + other_table)
                candidates[candidate_count] = code
                candidate_count += first_step == step and code != query
            if candidate_count + LANE_COUNT >= len(candidates):
                cost += MULTI_INDEX.lookup_cost * _push_matching_rows(
                    tables, bitmap, query, candidates[:candidate_count], scratch, capacity, shortlist
                )
                if cost > 2 * budget:
                    return False
                candidate_count = 0
                limit = shortlist[MAX_DISTANCE] + 1 - flip_count
        if candidate_count:
            cost += MULTI_INDEX.lookup_cost * _push_matching_rows(
                tables, bitmap, query, candidates[:candidate_count], scratch, capacity, shortlist
            )
        step += 1
    return True


@jit_kernel
def search_multi_index(
    posting_heads: np.ndarray,
    posting_rows: np.ndarray,
    high_bits: np.ndarray,
    low_bits: np.ndarray,
    bucket_offsets: np.ndarray,
    bitmap: np.ndarray,
    queries: np.ndarray,
    k: int,
    radius: int,
    budget: int,
    ranks: np.ndarray,
) -> np.ndarray:
    """Fill int64 `(queries, capacity)` `ranks` as `scan_hamming_top_k` does, for int64 `(queries, 1)` `queries`.

    Returns the indices of the queries that were abandoned because a scan, which costs `budget`, is cheaper. The fields
    of `MultiIndexTables` are separate arguments because numba is slow to infer the type of a named tuple.
    """
    tables = MultiIndexTables(posting_heads, posting_rows, high_bits, low_bits, bucket_offsets)
    capacity = ranks.shape[1]
    shortlist = allocate_shortlists(np.int64(1), capacity)[0]
    workspace = np.empty((4, max(4 * capacity + 128, MAX_BUCKETS_PER_STEP)), np.int64)
    abandoned_queries = np.empty(len(queries), np.int64)
    abandoned_count = 0
    for i in range(len(queries)):
        reset_shortlist(shortlist, k, capacity, radius)
        if _probe_tables(tables, bitmap, queries[i, 0], capacity, budget, shortlist, workspace):
            write_sorted_ranks(shortlist, ranks[i])
        else:
            abandoned_queries[abandoned_count] = i
            abandoned_count += 1
    return abandoned_queries[:abandoned_count]
