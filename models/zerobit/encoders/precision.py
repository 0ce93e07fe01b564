"""The precision setting, and torch's mixed precision on CPUs with AVX-512 bfloat16 and on CUDA GPUs with bfloat16.

Matrix products run in bfloat16. Sums and normalisation layers stay in float32.
"""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

type PrecisionContextFactory = Callable[[], AbstractContextManager[Any]]

# Bounds the distance between an item's float32 features and its bfloat16 or int8 ones, as a fraction of the items' mean
# distance from their centroid. It is above the largest such distance that was measured.
ROUNDING_TOLERANCE = 0.12


@dataclass(frozen=True)
class Bfloat16Config:
    """Which networks run in bfloat16. The architectures were measured; the size threshold is a heuristic."""

    # Values of transformers' `model_type` whose accuracy in bfloat16 was compared with float32.
    validated_model_types: tuple[str, ...] = ("bert", "dinov2", "mpnet", "siglip")
    # In a smaller network, operations other than matrix products dominate the run time.
    min_parameter_count: int = 5_000_000


BFLOAT16 = Bfloat16Config()


def enable_bfloat16(network: Any) -> PrecisionContextFactory:
    """Cast the linear layers of a transformers `network` in place, and return a factory of autocast contexts.

    If the device or the network is ineligible, or ZEROBIT_PRECISION is float32, only return `nullcontext`.
    A GPU is eligible only if ZEROBIT_PRECISION is bfloat16, because its rounding error has not been measured.
    """
    import torch

    default_precision = "bfloat16" if network.device.type == "cpu" else "float32"
    if (
        (os.environ.get("ZEROBIT_PRECISION") or default_precision) == "float32"
        or network.config.model_type not in BFLOAT16.validated_model_types
        or network.num_parameters() < BFLOAT16.min_parameter_count
        or not has_native_bfloat16(network.device)
    ):
        return nullcontext
    if network.device.type == "cpu":
        network.set_attn_implementation("eager")  # in bfloat16, the fused attention kernel takes three times as long
    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.bfloat16()
    return functools.partial(torch.autocast, network.device.type, torch.bfloat16)


def is_float32_required() -> bool:
    return os.environ.get("ZEROBIT_PRECISION") == "float32"


def is_cpu_bfloat16_enabled() -> bool:
    """Return whether the CPU has bfloat16 and ZEROBIT_PRECISION allows it, without importing torch."""
    return not is_float32_required() and _has_avx512_bfloat16()


@functools.cache
def _has_avx512_bfloat16() -> bool:
    """Only Linux is detected."""
    cpu_info_path = Path("/proc/cpuinfo")
    return cpu_info_path.exists() and "avx512_bf16" in cpu_info_path.read_text()


def has_native_bfloat16(device: Any) -> bool:
    """Return whether the `torch.device` multiplies bfloat16 matrices in hardware."""
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)  # Ampere
    return device.type == "cpu" and _has_avx512_bfloat16()
