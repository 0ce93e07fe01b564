"""Compares recent queries and recently stored items with the audited ones."""

import threading
from collections import Counter, deque

import numpy as np

from zerobit.evaluation.audit import TrafficSample
from zerobit.model import Model
from zerobit_service.catalog.auditing.state import predict_traffic, stack_embeddings
from zerobit_service.catalog.synchronizer import CatalogSnapshot
from zerobit_service.contract.quality import DriftReport, TrafficSummary
from zerobit_service.store.reader import CatalogReader

TRAFFIC_WINDOW_SIZE = 1_000  # the queries, and the items, that count as recent; documented, not tuned


class RecentQueries:
    """The embeddings of this process's latest classified queries, so that any later classifier can score them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._model_digest = ""
        self._embeddings = deque[np.ndarray](maxlen=TRAFFIC_WINDOW_SIZE)

    def add_queries(self, model: Model, embeddings: np.ndarray) -> None:
        """A batch that exceeds the window is thinned evenly, because it may be sorted."""
        rows = embeddings[:: max(-(-len(embeddings) // TRAFFIC_WINDOW_SIZE), 1)].copy()
        with self._lock:
            if model.digest != self._model_digest:
                self._model_digest = model.digest
                self._embeddings.clear()
            self._embeddings.extend(rows)

    def quantize_queries(self, model: Model) -> np.ndarray:
        """Return the int8 `(rows, compact_size)` quantized embeddings of those that `model` embedded."""
        with self._lock:
            rows = list(self._embeddings) if model.digest == self._model_digest else []
        return model.compact(np.array(rows, np.float32).reshape(-1, model.width))


def build_drift_report(reader: CatalogReader, snapshot: CatalogSnapshot, recent_queries: RecentQueries) -> DriftReport:
    """The recent items are the latest that were stored after the counted draw."""
    from zerobit.evaluation.drift import find_shifted_signals

    model, state, predictor = snapshot.model, snapshot.audit, snapshot.registry.predictor
    draw, class_names = state.counted.draw, predictor.classes.names
    audited_rows = draw.contains_items(*state.rows[:2])[state.is_live] if draw else np.empty(0, bool)
    reference = predict_traffic(predictor, state.quantized[audited_rows], state.is_code_only[audited_rows])
    item_keys = reader.list_latest_keys(draw.next_key if draw else 0, TRAFFIC_WINDOW_SIZE)
    items = stack_embeddings(model, list(reader.iter_item_batches(model.bits, keys=item_keys, stop=0)))
    queries = recent_queries.quantize_queries(model)

    def summarize_traffic(traffic: TrafficSample) -> TrafficSummary | None:
        if not (size := len(traffic.scores)) or not class_names:
            return None
        policy, class_counts = predictor.policy, Counter(traffic.predicted.tolist())
        return {
            "size": size,
            "accepted": round(float(policy.accept_scores(traffic.scores).mean()), 4) if policy else None,
            "novelty": round(float(traffic.novelty.mean()), 4),
            "classes": {class_names[index]: round(count / size, 4) for index, count in class_counts.most_common()},
            "shifted": None if traffic is reference else find_shifted_signals(reference, traffic),
        }

    query_summary = summarize_traffic(predict_traffic(predictor, queries, np.zeros(len(queries), bool)))
    item_summary = summarize_traffic(predict_traffic(predictor, *items))
    results = [summary["shifted"] for summary in (query_summary, item_summary) if summary]
    return {
        "drifted": any(results) if any(signals is not None for signals in results) else None,
        "audit": summarize_traffic(reference),
        "queries": query_summary,
        "items": item_summary,
    }
