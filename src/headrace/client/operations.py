"""What the SDK can do with messages and with queues, written once for both clients.

An operation yields commands and is sent their replies, so it does no I/O itself. `blocking` and
`awaited`, at the end, turn one into a method of a client, with its signature and its docstring.
"""

import inspect
import math
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import starmap
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, Unpack, get_args

from headrace.client.message import LeasedMessage, Refusal, StoredMessage, index_ranges
from headrace.client.protocol import Command, FollowUp, Operation, Word, pack
from headrace.client.values import (
    Body,
    Compaction,
    ConsumerInfo,
    Duration,
    Outgoing,
    ReaderInfo,
    SettingChanges,
    Settings,
    Stats,
    decoded,
    format_duration,
    from_reply,
    seconds,
)
from headrace.errors import HeadraceError, InvalidArgument, LeaseLost
from headrace.wire import tracebacks, views
from headrace.wire.ids import format_receipt, merge_receipts, parse_receipt
from headrace.wire.names import dead_letter_name
from headrace.wire.options import changes_as_pairs

M = TypeVar("M", bound=LeasedMessage)
Held = LeasedMessage | str | Iterable[LeasedMessage | str]
"""One or many messages, or their receipts."""

_LONGEST_POLL_SECONDS = 10.0  # A longer wait is several polls, so that a dead link is noticed.
_REDRIVE_STEP = 5000

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


# Messages


def publish(
    queue: str,
    body: Body,
    headers: Mapping[str, str] | None = None,
    *,
    key: str | None = None,
    priority: int = 0,
    delay: Duration = 0,
    ttl: Duration | None = None,
    dedup_id: str | None = None,
) -> Operation[str]:
    """Store a message. Returns its id once it is on disk."""
    options = _options(headers, key, priority, delay, ttl, dedup_id)
    id: bytes = yield Command(["HR.PUBLISH", queue, _bytes(body), *options], once=True)
    return id.decode()


def publish_many(queue: str, bodies: Iterable[Body | Outgoing]) -> Operation[list[str]]:
    """Store all of these messages, or none. Returns their ids, in order."""
    if isinstance(bodies, Body):
        raise InvalidArgument("publish_many takes a list of bodies; use publish for one")
    ids = yield Command(["HR.PUBLISH_MANY", queue, *batch_words(bodies)], once=True)
    return list(map(bytes.decode, ids))


def publish_topic(
    routing_key: str,
    body: Body,
    headers: Mapping[str, str] | None = None,
    *,
    key: str | None = None,
    priority: int = 0,
    delay: Duration = 0,
    ttl: Duration | None = None,
    dedup_id: str | None = None,
) -> Operation[dict[str, str]]:
    """Store a copy in each queue bound to the routing key, and return its id in each.

    Raises `Unroutable` if there is no such queue.
    """
    options = _options(headers, key, priority, delay, ttl, dedup_id)
    words = ["HR.PUBLISH_TOPIC", routing_key, _bytes(body), *options]
    return dict(decoded((yield Command(words, once=True))))


def receive(
    kind: type[M],
    client: Any,
    queue: str,
    count: int,
    wait: Duration,
    lease: Duration | None,
    acked: Held | None,
) -> Operation[list[M]]:
    remaining = seconds(wait, "wait")
    deadline = time.monotonic() + remaining
    words: list[Word] = ["HR.RECEIVE", queue, "MAX", count, "PACKED"]
    if lease is not None:
        words += lease_option(lease)
    if acked is not None and (packed := (yield from _ack_and_receive(acked, words))):
        return kind._unpack(packed, client)
    while True:
        poll = min(remaining, _LONGEST_POLL_SECONDS)
        waiting = [*words, "WAIT", format_duration(poll, "wait")] if poll else words
        packed = yield Command(waiting, wait=poll)
        if packed or (remaining := deadline - time.monotonic()) <= 0:
            return kind._unpack(packed, client)


