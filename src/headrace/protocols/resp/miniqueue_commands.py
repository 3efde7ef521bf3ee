"""The commands of miniqueue's Redis protocol. Its PUBLISH is also Headrace's own."""

from operator import attrgetter

from headrace.errors import InvalidArgument
from headrace.protocols.compat.miniqueue.subscriber import Subscriber, parse_seconds
from headrace.protocols.resp import replies
from headrace.protocols.resp.call import Call, Then, command
from headrace.protocols.resp.replies import OK, Encoded


@command("TOPICS")
def topics(call: Call) -> Encoded:
    call.end()
    return replies.simple(f"[{' '.join(call.session.queue_names())}]")


@command("SUBSCRIBE topic")
def subscribe(call: Call) -> Then:
    topic = call.last_text()
    if call.peer.subscriber:
        raise InvalidArgument("this connection has a subscription already; open another")
    call.peer.subscriber = Subscriber(call.session, topic)
    return _next_message(call.peer.subscriber, b"")


@command("ACK")
def ack(call: Call) -> Then:
    (subscriber := _subscriber(call)).ack()
    return _next_message(subscriber, OK)


@command("NACK")
def nack(call: Call) -> Then:
    (subscriber := _subscriber(call)).give_back()
    return _next_message(subscriber, OK)


@command("BACK")
def back(call: Call) -> Then:
    (subscriber := _subscriber(call)).give_back(to_back=True)
    return _next_message(subscriber, OK)


@command("DACK [seconds]")
def dack(call: Call) -> Then:
    delay_ms = parse_seconds(call.text() if call.more else "1")
    (subscriber := _subscriber(call)).give_back(delay_ms)
    return _next_message(subscriber, OK)


def _subscriber(call: Call) -> Subscriber:
    call.end()
    if call.peer.subscriber is None:
        raise InvalidArgument("no message is outstanding; SUBSCRIBE first, or see HR.ACK")
    return call.peer.subscriber


def _next_message(subscriber: Subscriber, meanwhile: bytes) -> Then:
    return Then(subscriber.next(), attrgetter("body"), meanwhile)
