"""The cost model that chooses between the scan, the bit planes and multi-index hashing.

The unit of cost is one code compared by an AVX2 scan. Every algorithm returns the same result.
"""

from dataclasses import dataclass

from zerobit_service.index.hamming.multi_index import MultiIndexTables
from zerobit_service.index.kernels.jit import HAS_AVX512_POPCOUNT


@dataclass(frozen=True)
class HammingPlannerConfig:
    """Approximate break-even points, which affect only speed. They are heuristics; no tuning run is recorded."""

    min_multi_index_rows: int = 300_000  # with fewer rows, a plain scan is as fast as the tables
    min_bit_plane_rows: int = 2_048  # with fewer rows, a plain scan is as fast as the bit planes
    max_narrow_radius: int = 8  # the tables cover this radius in few steps, whatever k is
    sparse_row_cost: int = 8  # of visiting one allowed row through a mask
    cost_per_result: int = 1_500  # of one result from the tables
    max_cached_rows: int = 2_000_000 if HAS_AVX512_POPCOUNT else 0  # more codes are assumed not to fit the CPU cache
    cached_scan_speedup: int = 5 if HAS_AVX512_POPCOUNT else 1  # over AVX2, reading from the CPU cache
    uncached_scan_speedup: int = 2 if HAS_AVX512_POPCOUNT else 1  # over AVX2, reading from memory
    min_parallel_code_words: int = 2_000_000  # with fewer words to compare, waking a thread costs more than it saves
    min_parallel_table_queries: int = 8  # the same for the queries that the tables answer


HAMMING_PLANNER = HammingPlannerConfig()


def plan_search(row_count: int, allowed_count: int, k: int, radius: int) -> tuple[int, bool, bool]:
    """Return the cost of scanning for one query, whether to use bit planes, and whether to try the tables."""
    scan_cost = min(row_count, HAMMING_PLANNER.sparse_row_cost * allowed_count + row_count // 16)
    can_use_bit_planes = 4 * scan_cost >= row_count
    # The tables visit about row_count / allowed_count codes for each one that the mask allows.
    can_use_tables = (
        radius <= HAMMING_PLANNER.max_narrow_radius
        or k * row_count * HAMMING_PLANNER.cost_per_result < scan_cost * allowed_count
    )
    return scan_cost, can_use_bit_planes, can_use_tables


def compute_probe_budget(tables: MultiIndexTables, k: int, scan_cost: int, row_count: int, query_count: int) -> int:
    """Return the cost at which multi-index hashing should abandon a query to the scan."""
    is_cached = row_count <= HAMMING_PLANNER.max_cached_rows or query_count > 1
    speedup = HAMMING_PLANNER.cached_scan_speedup if is_cached else HAMMING_PLANNER.uncached_scan_speedup
    native_scan_cost = scan_cost // speedup
    # Fitted to measurements on 300,000 to 4 million uniformly random codes, for k up to 100.
    random_code_cost = 70 * k**0.35 * len(tables.posting_heads) ** 0.5
    # Where a scan would be faster on random codes, the tables still get a small budget: trained codes are clustered,
    # so the search often terminates within it.
    return scan_cost if random_code_cost < native_scan_cost else native_scan_cost // 2
