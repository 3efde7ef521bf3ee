"""Describing and logging a handler's failure. Nothing here raises, whatever the app does."""

import asyncio
import logging
import math
import time
import traceback
from contextlib import suppress

from headrace.client import background_loop, operations
from headrace.client.message import LeasedMessage, Refusal
from headrace.wire import tracebacks
from headrace.wire.names import is_dead_letter_queue
from headrace.wire.tracebacks import MAX_CHARACTERS
from headrace.worker.settling import SubscriptionClient

log = logging.getLogger("headrace")

_MAX_LINE_CHARACTERS = 300
_MAX_LOGGED_CHARACTERS = 2**16
_SETTINGS_FRESH_SECONDS = 1.0
_SETTINGS_WAIT_SECONDS = 1.0


class Failure:
    """An exception as text of bounded size. An excused one was not the message's fault."""

    def __init__(self, error: BaseException, is_excused: bool) -> None:
        self.is_excused = is_excused
        self.summary = _summary(error)
        whole = _traceback(error)
        self.traceback = _shortened(whole or "".join(traceback.format_tb(error.__traceback__)))
        # A log's formatter would print all of it, or fail as we did.
        self.loggable = error if 0 < len(whole) <= _MAX_LOGGED_CHARACTERS else None

    @property
    def nack_text(self) -> str:
        return tracebacks.join(self.summary, self.traceback)


class FailureLog:
    """Logs a failure as a warning, or as an error if it dead-letters the message. It may block."""

    def __init__(self, queue: str, client: SubscriptionClient) -> None:
        self._queue = queue
        self._client = client
        self._max_attempts = 0
        self._asked_at = -math.inf

    def raised(self, message: LeasedMessage, failure: Failure) -> None:
        fields = {} if failure.loggable else {"exception": failure.traceback}
        if failure.is_excused and not message._settled:
            level, event = logging.WARNING, "handler interrupted, so no attempt is spent"
        else:
            level, event = self._level(message), "handler failed"
        _log(level, event, message, failure.loggable, error=failure.summary, **fields)

    def refused(self, message: LeasedMessage, refusal: Refusal) -> None:
        """The handler has nacked or rejected the message itself."""
        event = "message rejected" if refusal.is_reject else "message nacked"
        _log(self._level(message), event, message, None, error=refusal.text[:MAX_CHARACTERS])

    def _level(self, message: LeasedMessage) -> int:
        return logging.ERROR if self._dead_letters(message) else logging.WARNING

    def _dead_letters(self, message: LeasedMessage) -> bool:
        refusal = message._refusal
        if refusal and refusal.is_reject:
            return True
        if is_dead_letter_queue(self._queue) or (message._settled and not refusal):
            return False
        if time.monotonic() - self._asked_at > _SETTINGS_FRESH_SECONDS:
            reply = self._client.run(operations.settings(self._queue))
            asking = asyncio.wait_for(reply, _SETTINGS_WAIT_SECONDS)
            with suppress(Exception):  # The last answer will do.
                settings = background_loop.submit(asking).result(_SETTINGS_WAIT_SECONDS)
                self._max_attempts = settings.max_attempts
            self._asked_at = time.monotonic()
        return 0 < self._max_attempts <= message.attempt


def _log(
    level: int, event: str, message: LeasedMessage, error: BaseException | None, /, **more: str
) -> None:
    fields = {"queue": message.queue, "id": message.id, "attempt": message.attempt}
    log_safely(level, event, error, **fields, **more)


def log_safely(
    level: int, event: str, error: BaseException | None = None, /, **fields: object
) -> None:
    with suppress(BaseException):  # The application's filters and handlers run here.
        log.log(level, event, extra=fields, exc_info=error)


def _summary(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"[:MAX_CHARACTERS]
    except BaseException:
        return f"{type(error).__name__}: <str() failed>"


def _traceback(error: BaseException) -> str:
    try:
        return "".join(traceback.format_exception(error))
    except BaseException:
        return ""


def _shortened(text: str) -> str:
    """The end is kept, since the innermost calls say most, and the start names the first cause."""
    text = "\n".join(line[:_MAX_LINE_CHARACTERS] for line in text.splitlines())
    if len(text) <= MAX_CHARACTERS:
        return text
    head = text[: MAX_CHARACTERS // 3].rpartition("\n")[0] + "\n  ...\n"
    return head + text[len(head) - MAX_CHARACTERS :].partition("\n")[2]
