"""Locates the checkpoint directory of a pretrained backbone, downloads its missing files, and computes its digest."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from zerobit.encoders.libraries import get_first_line, import_library
from zerobit.encoders.text import sentence_modules
from zerobit.errors import InvalidInput

_DOWNLOAD_PATTERNS = ["*.json", "*.safetensors", *sentence_modules.VOCABULARY_PATTERNS]  # excludes pickles and code
# Besides the network's configuration and weights, these determine a sentence-transformers model's output.
_TEXT_CONFIG_PATTERNS = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*config.json",
    "tokenizer*.json",
)
_MAX_HUB_TIMEOUT_SECONDS = 2**31 // 1000  # httpcore2 passes the timeout to epoll, which takes 32-bit milliseconds


def find_checkpoint(name: str, revision: str | None = None, extra: str = "images") -> Path:
    """Return the directory that has all required files of the backbone `name`, a directory or a hub id.

    The hub is contacted only if its local cache is incomplete.
    """
    if Path(name).is_dir():
        directory = Path(name)
    elif Path(name).is_absolute():
        raise InvalidInput(
            f"The backbone's directory {name} does not exist. If it moved, set ZEROBIT_BACKBONE to its new path."
        )
    else:
        import_library("huggingface_hub", extra)
        directory = _find_cached_snapshot(name, revision) or _download_snapshot(name, revision)
    if missing_files := _list_missing_files(directory):
        raise InvalidInput(
            f"{directory} lacks {missing_files[0]}. A backbone's directory needs the files that save_pretrained writes."
        )
    return directory


def find_recorded_checkpoint(name: str, revision: str | None, recorded_digest: str, extra: str = "images") -> Path:
    """Return the checkpoint directory whose digest is `recorded_digest`. ZEROBIT_BACKBONE overrides `name`."""
    location = os.environ.get("ZEROBIT_BACKBONE") or name
    directory = find_checkpoint(location, revision, extra)
    if _matches_digest(directory, recorded_digest):
        return directory
    if not Path(location).is_dir():  # the digest may cover files that the hub cache lacks
        directory = _download_snapshot(location, revision)
        if _matches_digest(directory, recorded_digest):
            return directory
    raise InvalidInput(
        f"The weights in {directory} are not those the model was trained with, so its features would not match. "
        f"Set ZEROBIT_BACKBONE to a directory with the original {name}, or train again."
    )


def compute_checkpoint_digest(
    directory: Path, weight_paths: list[Path] | None = None, *, include_all_modules: bool = True
) -> str:
    """Return the hex SHA-256 of the concatenated SHA-256 digests of the configuration and weight files.

    Models store the result, so the order of the files must not change. `weight_paths` defaults to every safetensors
    file in `directory`. For a text model, `include_all_modules` adds the files of its first module and of its routes,
    and vocabularies that are not in a tokenizer.json.
    """
    paths = [*directory.glob("config.json"), *sorted(weight_paths or directory.glob("*.safetensors"))]
    if is_text_checkpoint(directory):
        patterns = list(_TEXT_CONFIG_PATTERNS)
        for module in sentence_modules.list_top_level_modules(directory)[1:]:
            patterns += [f"{module.directory.name}/*.json", f"{module.directory.name}/*.safetensors"]
        paths += sorted(path for pattern in patterns for path in directory.glob(pattern))
        if include_all_modules:
            paths += sorted(sentence_modules.list_module_files(directory).difference(paths))
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def is_text_checkpoint(directory: Path) -> bool:
    """Return whether `directory` has a tokenizer, and neither an image processor nor a vision tower."""
    has_tokenizer = any(directory.glob("tokenizer*")) or (directory / "modules.json").exists()
    config = _read_config(directory / "config.json")
    return has_tokenizer and not any(directory.glob("*processor_config.json")) and "vision_config" not in config


def ensure_tokenizer_files(directory: Path, name: str, revision: str | None) -> Path | None:
    """Return the checkpoint directory with a complete tokenizer, or None if the backbone has none.

    A hub cache that was used only for images may lack the tokenizer, which is then downloaded.
    """
    if not _has_complete_tokenizer(directory) and revision:
        directory = _download_snapshot(name, revision)
    return directory if _has_complete_tokenizer(directory) else None


def _has_complete_tokenizer(directory: Path) -> bool:
    """Without a vocabulary file, transformers builds a tokenizer that maps every word to the unknown token."""
    patterns = ("tokenizer.json", *sentence_modules.VOCABULARY_PATTERNS)
    return any(directory.glob("tokenizer*")) and any(any(directory.glob(pattern)) for pattern in patterns)


def _matches_digest(directory: Path, recorded_digest: str) -> bool:
    """Return whether `recorded_digest` is the digest of any file set that a model may have recorded.

    A repository may also have weights for other libraries, which one cache contains and another lacks. Earlier
    releases did not digest every module of a text model.
    """
    loaded_weight_paths = [path for path in _list_loaded_weight_files(directory) if path.is_file()]
    return any(
        compute_checkpoint_digest(directory, weight_paths, include_all_modules=include_all_modules) == recorded_digest
        for weight_paths in (None, loaded_weight_paths)
        for include_all_modules in (True, False)
    )


def _find_cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Return the hub cache's snapshot if it is complete. Other programs and aborted downloads leave partial ones."""
    hub = import_library("huggingface_hub")
    with suppress(OSError, ValueError):
        for file_name in ("config.json", "modules.json"):  # static and router models have only modules.json
            path = hub.try_to_load_from_cache(name, file_name, revision=revision)
            if not isinstance(path, str):
                continue
            directory = Path(path).parent
            if not _list_missing_files(directory):
                is_usable = revision or not is_text_checkpoint(directory) or _has_optional_text_files(directory)
                return directory if is_usable else None
    return None


