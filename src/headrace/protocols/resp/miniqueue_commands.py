"""The commands of miniqueue's Redis protocol. Its PUBLISH is also Headrace's own."""

from operator import attrgetter
from typing import Any

from headrace.broker.durable import Durable
from headrace.errors import InvalidArgument
from headrace.protocols.compat.miniqueue.subscriber import Subscriber, parse_seconds
from headrace.protocols.resp import replies
from headrace.protocols.resp.call import Call, DeferredReply, command, reply
from headrace.protocols.resp.replies import OK


@command("TOPICS")
def topics(call: Call) -> Any:
    call.end()
    return reply(call.session.queue_names(), lambda names: replies.simple(f"[{' '.join(names)}]"))


@command("SUBSCRIBE topic")
def subscribe(call: Call) -> DeferredReply:
    topic = call.last_text()
    if call.peer.subscriber:
        raise InvalidArgument("this connection has a subscription already; open another")
    subscriber = Subscriber(call.session, topic)

    def begin(_: None) -> DeferredReply:
        call.peer.subscriber = subscriber
        return _next_message(subscriber, b"")

    return reply(subscriber.subscribed, begin)


@command("ACK")
def ack(call: Call) -> Any:
    subscriber = _subscriber(call)
    return _go_on(subscriber, subscriber.ack())


@command("NACK")
def nack(call: Call) -> Any:
    subscriber = _subscriber(call)
    return _go_on(subscriber, subscriber.give_back())


@command("BACK")
def back(call: Call) -> Any:
    subscriber = _subscriber(call)
    return _go_on(subscriber, subscriber.give_back(to_back=True))


@command("DACK [seconds]")
def dack(call: Call) -> Any:
    delay_ms = parse_seconds(call.text() if call.more else "1")
    subscriber = _subscriber(call)
    return _go_on(subscriber, subscriber.give_back(delay_ms))


def _subscriber(call: Call) -> Subscriber:
    call.end()
    if call.peer.subscriber is None:
        raise InvalidArgument("no message is outstanding; SUBSCRIBE first, or see HR.ACK")
    return call.peer.subscriber


def _go_on(subscriber: Subscriber, settled: Durable[object]) -> Any:
    def confirm(_: object) -> DeferredReply:
        subscriber.check()
        return _next_message(subscriber, OK)

    return reply(settled, confirm)


def _next_message(subscriber: Subscriber, meanwhile: bytes) -> DeferredReply:
    return DeferredReply(subscriber.next(), attrgetter("body"), meanwhile)
