"""Prometheus metrics, and logging in the JSON Lines format."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from http import HTTPMethod
from itertools import islice
from typing import Any, NamedTuple

import orjson
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, Summary, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from zerobit.errors import ZerobitError
from zerobit_service.api_keys import ApiKey
from zerobit_service.catalog.engine import CatalogEngine
from zerobit_service.contract.quality import QualityReport
from zerobit_service.workspace.manager import CatalogManager

MAX_CLASS_SERIES = 50  # the most frequent classes of each source; bounds the cardinality
METRICS_DIRECTORY_ENV_VAR = "PROMETHEUS_MULTIPROC_DIR"
LATENCY_BUCKETS_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)


def _build_gauge(name: str, documentation: str, labels: str, values: Mapping[tuple[str, ...], float | None]) -> Metric:
    """`labels` is space-separated. A value that is None has no series."""
    gauge = GaugeMetricFamily(f"zerobit_{name}", documentation, labels=labels.split())
    for label_values, value in values.items():
        if value is not None:
            gauge.add_metric(label_values, value)
    return gauge


def _build_quality_metrics(report: QualityReport) -> Iterator[Metric]:
    accuracy: Mapping[str, Any] = report["accuracy"] or {}
    bounds: dict[tuple[str, ...], Any] = {(name,): accuracy.get(name) for name in ("estimate", "low", "high")}
    yield _build_gauge("accuracy_ratio", "Accuracy on the audit, with its 95% interval.", "value", bounds)
    yield _build_gauge("audit_labels", "Audit labels that count.", "", {(): report["policy"]["sample_size"]})
    is_certified = report["policy"]["certified"] if report["policy"]["precision"] else None
    yield _build_gauge("policy_certified", "1 if the policy's precision is certified.", "", {(): is_certified})
    drift: Mapping[str, Any] = report["drift"]
    traffic = {source: drift[source] for source in ("audit", "queries", "items") if drift[source]}
    for name, field, documentation in (
        ("traffic_size", "size", "The audited items, and the latest queries and items."),
        ("traffic_accepted_ratio", "accepted", "The share of predictions that the policy accepts."),
        ("traffic_novelty", "novelty", "Mean novelty."),
    ):
        yield _build_gauge(name, documentation, "source", {(source,): row[field] for source, row in traffic.items()})
    shares: dict[tuple[str, ...], Any] = {
        (source, name): share
        for source, row in traffic.items()
        for name, share in islice(row["classes"].items(), MAX_CLASS_SERIES)
    }
    yield _build_gauge("traffic_class_ratio", "The share of a predicted class.", "source class", shares)
    flags: dict[tuple[str, ...], Any] = {
        (source,): bool(row["shifted"]) for source, row in traffic.items() if row["shifted"] is not None
    }
    yield _build_gauge("drift", "1 if the audit no longer represents the source.", "source", flags)


def _build_catalog_metrics(engine: CatalogEngine) -> Iterator[Metric]:
    item_count, class_count, _ = engine.get_sizes()
    yield GaugeMetricFamily("zerobit_items", "Items stored.", item_count)
    yield GaugeMetricFamily("zerobit_classes", "Classes that can be predicted.", class_count)
    if report := engine.report_quality_if_audited():
        yield from _build_quality_metrics(report)


def _build_workspace_metrics(manager: CatalogManager, names: Iterable[str]) -> Iterator[Metric]:
    """Return the metrics of the catalogs `names`, with the label `catalog`. None is loaded or kept loaded for them."""
    engines = {name: manager.get_loaded_engine(name) for name in sorted(names)}
    flags: dict[tuple[str, ...], Any] = {(name,): engine is not None for name, engine in engines.items()}
    yield _build_gauge("catalog_loaded", "1 if the catalog is in this server's memory.", "catalog", flags)
    families: dict[str, Metric] = {}
    for name, engine in engines.items():
        with suppress(ZerobitError):  # a catalog that fails must not hide the others
            for metric in _build_catalog_metrics(engine) if engine else ():
                family = families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
                for sample in metric.samples:
                    family.add_sample(sample.name, {"catalog": name, **sample.labels}, sample.value)
    yield from families.values()


class _CollectedMetrics(NamedTuple):
    """The collector interface that `generate_latest` takes."""

    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


class ServiceMetrics:
    """Request latencies, each catalog's sizes and quality, and process statistics.

    If METRICS_DIRECTORY_ENV_VAR is set, worker processes record latencies in files in that directory, so that any
    worker can report them for all.
    """

    def __init__(self, source: CatalogEngine | CatalogManager) -> None:
        is_multiprocess = METRICS_DIRECTORY_ENV_VAR in os.environ
        self._source = source
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        if is_multiprocess:
            MultiProcessCollector(self._registry)
        latency_registry = None if is_multiprocess else self._registry
        latency_histogram = Histogram(
            "zerobit_request_seconds",
            "Request latency.",
            ("worker", "method", "route", "status"),
            registry=latency_registry,
            buckets=LATENCY_BUCKETS_SECONDS,
        )
        self._get_latency_series = cache(
            lambda *labels: latency_histogram.labels(os.getpid() if is_multiprocess else "", *labels)
        )
        # Buckets and routes for every catalog would be thousands of series.
        catalog_summary = Summary(
            "zerobit_catalog_request_seconds", "Request latency.", ("catalog", "status"), registry=latency_registry
        )
        self._get_catalog_series = cache(catalog_summary.labels)

    def observe_request(self, method: str, route: str, status: int, seconds: float, catalog_name: str | None) -> None:
        # Unknown methods and the names of missing catalogs would make the labels' cardinality unbounded.
        method_label = method if method in HTTPMethod.__members__ else "other"
        self._get_latency_series(method_label, route, status).observe(seconds)
        if catalog_name and isinstance(self._source, CatalogManager) and self._source.is_known(catalog_name):
            self._get_catalog_series(catalog_name, status).observe(seconds)

    def render_text(self, key: ApiKey) -> bytes:
        """A key that is limited to catalogs gets only their series, and none that covers the whole service."""
        visible_labels: set[str | None] = {None} if key.catalogs is None else set()
        if isinstance(self._source, CatalogManager):
            names = list(filter(key.can_use_catalog, self._source.list_names()))
            visible_labels.update(names)
            metrics = list(_build_workspace_metrics(self._source, names))
        else:
            metrics = list(_build_catalog_metrics(self._source))
        for metric in self._registry.collect():
            metric.samples = [sample for sample in metric.samples if sample.labels.get("catalog") in visible_labels]
            if metric.samples:
                metrics.append(metric)
        return generate_latest(_CollectedMetrics(metrics))


class _JsonLinesFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return orjson.dumps(entry).decode()


def configure_json_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLinesFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("zerobit_service").setLevel(logging.INFO)
    library_logger = logging.getLogger("zerobit")  # the CLI prints its records as plain text
    library_logger.handlers, library_logger.propagate = [], True
    library_logger.setLevel(logging.WARNING)