def _has_optional_text_files(directory: Path) -> bool:
    """If an optional file is absent, only the hub or a recorded digest can show whether the repository has it."""
    modules = sentence_modules.list_modules(directory)
    transformer_directories = [module.directory for module in modules if module.is_transformer]
    return (
        all((directory / name).is_file() for name in ("modules.json", "config_sentence_transformers.json"))
        and all(any(path.glob("sentence_*config.json")) for path in transformer_directories)
        and all(map(_has_complete_tokenizer, transformer_directories))
        and not sentence_modules.list_missing_safetensors(directory)
    )


def _download_snapshot(name: str, revision: str | None) -> Path:
    hub = import_library("huggingface_hub")
    # Users of hub mirrors set this timeout to billions of seconds.
    hub.constants.HF_HUB_ETAG_TIMEOUT = min(hub.constants.HF_HUB_ETAG_TIMEOUT, _MAX_HUB_TIMEOUT_SECONDS)
    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=_DOWNLOAD_PATTERNS))
    except Exception as error:  # the hub client does not wrap the exceptions of its HTTP library
        raise InvalidInput(
            f"The backbone {name!r} is not a directory, and its download from the hub failed: {get_first_line(error)}"
        ) from error


def _list_missing_files(directory: Path) -> list[str]:
    """Return the relative paths of the required files that `directory` lacks."""
    required_paths = [directory / "config.json", *_list_loaded_weight_files(directory)]
    if is_text_checkpoint(directory):
        if modules := sentence_modules.list_modules(directory):
            required_paths = [path for module in modules for path in module.list_required_files()]
            for module in modules:
                if module.is_transformer:
                    required_paths += _list_loaded_weight_files(module.directory)
    elif not _has_embedded_preprocessing(directory):
        required_paths.append(directory / "preprocessor_config.json")
    return [os.path.relpath(path, directory) for path in required_paths if not path.is_file()]


def _has_embedded_preprocessing(directory: Path) -> bool:
    """Return whether the image preprocessing is nested in processor_config.json or, for timm, in config.json."""
    if "image_processor" in _read_config(directory / "processor_config.json"):
        return True
    return "pretrained_cfg" in _read_config(directory / "config.json")


def _list_loaded_weight_files(directory: Path) -> list[Path]:
    """Return the weight files that transformers loads: the unsharded file, or else every shard in the index."""
    weights_path = directory / _read_config(directory / "config.json").get("transformers_weights", "model.safetensors")
    index_path = weights_path if weights_path.suffix == ".json" else directory / "model.safetensors.index.json"
    if weights_path != index_path and weights_path.is_file():
        return [weights_path]
    shard_names = sorted(set(_read_config(index_path).get("weight_map", {}).values()))
    return [directory / name for name in shard_names] or [weights_path]


def _read_config(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dict if the file is missing or malformed."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
