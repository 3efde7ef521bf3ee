"""miniqueue's HTTP routes."""

import re
from collections.abc import AsyncGenerator

import msgspec

from headrace.broker.futures import MaybeFuture, outcome
from headrace.errors import HeadraceError, InvalidArgument
from headrace.protocols.compat.miniqueue.command_stream import CommandStream
from headrace.protocols.compat.miniqueue.subscriber import Subscriber
from headrace.protocols.http.request import JSON, HttpRequest, Response, until
from headrace.protocols.http.routing import Route, status_of
from headrace.wire.ids import Receipt
from headrace.wire.units import MAX_DURATION_MS

_COMMANDS = {"INIT", "ACK", "NACK", "BACK", "DACK"}
_INTEGER = re.compile("[+-]?[0-9]+")


class _Reply(msgspec.Struct, omit_defaults=True, rename="camel"):
    msg: bytes | None = None
    dack_count: int = 0
    error: str = ""

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


async def _publish(exchange: HttpRequest, topic: str) -> Response:
    await exchange.session.publish_one(topic, await exchange.read_message())
    return Response(201)


async def _delete(exchange: HttpRequest, topic: str) -> Response:
    await exchange.session.durable(exchange.session.delete(topic))
    return Response(200)


async def _subscribe(exchange: HttpRequest, topic: str) -> Response:
    exchange.session.check_can_consume(topic)  # While a status can still say so.
    exchange.session.holder.label = "{}:{}".format(*exchange.client)
    return Response(200, _converse(exchange, topic), JSON)


async def _converse(exchange: HttpRequest, topic: str) -> AsyncGenerator[bytes, None]:
    commands = CommandStream(exchange)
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
                await outcome(_settle(subscriber, name, delay_ms))
            elif name in ("INIT", "ACK"):
                subscriber = Subscriber(exchange.session, topic)
            else:
                yield _Reply(error="no message is outstanding; send INIT first").line()
                continue
            message = await until(commands.departure, subscriber.next())
            yield _Reply(message.body or None, message.deferrals).line()
    except HeadraceError as error:
        last_words = _Reply(error=str(error)).line()
    finally:
        commands.departure.cancel()
        exchange.session.close()  # The outstanding message is back before the stream ends.
    await exchange.session.synced()
    yield last_words


def _delay_ms(arguments: list[str]) -> int:
    """As miniqueue reads it, and with its errors, which its clients know."""
    if not arguments:
        raise InvalidArgument("too few arguments provided to DACK")
    if not _INTEGER.fullmatch(arguments[0]) or 1000 * int(arguments[0]) > MAX_DURATION_MS:
        raise InvalidArgument("invalid DACK duration argument at position [1]")
    return max(0, 1000 * int(arguments[0]))


def _settle(subscriber: Subscriber, name: str, delay_ms: int | None) -> MaybeFuture[list[Receipt]]:
    return subscriber.ack() if name == "ACK" else subscriber.give_back(delay_ms, name == "BACK")


def _refuse(error: HeadraceError) -> Response:
    return Response(status_of(error), _Reply(error=str(error)).line(), JSON)


ROUTES = [
    Route("POST", "/publish/{topic...}", _publish, _refuse),
    Route("POST", "/subscribe/{topic...}", _subscribe, _refuse),
    Route("DELETE", "/{topic}", _delete, _refuse),
]
