"""The exceptions that a user can act on. Each has a stable `code`, which REST error responses also carry."""

import importlib
from types import ModuleType


class ZerobitError(Exception):
    """The base class of zerobit's exceptions, including those in `zerobit_service.errors`.

    `str(error)` gives the cause and, where there is one, the remedy; its wording may change between releases.
    `error.code` is a stable string that identifies the type of error, and is the same in REST responses.
    """

    code = "error"


class InvalidInput(ZerobitError, ValueError):
    """An argument, setting or input file is invalid, such as features of the wrong shape or with NaN values.

    The message names the invalid value. This is also a `ValueError`. Its `code` is "invalid_input" (HTTP 422).
    """

    code = "invalid_input"


class UnreadableFile(ZerobitError):
    """A model, catalog or backup is missing, is corrupt, or was written by a newer release.

    Its `code` is "unreadable_file" (HTTP 422). An unreadable dataset or table raises `InvalidInput` instead.
    """

    code = "unreadable_file"


class MissingExtra(ZerobitError):
    """The operation needs an optional dependency that is not installed.

    The message gives the `pip install` command for the extra. Its `code` is "missing_extra" (HTTP 501).
    """

    code = "missing_extra"


def import_extra(module_name: str, extra_name: str) -> ModuleType:
    """Import an optional dependency, or raise MissingExtra with the command that installs `extra_name`."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise MissingExtra(
            f'This needs {module_name}. In the zerobit directory, run: pip install ".[{extra_name}]"'
        ) from error
