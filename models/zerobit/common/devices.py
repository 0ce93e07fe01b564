"""The device setting, which governs every network: backbones, the torch methods and the learned hash.

The innermost `use_device` block takes precedence over ZEROBIT_DEVICE. Only `resolve_device` imports torch.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from zerobit.errors import InvalidInput

DEVICE_ENV_VAR = "ZEROBIT_DEVICE"
_GPU_DEVICE_PATHS = (
    "/dev/nvidiactl",
    "/dev/nvhost-gpu",
    "/dev/nvgpu",
    "/dev/dxg",
    "/dev/kfd",
)  # with Jetson, WSL and ROCm
_DEVICE_PATTERN = re.compile(r"auto|cpu|(cuda|mps|xpu)(:(0|[1-9][0-9]?))?")

_device_override: ContextVar[str | None] = ContextVar("device_override", default=None)


@contextmanager
def use_device(device: str | None) -> Iterator[None]:
    """Run the networks that this thread uses within a `with` block on `device`, whatever ZEROBIT_DEVICE is.

    It applies to `load_dataset`, `dataset_of_texts`, `embed_texts`, `train`, `refit_hash`, the scikit-learn
    estimator, and a client's `import_file` and `retrain`. A catalog keeps the device that it was opened with.

    Args:
        device: `"cpu"`, `"cuda"`, a GPU's index as in `"cuda:1"`, or `"auto"`, which is CUDA if it is available.
            None leaves the setting unchanged.

    Raises:
        InvalidInput: `device` is not a device name. An unavailable device is reported when it is first used.
    """
    with _device_override.set(_validate_device_name(str(device)) if device else _device_override.get()):
        yield


def get_device_setting() -> str | None:
    """Return the requested device's name, or None if there is no setting."""
    device = _device_override.get() or os.environ.get(DEVICE_ENV_VAR)
    return _validate_device_name(device) if device else None


def is_accelerator_requested() -> bool:
    """Return whether the setting names a device other than the CPU. "auto" names none."""
    return get_device_setting() not in (None, "auto", "cpu")


def resolve_device() -> str:
    """Return the torch device that the setting selects. Raise `InvalidInput` if torch cannot allocate on it."""
    device = get_device_setting() or "auto"
    if device == "cpu" or (device == "auto" and "torch" not in sys.modules and not _may_have_gpu()):
        return "cpu"
    import torch

    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        if device.startswith("cuda") and torch.cuda.is_available() and "memory" not in reason:
            reason = f"the number of visible GPUs is {torch.cuda.device_count()}"
        raise InvalidInput(
            f"Torch {torch.__version__} cannot use the device {device!r}: {reason}. "
            f"Set the 'device' option or {DEVICE_ENV_VAR} to cpu, or to an available GPU."
        ) from error
    return device


def _may_have_gpu() -> bool:
    """Importing torch takes seconds, and on Linux it finds a GPU only through one of these device files."""
    return sys.platform != "linux" or any(Path(path).exists() for path in _GPU_DEVICE_PATHS)


def _validate_device_name(device: str) -> str:
    if not _DEVICE_PATTERN.fullmatch(device):
        raise InvalidInput(
            f"Expected the 'device' option or {DEVICE_ENV_VAR} to be auto, cpu, cuda, mps or xpu, "
            f"or a GPU with its index such as cuda:1, got {device!r}."
        )
    return device
