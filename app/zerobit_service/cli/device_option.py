"""A decorator that adds `--device` to a command that runs networks on the caller's host, even with `--url`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from zerobit.common.devices import get_device_setting, use_device
from zerobit_service.cli.options import DeviceOption


def add_device_option(command: Callable[..., None]) -> Callable[..., None]:
    """Add `device` to the signature of `command`, which then runs with that device setting."""

    @functools.wraps(command)
    def run_command(device: str | None, **arguments: Any) -> None:
        with use_device(device):
            get_device_setting()  # an invalid ZEROBIT_DEVICE fails before any file is read
            command(**arguments)

    parameter = inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=DeviceOption)
    parameters = [*inspect.signature(command).parameters.values(), parameter]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
