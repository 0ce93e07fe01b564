"""Lazy imports of the Hugging Face libraries and ONNX Runtime, and translation of their exceptions to zerobit's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from zerobit.errors import InvalidInput, MissingExtra, ZerobitError, import_extra

# The arguments of `pip install`, by the package that an ImportError from transformers mentions.
_PIP_ARGUMENTS_BY_PACKAGE = {
    **dict.fromkeys(("timm", "torchvision"), '".[timm]"'),
    **dict.fromkeys(("sentencepiece", "protobuf"), "sentencepiece protobuf"),
}


def import_library(module_name: str, extra: str = "images") -> ModuleType:
    """Import `module_name` with telemetry disabled. If it is missing, the error recommends `extra`."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at the first import
    return import_extra(module_name, extra)


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS, which torch follows and ONNX Runtime does not, or else the number of usable CPUs."""
    setting = os.environ.get("OMP_NUM_THREADS", "")
    return int(setting) if setting.isdecimal() and int(setting) else os.process_cpu_count() or 1


def import_transformers() -> ModuleType:
    """Import transformers with its warnings and progress bars disabled."""
    transformers = import_library("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def translate_backbone_errors(backbone_name: str) -> Iterator[None]:
    """Raise `MissingExtra` for an ImportError in the block, and `InvalidInput` for any other third-party exception."""
    try:
        yield
    except ZerobitError:
        raise
    except ImportError as error:
        reason = get_first_line(error).partition(". ")[0].rstrip(".")
        remedy = _format_install_hint(error)
        raise MissingExtra(f"The backbone {backbone_name} needs more packages: {reason}.{remedy}") from error
    except Exception as error:  # the exception type depends on the architecture and the file format
        raise InvalidInput(f"Cannot use the backbone {backbone_name}: {get_first_line(error)}") from error


def get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _format_install_hint(error: ImportError) -> str:
    for package, pip_arguments in _PIP_ARGUMENTS_BY_PACKAGE.items():
        if package in str(error).lower():
            return f" In the zerobit directory, run: pip install {pip_arguments}"
    return ""
