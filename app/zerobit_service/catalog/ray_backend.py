"""A backend that shards the index and distributes bulk encoding over a Ray cluster."""

import os
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerobit.model import Model
from zerobit_service.catalog.backend import LocalBackend, prefetch_encoded_batches
from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.errors import Unavailable
from zerobit_service.index.distributed.sharded_index import (
    SHARD_TIMEOUTS,
    ShardedIndex,
    collect_remote_results,
    ray,
)
from zerobit_service.index.interface import SearchIndex
from zerobit_service.store.item_batch import ItemBatch
from zerobit_service.store.rows import EncodedItems


@dataclass(frozen=True)
class RayEncodingConfig:
    """Resources of distributed encoding. The values are heuristics; not tuned."""

    cpus_per_task: float = 0.5  # a small node that hosts shards has less than one whole CPU free
    prefetch_count_per_cpu: int = 2  # batches in flight for each CPU of the cluster
    max_prefetch_count: int = 64  # bounds memory


RAY_ENCODING = RayEncodingConfig()


def _encode_batch(model: Model, batch: ItemBatch) -> EncodedItems:
    return batch.encode(model)


def _wait_for_encoding(object_ref: Any) -> EncodedItems:
    result = collect_remote_results([object_ref], SHARD_TIMEOUTS.start_seconds)[0]
    if isinstance(result, Exception):
        raise result
    return result


def _connect_to_ray(address: str) -> None:
    """Join the cluster, keeping this process's SIGTERM handler: the one that Ray installs exits with an error."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, include_dashboard=False, log_to_driver=False, configure_logging=False)
    except (OSError, RuntimeError, ValueError) as error:
        raise Unavailable(f"Cannot join Ray at {address}. Run `ray start` on this machine first. {error}") from error
    finally:
        if sigterm_handler not in (None, signal.getsignal(signal.SIGTERM)):
            signal.signal(signal.SIGTERM, sigterm_handler)


class RayBackend(LocalBackend):
    """`shard_count` defaults to the number of live nodes with a CPU. The index is never saved: each start builds it."""

    def __init__(self, directory: Path, address: str, shard_count: int | None) -> None:
        super().__init__(directory)
        self._is_connection_owner = not ray.is_initialized()
        if self._is_connection_owner:
            _connect_to_ray(address)
        self._shard_count = shard_count or max(
            sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes()), 1
        )

    def create_index(self, registry: ClassRegistry) -> SearchIndex:
        return ShardedIndex(registry.model.bits, self._shard_count, registry.predictor)

    def load_saved_index(self, registry: ClassRegistry) -> None:
        return None

    def encode_batches(self, model: Model, batches: Iterable[ItemBatch]) -> Iterator[tuple[ItemBatch, EncodedItems]]:
        encode_task = ray.remote(num_cpus=RAY_ENCODING.cpus_per_task)(_encode_batch)
        model_ref = ray.put(model)
        cpu_count = int(ray.cluster_resources().get("CPU", 1))
        prefetch_count = min(RAY_ENCODING.prefetch_count_per_cpu * cpu_count, RAY_ENCODING.max_prefetch_count)
        return prefetch_encoded_batches(
            batches, lambda batch: encode_task.remote(model_ref, batch), _wait_for_encoding, prefetch_count
        )

    def close(self) -> None:
        if self._is_connection_owner:
            ray.shutdown()
