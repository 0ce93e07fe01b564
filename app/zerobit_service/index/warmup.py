"""Compiles the kernels at startup, so that no request waits for numba. It caches the machine code on disk, per CPU."""

import numpy as np

from zerobit.model.classes import Classes, make_component_column
from zerobit.model.quantized_scorer import QuantizedScorer
from zerobit_service.contract.filters import CLASS_FIELD, parse_filter
from zerobit_service.index import reranking
from zerobit_service.index.arrays import as_read_only_view, concatenate_named_chunks
from zerobit_service.index.hamming import multi_index
from zerobit_service.index.hamming.multi_index import MultiIndexTables
from zerobit_service.index.ivf import ivf_build
from zerobit_service.index.ivf.ivf_index import IVFIndex
from zerobit_service.index.kernels import heap
from zerobit_service.index.predictions.predictor import ClassPredictor
from zerobit_service.index.query_types import ClassQuery
from zerobit_service.index.row_mask import ALL_ROWS_BITMAP
from zerobit_service.index.segment_searcher import SegmentSearcher
from zerobit_service.index.segments.builder import build_in_memory_segment
from zerobit_service.index.segments.rows import SegmentRows
from zerobit_service.index.segments.segment import LiveSegment
from zerobit_service.index.view import IndexView


def compile_kernels(bits: int, scorer: QuantizedScorer) -> None:
    """Run each type of search on a two-item index, with the argument types of real requests."""
    codes = np.zeros((2, bits // 8), np.uint8)
    quantized = np.ones((2, len(scorer.inverse_projection)), np.int8)
    encoded = codes, quantized, np.zeros(2, bool)
    rows = SegmentRows.build([0, 1], "ab", [None] * 2, [()] * 2, ["{}"] * 2, encoded, scorer)
    live_segment = LiveSegment(build_in_memory_segment(rows.take_rows(np.arange(2)), bits))

    for version, class_names in enumerate(("abcdef", "abcde")):  # the second version removes a class incrementally
        prototypes = np.ones((len(class_names), len(scorer.center)), np.float32)
        components = make_component_column([np.zeros((2, len(scorer.center) + 1), np.float32)] * len(class_names))
        classes = Classes(tuple(class_names), prototypes, np.ones(len(class_names), bool), components=components)
        predictor = ClassPredictor(scorer, classes, version)
        view = IndexView([SegmentSearcher(live_segment, predictor)], 2, predictor)
        target = predictor.resolve_target_class("a", None)
        view.search_by_class(ClassQuery(target, 1, rows.code_words[0], 1, None, None))

    rerank_queries = quantized.astype(np.float32) / 128
    class_probabilities = np.ones((2, 5), np.float32)
    for shortlist, where in ((None, None), (None, parse_filter({CLASS_FIELD: "none"})), (1, None)):
        reranking.find_neighbors_by_score(view, codes, rerank_queries, class_probabilities, 1, None, where, shortlist)

    ivf_vectors = as_read_only_view(np.tile(quantized, (ivf_build.IVF_BUILD.in_distribution_query_count, 1)))
    ivf_index = IVFIndex(concatenate_named_chunks(ivf_build.build_ivf_arrays(ivf_vectors, min_ivf_vectors=1)))
    ivf_index.search(ivf_build.quantize_queries(rerank_queries), np.zeros(2, np.float32), 1, None)
    heap.add_to_score(0, 0.0)
    view.get_records(np.arange(2))

    if bits <= 64:
        table_arrays = concatenate_named_chunks(multi_index.build_multi_index_tables(rows.code_words, bits))
        tables = MultiIndexTables(**table_arrays)
        ranks = np.empty((2, 1), np.int64)
        multi_index.search_multi_index(*tables, ALL_ROWS_BITMAP, rows.code_words.copy(), 1, 0, 0, ranks)
