"""The service's errors, and the HTTP status of each. The client raises the same classes as the catalog."""

import errno

from zerobit.errors import InvalidInput, MissingExtra, UnreadableFile, ZerobitError


class Unauthorized(ZerobitError):
    """The API key is missing or unknown."""

    code = "unauthorized"


class Forbidden(ZerobitError):
    """A write with a read-only key, or a request from another origin."""

    code = "forbidden"


class NotFound(ZerobitError):
    """The item, class, job or route does not exist."""

    code = "not_found"


class Conflict(ZerobitError):
    """The request would overwrite existing data, or conflicts with an operation in progress."""

    code = "conflict"


class ModelMismatch(Conflict):
    """The codes or the catalog directory belong to another model."""

    code = "model_mismatch"


class SwapBlocked(Conflict):
    """The new model cannot represent some of the stored items or classes."""

    code = "swap_blocked"


class Cancelled(Conflict):
    """The job was cancelled, and changed nothing."""

    code = "cancelled"


class TooLarge(ZerobitError):
    """A body, batch or response exceeds its size limit."""

    code = "too_large"


class Unavailable(ZerobitError):
    """The server is overloaded, or a database or shard is unreachable. The request can be retried."""

    code = "unavailable"


class StorageFull(ZerobitError):
    """The disk is full. The write was not applied."""

    code = "storage_full"


HTTP_STATUS_BY_ERROR: dict[type[ZerobitError], int] = {
    Unauthorized: 401,
    Forbidden: 403,
    NotFound: 404,
    Conflict: 409,
    ModelMismatch: 409,
    SwapBlocked: 409,
    Cancelled: 409,
    TooLarge: 413,
    InvalidInput: 422,
    UnreadableFile: 422,
    MissingExtra: 501,
    Unavailable: 503,
    StorageFull: 507,
}


def to_public_error(error: Exception) -> ZerobitError | None:
    """Return the error to report to the user, or None if `error` is an internal error."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return StorageFull("The server's disk is full. Free some space and retry.")
    return error if isinstance(error, ZerobitError) else None