def _ack_and_receive(acked: Held, words: list[Word]) -> Operation[bytes | None]:
    """The receive does not wait, since that would hold up the news of the ack."""
    receiving = FollowUp(pack(words))
    try:
        yield from _settle("HR.ACK", acked, [], follow_up=receiving)
    except HeadraceError:
        with suppress(HeadraceError):  # The caller will never see these messages.
            yield from release(LeasedMessage._unpack(receiving.result))
        raise
    return receiving.result


def take(kind: type[M], client: Any, queue: str, id: str, lease: Duration | None) -> Operation[M]:
    packed = yield Command(["HR.TAKE", queue, id, *lease_option(lease), "PACKED"])
    return kind._unpack(packed, client)[0]


def ack(messages: Held) -> Operation[None]:
    """The work is done. If some leases were lost, `LeaseLost` names them; the rest are acked."""
    return _settle("HR.ACK", messages, [])


def nack(
    messages: Held, error: str = "", delay: Duration | None = None, *, back: bool = False
) -> Operation[None]:
    """The attempt failed. Retry after `delay`, or else the queue's backoff."""
    options: list[Word] = ["ERROR", _text(error), *_requeue_options(delay, back)]
    return _settle("HR.NACK", messages, options, Refusal(str(error), is_reject=False))


def release(
    messages: Held, delay: Duration | None = None, *, back: bool = False
) -> Operation[None]:
    """Give messages back without spending an attempt."""
    return _settle("HR.RELEASE", messages, _requeue_options(delay, back))


def reject(messages: Held, reason: str = "") -> Operation[None]:
    """Dead-letter messages now, because no retry can help."""
    refusal = Refusal(str(reason), is_reject=True)
    return _settle("HR.REJECT", messages, ["REASON", _text(reason)], refusal)


def extend(messages: Held, lease: Duration) -> Operation[None]:
    """Make the leases end this long from now."""
    return _settle("HR.EXTEND", messages, lease_option(lease), final=False)


def batch_words(bodies: Iterable[Body | Outgoing]) -> list[Word]:
    items: list[Any] = list(bodies)
    options: list[Word] = []
    if set(map(type, items)) != {bytes}:
        for index, item in enumerate(items):
            if isinstance(item, Outgoing):
                own = _options(
                    item.headers, item.key, item.priority, item.delay, item.ttl, item.dedup_id
                )
                options += ["FOR", index, *own] if own else []
            items[index] = _bytes(item.body if isinstance(item, Outgoing) else item)
    return [len(items), *items, *options]


def lease_option(lease: Duration | None) -> list[Word]:
    return [] if lease is None else ["LEASE", format_duration(lease, "lease")]


def _settle(
    name: str,
    held: Held,
    options: list[Word],
    refusal: Refusal | None = None,
    final: bool = True,
    follow_up: FollowUp | None = None,
) -> Operation[None]:
    items = [held] if isinstance(held, (StoredMessage, str)) else list(held)
    if not items:
        return
    ranges, others = index_ranges(items)
    receipts = []
    for delivery, start, stop in ranges:
        receipts += delivery.receipts(start, stop)
    words = [name, *starmap(format_receipt, merge_receipts(receipts)), *map(_receipt, others)]
    lost = None
    try:
        yield Command([*words, *options], once=final, follow_up=follow_up)
    except LeaseLost as error:
        lost = _name_the_lost(str(error), items)
    if final:
        for delivery, start, stop in ranges:
            delivery.settled[start:stop] = b"\1" * (stop - start)
            if refusal and not lost:
                delivery.refusals.update(dict.fromkeys(range(start, stop), refusal))
    if lost:
        raise lost


def _receipt(item: object) -> str:
    if not isinstance(item, str):
        raise InvalidArgument(
            f"only a received message or its receipt can be settled: {item!r:.80}"
        )
    return item if "." in item else item + "."  # Never a keyword, whatever it is.


def _name_the_lost(refusal: str, items: Sequence[object]) -> LeaseLost:
    receipts = []
    for word in refusal.partition(": ")[2].split():
        if parsed := parse_receipt(word):
            positions = range(parsed.start, parsed.stop)
            receipts += [format_receipt(parsed.lease, each, each + 1) for each in positions]
        else:
            receipts.append(word.strip("'").removesuffix("."))
    stale = set(receipts)
    ids = [each.id for each in items if isinstance(each, LeasedMessage) and each.receipt in stale]
    names = ids or receipts
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    why = "it was already settled or purged, its lease expired, or its subscription ended"
    return LeaseLost(f"no longer leased to this client: {listed} ({why})", receipts, ids)


