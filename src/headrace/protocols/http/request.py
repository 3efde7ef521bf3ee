"""One HTTP request and its response, over ASGI. Nothing is read past a limit or waited for long."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, TypeVar

from headrace.broker.api import Session
from headrace.broker.durable import to_future
from headrace.broker.grants import Right
from headrace.errors import InvalidArgument, TooLarge
from headrace.protocols.read_timeout import ReadTimeout

T = TypeVar("T")
Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]

TEXT = b"text/plain; charset=utf-8"
JSON = b"application/json"
BINARY = b"application/octet-stream"
NO_SNIFFING = (b"x-content-type-options", b"nosniff")  # A body is never taken for a page.

_LINGER_SECONDS = 2.0  # Of silence.
_LONGEST_LINGER_SECONDS = 15.0


class Response(NamedTuple):
    """What a handler returns. A body that is a generator is streamed."""

    status: int
    body: bytes | AsyncGenerator[bytes, None] = b""
    content_type: bytes = TEXT
    headers: Sequence[tuple[bytes, bytes]] = ()


class ClientGone(InvalidArgument):
    """Usually nobody is left to hear this. One who garbled a chunk is."""

    def __init__(self) -> None:
        super().__init__("the request's body was cut short or malformed")


class HttpRequest:
    """A request as its handler sees it: the headers, the caller's session, and the unread body."""

    session: Session

    def __init__(
        self, scope: Event, receive: Receive, send: Send, read_timeout: ReadTimeout
    ) -> None:
        self.method: str = scope["method"]
        self.path: bytes = scope["raw_path"]
        self.query: bytes = scope["query_string"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.client: tuple[str, str] = scope["client"]
        self.read_timeout = read_timeout
        self._receive = receive
        self._send = send
        length = self.headers.get(b"content-length")
        self.length = int(length) if length else -1  # Unknown.
        self._read_bytes = 0
        self._unread = self.length != 0

    async def read(self, limit: int, limit_name: str = "") -> bytes:
        """The whole body. It is refused as soon as it is known to be too large."""
        pieces = [await self.read_piece(limit, limit_name)]
        while self._unread:
            pieces.append(await self.read_piece(limit, limit_name))
        await self.session.scheduler.admit()
        return b"".join(pieces)

    async def read_piece(self, limit: int, limit_name: str = "") -> bytes:
        """What comes next of a body that may have `limit` bytes in all. Empty at its end."""
        if not self._read_bytes and self.session.congested:
            await self.wait_out_congestion()
        piece = b""
        while self._unread and not piece and self.length <= limit:
            with self.read_timeout:
                piece = self._chunk_in(await self._receive())
        self._read_bytes += len(piece)
        if self._read_bytes > limit or self.length > limit:
            named = f" ({limit_name})" if limit_name else ""
            raise TooLarge(f"the request's body is over the limit of {limit:,} bytes{named}")
        if self._read_bytes == self.length:  # Waiting to be told so would cost a change of threads.
            self._unread = False
        elif not self._unread and self._read_bytes < self.length:
            raise ClientGone  # An HTTP/2 reset can look like a proper end.
        return piece

    async def wait_out_congestion(self) -> None:
        while self.session.congested:
            await self.session.synced()

    def read_message(self) -> Awaitable[bytes]:
        self.session.identity.require_if_anonymous(Right.PUBLISH)
        return self.read(self.session.limits.max_body, "max_body")

    async def read_chunk(self) -> bytes:
        """Whatever comes next, however long that takes. Empty at the end of the body."""
        while self._unread:
            if chunk := self._chunk_in(await self._receive()):
                return chunk
        return b""

    def _chunk_in(self, event: Event) -> bytes:
        self._unread = event.get("more_body", False)
        if event["type"] == "http.disconnect":
            raise ClientGone
        chunk: bytes = event["body"]
        return chunk

    async def departure(self) -> None:
        """Returns when the client leaves. The rest of the body is dropped."""
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def while_present(self, wait: Awaitable[T]) -> T:
        """The result of a long wait, which is cancelled if the client leaves."""
        departure = asyncio.create_task(self.departure())
        try:
            return await until(departure, wait)
        finally:
            departure.cancel()

    async def respond(self, response: Response) -> None:
        status, body, content_type, extra = response
        headers = [(b"content-type", content_type), NO_SNIFFING, *extra] if body else extra
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        if not isinstance(body, bytes):
            async with aclosing(body):
                await self._write(b"")  # Sends the head at once.
                async for chunk in body:
                    await self._write(chunk)
            body = b""
        await self._send({"type": "http.response.body", "body": body})

    async def linger(self) -> None:
        """Closing with a body unread would reset the connection, and lose the refusal."""
        with suppress(TimeoutError, ClientGone):
            async with asyncio.timeout(_LONGEST_LINGER_SECONDS):
                while self._unread:  # Python 3.11's `wait_for` would lose a cancellation.
                    async with asyncio.timeout(_LINGER_SECONDS):
                        await self.read_chunk()

    async def _write(self, chunk: bytes) -> None:
        try:
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
        except RuntimeError:  # How Granian says that the stream is closed.
            raise ClientGone from None


async def until(departure: "asyncio.Future[Any]", wait: Awaitable[T]) -> T:
    waiting = to_future(wait)
    try:
        await asyncio.wait([waiting, departure], return_when=asyncio.FIRST_COMPLETED)
        if not waiting.done():
            raise ClientGone
        return waiting.result()
    finally:
        waiting.cancel()
