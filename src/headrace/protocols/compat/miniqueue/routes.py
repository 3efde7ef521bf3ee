"""miniqueue's HTTP routes."""

from collections.abc import AsyncGenerator

import msgspec

from headrace.broker.soon import Soon, outcome
from headrace.errors import HeadraceError
from headrace.protocols.compat.miniqueue.command_stream import CommandStream
from headrace.protocols.compat.miniqueue.subscriber import Subscriber, parse_seconds
from headrace.protocols.http.exchange import JSON, Exchange, Response, until
from headrace.protocols.http.routing import Route, status_of
from headrace.wire.tokens import Receipt


class _Reply(msgspec.Struct, omit_defaults=True, rename="camel"):
    msg: bytes | None = None
    dack_count: int = 0
    error: str = ""

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


async def _publish(exchange: Exchange, topic: str) -> Response:
    await exchange.session.publish_one(topic, await exchange.read_message())
    return Response(201)


async def _delete(exchange: Exchange, topic: str) -> Response:
    await exchange.session.durable(exchange.session.delete(topic))
    return Response(200)


async def _subscribe(exchange: Exchange, topic: str) -> Response:
    exchange.session.check_can_consume(topic)  # While a status can still say so.
    exchange.session.holder.label = "{}:{}".format(*exchange.client)
    return Response(200, _converse(exchange, topic), JSON)


async def _converse(exchange: Exchange, topic: str) -> AsyncGenerator[bytes, None]:
    commands = CommandStream(exchange)
    subscriber: Subscriber | None = None
    last_words = b""
    try:
        while (command := await commands.next()) is not None:
            if command == "INIT" and subscriber is None:
                subscriber = Subscriber(exchange.session, topic)
            elif command not in ("INIT", "ACK", "NACK", "BACK") and not _is_dack(command):
                yield _Reply(error="unrecognised command received").line()
                continue
            elif subscriber is None:
                yield _Reply(error="no message is outstanding; send INIT first").line()
                continue
            else:
                await outcome(_settle(subscriber, command))
            message = await until(commands.departure, subscriber.next())
            yield _Reply(message.body or None, message.deferrals).line()
    except HeadraceError as error:
        last_words = _Reply(error=str(error)).line()
    finally:
        commands.departure.cancel()
        exchange.session.close()  # The outstanding message is back before the stream ends.
    await exchange.session.synced()
    yield last_words


def _is_dack(command: str) -> bool:
    return command.partition(" ")[0] == "DACK"


def _settle(subscriber: Subscriber, command: str) -> Soon[list[Receipt]]:
    if command == "ACK":
        return subscriber.ack()
    if _is_dack(command):
        return subscriber.give_back(parse_seconds(command.partition(" ")[2]))
    return subscriber.give_back(to_back=command == "BACK")


def _refuse(error: HeadraceError) -> Response:
    return Response(status_of(error), _Reply(error=str(error)).line(), JSON)


ROUTES = [
    Route("POST", "/publish/{topic...}", _publish, _refuse),
    Route("POST", "/subscribe/{topic...}", _subscribe, _refuse),
    Route("DELETE", "/{topic}", _delete, _refuse),
]
