"""Who makes the current request, and by which operation. The history records both with each change."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from zerobit_service.contract.request import PERMISSION_BY_ROLE, Permission
from zerobit_service.errors import Forbidden


class ActorContext(NamedTuple):
    name: str | None = None
    permission: Permission = Permission.WRITE  # the highest that the actor has
    is_automatic: bool = False
    operation: str | None = None


_DEFAULT_CONTEXT = ActorContext()
_context: ContextVar[ActorContext] = ContextVar("actor", default=_DEFAULT_CONTEXT)


def get_actor_context() -> ActorContext:
    return _context.get()


def get_actor() -> str | None:
    """Return the name of the request's API key, or None for a local call or a service without keys."""
    return _context.get().name


@contextmanager
def use_actor_context(context: ActorContext) -> Iterator[None]:
    with _context.set(context):
        yield


def use_actor(name: str | None, permission: Permission = Permission.WRITE) -> AbstractContextManager[object]:
    """Act as the key `name`. Pass the highest `permission` of its role: some handlers need more than their route."""
    return _context.set(ActorContext(name, permission))


def use_automatic_actor(operation: str) -> AbstractContextManager[object]:
    """Record the changes as the catalog's own `operation`, which no request asked for."""
    return _context.set(ActorContext(is_automatic=True, operation=operation))


def bind_actor[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """Return a function that calls `function` as the current actor, on any thread."""
    return use_actor_context(_context.get())(function)


def use_operation(name: str) -> AbstractContextManager[object]:
    """Record the changes as the operation `name`, unless it is part of another, as a swap is of a retraining."""
    context = _context.get()
    return _context.set(context if context.operation else context._replace(operation=name))


def has_permission(permission: Permission) -> bool:
    return _context.get().permission.value >= permission.value


def get_role() -> str:
    return next(role for role, permission in reversed(PERMISSION_BY_ROLE.items()) if has_permission(permission))


def check_write_permission(action: str) -> None:
    """Raise Forbidden for an actor that may only label. `action` completes the sentence "This key may not"."""
    if not has_permission(Permission.WRITE):
        raise Forbidden(f"This key may not {action}. Use a key that administers the catalog.")
