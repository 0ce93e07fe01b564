"""Exports torch networks to ONNX, caches the files, and runs them on the CPU without importing torch."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from zerobit.common.output_files import write_atomically
from zerobit.common.sources import CHUNKED_KEY, get_source_identity
from zerobit.encoders import cache, libraries
from zerobit.errors import InvalidInput

log = logging.getLogger(__name__)

_EXPORT_VERSION = 2  # in the name of a cached file; it increases when the file's content changes
_METADATA_KEY = "zerobit"


@dataclass(frozen=True)
class OnnxConfig:
    """Which networks are exported. The sizes are heuristics."""

    # Values of transformers' `model_type` whose control flow does not depend on the input, so that tracing is valid.
    model_types: tuple[str, ...] = (
        *("bert", "distilbert", "mpnet", "roberta", "xlm-roberta"),
        *("clip", "dinov2", "siglip", "vit"),
    )
    min_parameter_count: int = 5_000_000  # a smaller network takes longer to export than to run
    max_parameter_count: int = 400_000_000  # a file must stay under protobuf's 2 GB
    max_relative_error: float = 1e-3  # of a float32 export, against torch
    max_cached_exports: int = 8  # the least recently loaded ones are deleted


ONNX = OnnxConfig()


class OnnxSession:
    """Runs an ONNX file, given as a path or as its content. `metadata` is the value that `trace_network` was given."""

    def __init__(self, model: Path | bytes) -> None:
        self.thread_count = libraries.get_thread_count()
        self._model = model
        self._session = _create_session(model, self.thread_count)
        self._input_names = [argument.name for argument in self._session.get_inputs()]
        self.metadata = json.loads(self._session.get_modelmeta().custom_metadata_map[_METADATA_KEY])

    def compute_outputs(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return self._run_session(self._session, inputs)

    def _run_session(self, session: Any, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Ignores the `inputs` that the export found to be unused."""
        return session.run(None, {name: inputs[name] for name in self._input_names})

    @cached_property
    def _single_thread_session(self) -> Any:
        """It holds a second copy of the weights, so only a process that embeds batches creates it."""
        is_evicted = isinstance(self._model, Path) and not self._model.is_file()
        return self._session if is_evicted else _create_session(self._model, 1)

    def map_batches[Batch](
        self, build_inputs: Callable[[Batch], Mapping[str, np.ndarray]], batches: Sequence[Batch]
    ) -> list[np.ndarray]:
        """Return the first output for each batch.

        If they occupy half of the threads, each thread runs whole batches. That is faster than splitting operators.
        """
        is_parallel = self.thread_count > 1 and len(batches) >= max(self.thread_count / 2, 2)
        session = self._single_thread_session if is_parallel else self._session

        def compute_output(batch: Batch) -> np.ndarray:
            return self._run_session(session, build_inputs(batch))[0]

        if not is_parallel:
            return list(map(compute_output, batches))
        with ThreadPoolExecutor(self.thread_count) as pool:
            return list(pool.map(compute_output, batches))


def _create_session(model: Path | bytes, thread_count: int) -> Any:
    onnxruntime = libraries.import_library("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.force_spinning_stop", "1")  # a server needs the cores between calls
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def can_export_network(network: Any) -> bool:
    """Return whether the architecture and size of a transformers `network` are eligible."""
    parameter_count = network.num_parameters()
    is_size_eligible = ONNX.min_parameter_count <= parameter_count <= ONNX.max_parameter_count
    return is_size_eligible and network.config.model_type in ONNX.model_types


def load_cached_session(source: Mapping[str, Any], variant: str) -> OnnxSession | None:
    """Return the export `variant` of the backbone that `source` records, or None if the cache has no usable one."""
    path = get_export_path(source, variant)
    if not path.is_file():
        return None
    with suppress(OSError):  # the cache may be read-only
        path.touch()
    with suppress(InvalidInput), libraries.translate_backbone_errors(str(path)):
        return OnnxSession(path)
    return None


def export_session(
    source: Mapping[str, Any], variant: str, export: Callable[[], tuple[bytes, OnnxSession]]
) -> OnnxSession | None:
    """Cache the file that `export` returns, and return its session; or return None if `export` raises."""
    try:
        with libraries.translate_backbone_errors(source["backbone"]):
            content, session = export()
    except InvalidInput as error:
        log.info("Running the backbone in torch, because its ONNX export failed. %s", error)
        return None
    with suppress(OSError):  # a read-only or full cache only causes another export
        _write_export(get_export_path(source, variant), content)
    return session


def trace_network(
    network: Any,
    forward: Callable[[dict[str, Any]], Any],
    example: Mapping[str, np.ndarray],
    dynamic_axes: Mapping[int, str],
    metadata: Any,
) -> bytes:
    """Return an ONNX file of `forward`, which maps tensors like `example` to one tensor by running `network`."""
    import torch

    class Pipeline(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return forward(dict(zip(example, inputs, strict=True)))

    onnx, file = libraries.import_library("onnx"), io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Pipeline().eval(),
            tuple(map(torch.from_numpy, example.values())),
            file,  # type: ignore[arg-type]
            input_names=list(example),
            dynamic_axes=dict.fromkeys(example, dynamic_axes),
            dynamo=False,  # the default exporter takes seven times as long, and its file is no faster
        )
    # Protobuf merges concatenated messages, which saves parsing a copy of the weights.
    properties = [onnx.StringStringEntryProto(key=_METADATA_KEY, value=json.dumps(metadata))]
    file.write(onnx.ModelProto(metadata_props=properties).SerializeToString())
    return file.getvalue()


def check_same_features(actual: np.ndarray, expected: np.ndarray) -> None:
    """Raise `InvalidInput` unless an export's `(rows, dims)` features are torch's, up to float32 rounding."""
    errors = np.linalg.norm(actual - expected, axis=1)
    if not (errors <= ONNX.max_relative_error * np.linalg.norm(expected, axis=1)).all():
        raise InvalidInput(f"Its features differ from torch's by up to {errors.max():.2g}.")


def get_export_path(source: Mapping[str, Any], variant: str) -> Path:
    identity = get_source_identity(source) | {CHUNKED_KEY: None}
    identity_json = json.dumps([_EXPORT_VERSION, variant, identity], sort_keys=True)
    return cache.get_cache_directory() / "networks" / f"{cache.compute_content_key(identity_json.encode())[:32]}.onnx"


def _write_export(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
    paths = sorted(path.parent.glob("*.onnx"), key=lambda path: path.stat().st_mtime)
    for old_path in paths[: -ONNX.max_cached_exports]:
        old_path.unlink()
