"""Serialises a model as safetensors, with a JSON header that describes its tree of dataclasses.

Loading executes no code from the file.
"""

import copy
import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from zerobit.errors import UnreadableFile
from zerobit.model.provenance import Provenance
from zerobit.model.stored_names import STORED_PARTS

# Increment it and add a fixture whenever a stored dataclass gains a field, so that earlier releases reject the new
# files with a version error.
FORMAT_VERSION = 6


@dataclasses.dataclass(frozen=True, eq=False)
class ModelArtifact:
    """The content of a model file. It shares its arrays with the model that it was packed from or unpacked to."""

    version: int
    digest: str  # SHA-256 of `tree` and `arrays`, in hex
    tree: Any  # the model as JSON, with each array replaced by its key in `arrays`
    arrays: Mapping[str, np.ndarray]

    def to_bytes(self, provenance: Provenance) -> bytes:
        """`provenance` is outside the digest, and has its own checksum. Releases that predate it ignore it."""
        header = {"version": self.version, "digest": self.digest, "tree": self.tree}
        if provenance_json := provenance.to_json():
            header |= {"provenance": provenance_json, "provenance_checksum": _compute_digest(provenance_json, {})}
        return safetensors.numpy.save(dict(self.arrays), {"zerobit": json.dumps(header, sort_keys=True)})


def pack_artifact(root: Any) -> ModelArtifact:
    """Flatten `root`, a tree of dataclasses, tuples, arrays and JSON values."""
    arrays: dict[str, np.ndarray] = {}

    def flatten_node(node: Any, path: str) -> Any:
        if isinstance(node, np.ndarray):
            arrays[path] = np.ascontiguousarray(node)
            return {"array": path}
        if dataclasses.is_dataclass(node):
            part = STORED_PARTS[type(node).__name__]
            fields = {
                stored_name: flatten_node(getattr(node, field_name), f"{path}.{stored_name}")
                for field_name, stored_name in part.field_names.items()
            }
            return {"part": part.name, "fields": fields}
        if isinstance(node, tuple):
            return [flatten_node(child, f"{path}.{index}") for index, child in enumerate(node)]
        return {"mapping": dict(node)} if isinstance(node, Mapping) else node

    tree = flatten_node(root, "model")
    return ModelArtifact(FORMAT_VERSION, _compute_digest(tree, arrays), tree, arrays)


def unpack_artifact(
    content: bytes, allowed_types: Iterable[type], display_name: str
) -> tuple[Any, ModelArtifact, Provenance]:
    """Verify `content` and return the root that `pack_artifact` flattened, the artifact and the provenance.

    Only the dataclasses in `allowed_types` are instantiated. `display_name` identifies the file in error messages.
    """
    types_by_stored_name = {STORED_PARTS[part_type.__name__].name: part_type for part_type in allowed_types}

    def build_node(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(build_node, node))
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return arrays[node["array"]]
        if "mapping" in node:
            # Copied, so that a caller who mutates a nested value cannot change the bytes that the model saves.
            return MappingProxyType(copy.deepcopy(node["mapping"]))
        part_type = types_by_stored_name[node["part"]]
        field_names = {stored_name: name for name, stored_name in STORED_PARTS[part_type.__name__].field_names.items()}
        return part_type(
            **{field_names[stored_name]: build_node(child) for stored_name, child in node["fields"].items()}
        )

    try:
        header_size = int.from_bytes(content[:8], "little")
        header = json.loads(json.loads(content[8 : 8 + header_size])["__metadata__"]["zerobit"])
        if header["version"] not in range(1, FORMAT_VERSION + 1):
            raise UnreadableFile(
                f"{display_name} has model format {header['version']}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade zerobit."
            )
        arrays = {path: _copy_read_only(array) for path, array in safetensors.numpy.load(content).items()}
        provenance = header.get("provenance", {})
        checksum = _compute_digest(provenance, {}) if provenance else None
        if _compute_digest(header["tree"], arrays) != header["digest"] or checksum != header.get("provenance_checksum"):
            raise UnreadableFile(
                f"{display_name} is damaged: its content does not match its digest. Restore it or retrain."
            )
        artifact = ModelArtifact(header["version"], header["digest"], header["tree"], arrays)
        return build_node(header["tree"]), artifact, Provenance.from_json(provenance)
    except (ValueError, KeyError, TypeError, RecursionError, SafetensorError) as error:
        raise UnreadableFile(
            f"{display_name} is not a zerobit model, or is damaged. "
            "Expected a file written by `zerobit train` or `Model.save`."
        ) from error


def _copy_read_only(array: np.ndarray) -> np.ndarray:
    array = array.copy()  # memory that numpy allocates is aligned for BLAS
    array.setflags(write=False)
    return array


def _compute_digest(tree: Any, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(tree, sort_keys=True).encode())
    for path, array in sorted(arrays.items()):
        digest.update(f"{path}{array.dtype.str}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
