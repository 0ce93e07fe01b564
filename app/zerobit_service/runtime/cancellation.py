"""Cooperative cancellation. Long loops call `raise_if_cancelled`, which raises once any active token is cancelled."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from zerobit.errors import ZerobitError

_active_tokens: ContextVar[tuple[CancellationToken, ...]] = ContextVar("active_tokens", default=())
_interrupt_lock = threading.Lock()


class CancellationToken:
    """A cancellation flag, active within `with token.activate()` on any number of threads. Tokens can be nested."""

    def __init__(self) -> None:
        self.reason: ZerobitError | None = None
        self.interrupt_callbacks: set[Callable[[], object]] = set()

    def cancel(self, reason: ZerobitError) -> None:
        """Cancel the token and call its interrupt callbacks. The first `reason` is kept."""
        with _interrupt_lock:
            self.reason = self.reason or reason
            for interrupt in self.interrupt_callbacks:
                interrupt()

    def activate(self) -> AbstractContextManager[object]:
        return _active_tokens.set((*_active_tokens.get(), self))


def raise_if_cancelled() -> None:
    """Raise a copy of the reason of the outermost cancelled token, if there is one."""
    for token in _active_tokens.get():
        if token.reason:
            raise type(token.reason)(*token.reason.args)


@contextmanager
def interrupt_on_cancel(interrupt: Callable[[], object]) -> Iterator[None]:
    """Make a blocking call cancellable although it never calls `raise_if_cancelled`.

    On cancellation, `interrupt` is called and must make the blocking call fail. It is never called after the block.
    """
    tokens = _active_tokens.get()
    with _interrupt_lock:
        for token in tokens:
            token.interrupt_callbacks.add(interrupt)
    try:
        raise_if_cancelled()
        yield
    finally:
        with _interrupt_lock:
            for token in tokens:
                token.interrupt_callbacks.discard(interrupt)
        raise_if_cancelled()
