"""miniqueue's HTTP routes."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import suppress

import msgspec

from headrace.broker.durable import Durable
from headrace.errors import HeadraceError, InvalidArgument, Stalled
from headrace.protocols.compat.miniqueue.subscriber import Subscriber
from headrace.protocols.http.request import JSON, STALLED, HttpRequest, Response, until
from headrace.protocols.http.routing import MESSAGE_BODY, AuthMode, Deferred, Route
from headrace.protocols.single_messages import Message
from headrace.wire.ids import Receipt
from headrace.wire.units import MAX_DURATION_MS

_MAX_COMMAND_BYTES = 1024
_READ_AHEAD_BYTES = 2**16
_SPACE = re.compile(rb"[ \t\r\n]*")
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"', re.DOTALL)
_UNDECODABLE = "error decoding command"

_COMMANDS = {"INIT", "ACK", "NACK", "BACK", "DACK"}
_INTEGER = re.compile("[+-]?[0-9]+")


class CommandStream:
    """A subscriber's request body: JSON strings, which frames may split anywhere."""

    def __init__(self, request: HttpRequest) -> None:
        self._request = request
        self._buffer = bytearray()
        self._ended = False
        self._grown = asyncio.Event()
        self._shrunk = asyncio.Event()
        self.departure = asyncio.create_task(self._read_until_departure())

    async def next(self) -> str | None:
        """None after the last. What a client sent before it left still counts."""
        while (command := self._cut()) is None:
            if self._ended:
                if self._buffer:
                    raise InvalidArgument(_UNDECODABLE)
                return None
            self._grown.clear()
            # A subscriber may think for ever, but not in the middle of a word.
            timeout_seconds = self._request.connection.timeouts.read_ms / 1000
            try:
                async with asyncio.timeout(timeout_seconds if self._buffer else None):
                    await self._grown.wait()
            except TimeoutError:
                raise Stalled(STALLED) from None
        return command

    def _cut(self) -> str | None:
        buffer = self._buffer
        self._shrunk.set()
        if space := _SPACE.match(buffer):
            del buffer[: space.end()]
        if string := _STRING.match(buffer, 0, _MAX_COMMAND_BYTES):
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                command = msgspec.json.decode(string[0], type=str)
                del buffer[: string.end()]
                return command
        elif not buffer or (buffer.startswith(b'"') and len(buffer) < _MAX_COMMAND_BYTES):
            return None
        raise InvalidArgument(_UNDECODABLE)

    async def _read_until_departure(self) -> None:
        try:
            while chunk := await self._request.read_chunk():
                self._buffer += chunk
                self._grown.set()
                while len(self._buffer) > _READ_AHEAD_BYTES:
                    self._shrunk.clear()
                    await self._shrunk.wait()
        except HeadraceError:
            return
        finally:
            self._ended = True
            self._grown.set()
        await asyncio.shield(self._request.departure())


class _Reply(msgspec.Struct, omit_defaults=True, rename="camel"):
    """One line of the response to a subscriber."""

    msg: bytes | None = None
    dack_count: int = 0
    error: str = ""

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


def _publish(request: HttpRequest, topic: str) -> Deferred[Response]:
    return Deferred(request.session.publish_one(topic, request.body), lambda _: Response(201))


async def _delete(request: HttpRequest, topic: str) -> Response:
    await request.session.delete(topic)
    return Response(200)


async def _subscribe(request: HttpRequest, topic: str) -> Response:
    request.session.identity.check_can_consume(topic)  # While a status can still say so.
    request.session.connection.label = "{}:{}".format(*request.client)
    return Response(200, _converse(request, topic), JSON)


async def _converse(request: HttpRequest, topic: str) -> AsyncGenerator[bytes, None]:
    commands = CommandStream(request)
    subscriber: Subscriber | None = None
    last_words = b""
    try:
        while (command := await commands.next()) is not None:
            name, *arguments = command.split(" ")
            delay_ms = _delay_ms(arguments) if name == "DACK" else None
            if name not in _COMMANDS:
                yield _Reply(error="unrecognised command received").line()
                continue
            if subscriber:
                await _settle(subscriber, name, delay_ms)
            elif name in ("INIT", "ACK"):
                subscriber = Subscriber(request.session, topic)
            else:
                yield _Reply(error="no message is outstanding; send INIT first").line()
                continue
            yield _delivery(await until(commands.departure, subscriber.next()))
    except HeadraceError as error:
        last_words = _Reply(error=str(error)).line()
    finally:
        commands.departure.cancel()
        request.session.close()  # The outstanding message is back before the stream ends.
    await request.session.synced()
    yield last_words


def _delivery(message: Message) -> bytes:
    return _Reply(message.body or None, message.deferrals).line()


def _delay_ms(arguments: list[str]) -> int:
    """As miniqueue reads it, and with its errors, which its clients know."""
    if not arguments:
        raise InvalidArgument("too few arguments provided to DACK")
    if not _INTEGER.fullmatch(arguments[0]) or 1000 * int(arguments[0]) > MAX_DURATION_MS:
        raise InvalidArgument("invalid DACK duration argument at position [1]")
    return max(0, 1000 * int(arguments[0]))


def _settle(subscriber: Subscriber, name: str, delay_ms: int | None) -> Durable[list[Receipt]]:
    return subscriber.ack() if name == "ACK" else subscriber.give_back(delay_ms, name == "BACK")


def _refuse(error: HeadraceError) -> Response:
    return Response(error.http_status, _Reply(error=str(error)).line(), JSON)


ROUTES = [
    Route("POST", "/publish/{topic...}", _publish, _refuse, AuthMode.PUBLISHER, MESSAGE_BODY),
    Route("POST", "/subscribe/{topic...}", _subscribe, _refuse),
    Route("DELETE", "/{topic}", _delete, _refuse),
]
