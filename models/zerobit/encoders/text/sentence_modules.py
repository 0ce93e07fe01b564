"""Reads the directory layout of a sentence-transformers model without importing the library."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

VOCABULARY_PATTERNS = ("*vocab.json", "*vocab.txt", "*merges.txt", "*.model")
_ROUTER_CONFIG_FILES = ("router_config.json", "config.json")  # in the library's order of preference
# The required files of the module classes that need something other than config.json.
_REQUIRED_FILES_BY_CLASS = {
    "Normalize": (),
    "StaticEmbedding": ("tokenizer.json",),
    "CNN": ("cnn_config.json",),
    "LSTM": ("lstm_config.json",),
    "WordEmbeddings": ("wordembedding_config.json",),
}
# The library loads these modules' weights itself, and unpickles pytorch_model.bin if model.safetensors is missing.
_CLASSES_WITH_WEIGHTS = (
    "CNN",
    "Dense",
    "LSTM",
    "LayerNorm",
    "StaticEmbedding",
    "WeightedLayerPooling",
    "WordEmbeddings",
)


class SavedModule(NamedTuple):
    """One module of a saved sentence-transformers pipeline."""

    directory: Path
    class_name: str

    @property
    def is_transformer(self) -> bool:
        return self.class_name in ("Transformer", "MLMTransformer", "CLIPModel")

    @property
    def is_router(self) -> bool:
        return self.class_name in ("Router", "Asym")

    def list_required_files(self) -> list[Path]:
        """Return the files that the module needs, excluding its weights."""
        if self.is_router:
            paths = [self.directory / name for name in _ROUTER_CONFIG_FILES]
            return [next(filter(Path.is_file, paths), paths[0])]
        return [self.directory / name for name in _REQUIRED_FILES_BY_CLASS.get(self.class_name, ("config.json",))]


def list_top_level_modules(directory: Path) -> list[SavedModule]:
    """Return the modules that modules.json lists, or an empty list if it is missing or malformed."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        entries = json.loads((directory / "modules.json").read_bytes())
        return [SavedModule(directory / entry["path"], entry["type"].rpartition(".")[2]) for entry in entries]
    return []


def list_modules(directory: Path) -> list[SavedModule]:
    """Return all modules, including those inside routers, in the order of `torch.nn.Module.modules`."""
    return list(chain.from_iterable(map(_walk_module, list_top_level_modules(directory))))


def list_missing_safetensors(directory: Path) -> list[Path]:
    """Return the absent model.safetensors paths of the modules that have weights and are not transformers."""
    modules = [module for module in list_modules(directory) if module.class_name in _CLASSES_WITH_WEIGHTS]
    return [path for module in modules if not (path := module.directory / "model.safetensors").is_file()]


def list_module_files(directory: Path) -> set[Path]:
    """Return the files that the modules read, except the weights and JSON files of a transformer in `directory`."""
    paths: set[Path] = set()
    for module in list_modules(directory):
        patterns = ["*.json", "*.safetensors"] if module.directory != directory else []
        if not (module.directory / "tokenizer.json").is_file():  # tokenizer.json takes precedence over vocabulary files
            patterns += VOCABULARY_PATTERNS
        paths.update(module.list_required_files(), *map(module.directory.glob, patterns))
    return paths


def _walk_module(module: SavedModule) -> Iterator[SavedModule]:
    """Yield `module` and its descendants in pre-order."""
    yield module
    children = []
    if module.is_router:
        with suppress(OSError, ValueError, TypeError, KeyError):  # the library reports a malformed configuration
            config = json.loads(module.list_required_files()[0].read_bytes())
            child_names = dict.fromkeys(chain.from_iterable(config["structure"].values()))
            children = [
                SavedModule(module.directory / name, config["types"][name].rpartition(".")[2]) for name in child_names
            ]
    for child in children:
        yield from _walk_module(child)
