"""The `around_message` generators of one message."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from contextvars import Context, Token, copy_context
from types import TracebackType
from typing import Any

Around = Callable[[Any], AbstractContextManager[object]]


class Middleware:
    """A context manager around a handler, which another thread can leave if the handler hangs.

    A context variable can be reset only in the context that set it, and a hung thread never leaves
    its own. So the generators have a context to themselves, and values are copied to and from it.
    """

    def __init__(self, arounds: list[Around], message: object) -> None:
        self._arounds = arounds
        self._message = message
        self._context = copy_context()
        self._left = threading.Lock()
        self._stack: ExitStack | None = None

    def __enter__(self) -> None:
        stack = self._context.run(self._enter_all)
        self._tokens = _set_all(self._context)
        self._stack = stack

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        if not (stack := self._take_stack()):
            return False
        try:
            self._context.run(_set_all, copy_context())
            return self._context.run(stack.__exit__, kind, error, traceback)
        finally:
            for token in self._tokens:
                with suppress(ValueError):  # The garbage collector is closing a stuck coroutine.
                    token.var.reset(token)
            _set_all(self._context)

    def abort(self, error: BaseException) -> None:
        """Raise the error in each generator, in place of the handler."""
        if stack := self._take_stack():
            self._context.run(stack.__exit__, type(error), error, error.__traceback__)

    def _enter_all(self) -> ExitStack:
        with ExitStack() as stack:
            for around in self._arounds:
                stack.enter_context(around(self._message))
            return stack.pop_all()

    def _take_stack(self) -> ExitStack | None:
        return self._stack if self._stack and self._left.acquire(blocking=False) else None


def _set_all(values: Context) -> list[Token[Any]]:
    return [variable.set(value) for variable, value in values.items()]