def _requeue_options(delay: Duration | None, back: bool) -> list[Word]:
    options: list[Word] = [] if delay is None else ["DELAY", format_duration(delay, "delay")]
    return [*options, "BACK"] if back else options


def _options(
    headers: Mapping[str, str] | None,
    key: str | None,
    priority: int,
    delay: Duration,
    ttl: Duration | None,
    dedup_id: str | None,
) -> list[Word]:
    words: list[Word] = []
    for name, value in (headers or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise InvalidArgument(f"headers map text to text, not {name!r:.40} to {value!r:.40}")
        words += ("HEADER", name, value)
    if key is not None:
        words += ("KEY", key)
    if priority:
        words += ("PRIORITY", priority)
    if delay:
        words += ("DELAY", format_duration(delay, "delay"))
    if ttl is not None:
        words += ("TTL", format_duration(ttl, "ttl"))
    if dedup_id is not None:
        words += ("DEDUP_ID", dedup_id)
    return words


def _bytes(body: Body) -> bytes | str:
    if isinstance(body, (bytes, str)):
        return body
    if isinstance(body, bytearray | memoryview):
        return bytes(body)
    raise InvalidArgument(
        f"a body is bytes or text, not {type(body).__name__}; encode it first, as with json.dumps"
    )


def _text(text: object) -> bytes:
    """An error's text is never itself a reason to fail."""
    return str(text)[: tracebacks.MAX_JOINED_CHARACTERS].encode(errors="backslashreplace")


# Queues


@dataclass(frozen=True, slots=True)
class Page:
    """Some of a queue's messages, as `browse` returns them."""

    messages: list[StoredMessage]
    cursor: str | None  # Pass it to `browse` for the next page. None after the last.


def configure(queue: str, **changes: Unpack[SettingChanges]) -> Operation[Settings]:
    """Change the settings that are named, and leave the others. Returns them all."""
    return configure_by_text(queue, changes_as_pairs(changes, format_duration))


def configure_by_text(queue: str, pairs: Iterable[tuple[str, Word]]) -> Operation[Settings]:
    words = [word for pair in pairs for word in pair]
    return from_reply(Settings, (yield Command(["HR.CONFIGURE", queue, *words])))


def settings(queue: str) -> Operation[Settings]:
    return from_reply(Settings, (yield Command(["HR.SETTINGS", queue])))


def stats(queue: str) -> Operation[Stats]:
    """A queue that does not exist yet counts as empty."""
    return from_reply(Stats, (yield Command(["HR.STATS", queue])))


def status(queue: str) -> Operation[views.Status]:
    """Why the queue holds what it does. For the command line, and not a method."""
    return views.Status.from_map(decoded((yield Command(["HR.STATUS", queue]))))


def cluster() -> Operation[views.Cluster]:
    """The brokers and their shards. For the command line, and not a method."""
    return views.Cluster.from_map(decoded((yield Command(["HR.CLUSTER"]))))


def queues() -> Operation[list[Stats]]:
    """Every queue, by name."""
    found: list[Stats] = []
    while page := (yield Command(["HR.QUEUES", "AFTER", found[-1].name if found else ""])):
        found += [from_reply(Stats, each) for each in page]
    return found


def consumers(queue: str) -> Operation[list[ConsumerInfo]]:
    """The queue's subscribers."""
    return [from_reply(ConsumerInfo, each) for each in (yield Command(["HR.CONSUMERS", queue]))]


def browse(
    queue: str,
    state: Literal["ready", "delayed", "leased", "claimed"] = "ready",
    *,
    limit: int = 100,
    cursor: str | None = None,
) -> Operation[Page]:
    """Look at messages in order of delivery, without leasing them."""
    words: list[Word] = ["HR.BROWSE", queue, "STATE", state, "LIMIT", limit]
    following, packed = yield Command([*words, "CURSOR", cursor or 0, "PACKED"])
    return Page(StoredMessage._unpack(packed), None if following == b"0" else following.decode())


def peek(queue: str, id: str) -> Operation[StoredMessage]:
    """Look at one message, in whatever state. Raises `NotFound`."""
    return StoredMessage._unpack((yield Command(["HR.PEEK", queue, id, "PACKED"])))[0]


def bind(queue: str, pattern: str) -> Operation[None]:
    """Copy matching topic messages to the queue. `*` is one word, and `#` any number."""
    yield Command(["HR.BIND", queue, pattern])


def unbind(queue: str, pattern: str) -> Operation[bool]:
    """Returns whether it was bound."""
    return bool((yield Command(["HR.UNBIND", queue, pattern], once=True)))


def pause(queue: str) -> Operation[None]:
    """Stop deliveries and claims. Publishing goes on."""
    yield Command(["HR.PAUSE", queue])


def resume(queue: str) -> Operation[None]:
    yield Command(["HR.RESUME", queue])


def purge(queue: str) -> Operation[int]:
    """Drop every message that Spark has not claimed. Returns how many."""
    return int((yield Command(["HR.PURGE", queue], once=True)))


def delete(queue: str) -> Operation[int]:
    """Purge the queue and forget its settings. Its dead-letter queue stays."""
    return int((yield Command(["HR.DELETE", queue], once=True)))


def redrive(
    queue: str, *, limit: int | None = None, ids: Iterable[str] | None = None
) -> Operation[int]:
    """Move dead letters back to their queue, with all their attempts. Returns how many.

    `queue` is either of the pair. Messages that die again meanwhile are not moved twice.
    """
    moved = 0
    if ids is not None:
        wanted = [ids] if isinstance(ids, str) else list(ids)[:limit]
        for start in range(0, len(wanted), _REDRIVE_STEP):
            some = wanted[start : start + _REDRIVE_STEP]
            moved += yield Command(["HR.REDRIVE", queue, "IDS", *some], once=True)
        return moved
    before = yield from next_position(dead_letter_name(queue))
    while room := _REDRIVE_STEP if limit is None else min(_REDRIVE_STEP, limit - moved):
        step = yield Command(["HR.REDRIVE", queue, "LIMIT", room, "BEFORE", before], once=True)
        if not step:
            break
        moved += step
    return moved


def next_position(queue: str) -> Operation[int]:
    """Whatever is in the queue now is before this position."""
    return int((yield Command(["HR.STATS", queue]))[b"next_position"])


def compact() -> Operation[Compaction]:
    """Free now the disk space of messages that are gone. The broker also does so by itself."""
    return from_reply(Compaction, (yield Command(["HR.COMPACT"], wait=math.inf)))


def readers(queue: str | None = None) -> Operation[list[ReaderInfo]]:
    """The Spark queries and pipelines that have read a queue, or any queue."""
    found = yield Command(["HR.READERS"] if queue is None else ["HR.READERS", queue])
    return [from_reply(ReaderInfo, each) for each in found]


def release_reader(queue: str, reader: str, *, requeue: bool) -> Operation[int]:
    """Forget a reader that has stopped. Returns the size of its open claim.

    That claim is requeued, so that some of it may be read twice, or else acked, so that some of it
    may never have been written.
    """
    fate = "REQUEUE" if requeue else "ACK"
    return int((yield Command(["HR.RELEASE_READER", queue, reader, fate], once=True)))


# Operations as methods


def blocking(operation: Callable[P, Operation[T]]) -> Callable[Concatenate[Any, P], T]:
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._run(operation(*args, **kwargs))
        return result

    return _described_as(operation, method)


def awaited(
    operation: Callable[P, Operation[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    async def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await self._run(operation(*args, **kwargs))
        return result

    return _described_as(operation, method)


def _described_as(operation: Callable[..., Any], method: F) -> F:
    signature = inspect.signature(operation)
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__name__ = method.__qualname__ = operation.__name__
    method.__doc__ = operation.__doc__
    method.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[receiver, *signature.parameters.values()],
        return_annotation=get_args(signature.return_annotation)[-1],
    )
    return method
