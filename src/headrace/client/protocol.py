"""The client's side of RESP, without sockets: commands, the greeting, and when to try again."""

import errno
import math
import os
import random
import secrets
import socket
import ssl
import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from headrace import errors
from headrace.backoff import Backoff
from headrace.client import resp_codec
from headrace.client.broker_url import BrokerUrl
from headrace.client.routing import RoutingTable
from headrace.client.values import Duration, format_duration, seconds
from headrace.errors import InvalidArgument, OutcomeUnknown, ShuttingDown, TooLarge, Unavailable
from headrace.wire.address import Address

T = TypeVar("T")
Word = bytes | str | int
Request = list[bytes]
"""A command's bytes, in pieces that are joined only as they are sent."""

_FEW_WORDS = 32
_SHORT_CONNECT_SECONDS = 2.0
_ASKING_SECONDS = 1.0
_LONGEST_POLL_SECONDS = 10.0  # A longer wait is several polls, so that a dead link is noticed.
RECONNECT_BACKOFF = Backoff(first_seconds=0.02, longest_seconds=1.0)


@dataclass(slots=True)
class FollowUp:
    """A request that is sent right behind a command, so that they share a round trip and a sync.

    It goes only with the command's first try. Without a result, its sender must ask again.
    """

    request: Request
    result: bytes | None = None

    def accept(self, reply: object) -> None:
        self.result = reply if isinstance(reply, bytes) else None


class EarlierTry(NamedTuple):
    """How a try that may have taken effect was numbered, and when it was sent."""

    producer_id: bytes
    sequence: int
    sent_at: float


@dataclass(slots=True)
class Command:
    """One request to a broker, and how it may be retried."""

    words: list[Word]
    once: bool = False  # Repeating it would repeat its effect, so the broker must remember it.
    wait: float = 0  # Seconds for which the broker may hold the reply.
    follow_up: FollowUp | None = None
    wait_ends_at: float | None = None  # Each try is given a WAIT of the time that is left.
    in_doubt: EarlierTry | None = None  # Whoever runs the command again keeps its number.


Operation = Generator[Command, Any, T]
"""Yields commands and is sent their replies. Both clients run the same ones."""


def just(command: Command) -> Operation[Any]:
    """The operation that sends one command and returns its reply."""
    return (yield command)


def resume(operation: Operation[T], reply: Any) -> Command:
    """Give an operation the reply to its command, which may be an error, and take its next."""
    return operation.throw(reply) if isinstance(reply, Exception) else operation.send(reply)


def long_poll(words: list[Word], wait: float) -> Command:
    """A command that waits for news. It may be answered before all of a long `wait` is over."""
    if not (poll := min(wait, _LONGEST_POLL_SECONDS)):
        return Command(words)
    return Command(words, wait=poll, wait_ends_at=time.monotonic() + poll)


@dataclass(frozen=True, slots=True)
class Endpoint:
    """What all of a client's connections share: where the brokers are, and how long to wait."""

    broker_url: BrokerUrl
    label: str
    timeout: float
    retry_for: float
    routing: RoutingTable
    asks_after_silence: bool = True

    @classmethod
    def of(cls, url: str | None, timeout: Duration, retry_for: Duration, label: str) -> "Endpoint":
        if not (timeout_seconds := seconds(timeout, "timeout")):
            raise InvalidArgument("timeout must be more than 0")
        broker_url, retry_seconds = BrokerUrl.parse(url), seconds(retry_for, "retry_for")
        return cls(
            broker_url, label, timeout_seconds, retry_seconds, RoutingTable(broker_url.addresses)
        )

    @property
    def connect_timeout(self) -> float:
        """Short, if there is another broker to try."""
        return (
            min(self.timeout, _SHORT_CONNECT_SECONDS) if self.routing.has_choice else self.timeout
        )

    @property
    def watches_brokers(self) -> bool:
        """Whether it asks another broker about one that has fallen silent."""
        return self.asks_after_silence and self.routing.has_choice

    def for_asking(self) -> "Endpoint":
        """For the connection that asks, on which nothing may wait for long."""
        return replace(self, timeout=min(self.timeout, _ASKING_SECONDS), asks_after_silence=False)

    def greeting(self) -> Request:
        label = self.label or f"{socket.gethostname()}:{os.getpid()}"
        signing_in = ["AUTH", "default", self.broker_url.key] if self.broker_url.key else []
        return pack(["HELLO", 3, *signing_in, "SETNAME", label])

    def greeted(self, address: Address, greeting: Any) -> tuple[int, bytes]:
        """Returns the broker's max_request, and its id if it is in a cluster."""
        if isinstance(greeting, Exception) and type(greeting) is not errors.HeadraceError:
            raise greeting
        if not isinstance(greeting, dict) or greeting.get(b"server") != b"headrace":
            raise not_a_broker(address)
        self.routing.learn(address, greeting)
        return int(greeting[b"max_request"]), greeting.get(b"broker", b"")


def not_a_broker(address: Address) -> InvalidArgument:
    return InvalidArgument(f"what listens at {address} is not Headrace's RESP port")


def pack(words: list[Word]) -> Request:
    try:
        if len(words) > _FEW_WORDS:
            return resp_codec.pack_in_pieces(words)
        try:
            return [resp_codec.pack_command(tuple(words))]
        except TypeError:  # hiredis takes no subclass of a number, such as an `IntEnum`.
            return resp_codec.pack_in_pieces(words)
    except (UnicodeError, TypeError) as error:
        raise InvalidArgument(f"cannot send an argument: {error}") from None


def new_reader() -> Any:
    def to_error(line: str) -> Exception:
        code, _, text = line.partition(" ")
        return errors.from_code(code.lower(), text)

    return resp_codec.Reader(replyError=to_error)


class Producer:
    """Numbers requests, one at a time, so that the broker can tell a retry from a new one."""

    def __init__(self) -> None:
        # Raw bytes may look like the start of an array, which sends the broker's parser a slow way.
        self.id = secrets.token_urlsafe(12).encode()
        self.sequence = 0


class Attempts:
    """The tries at one command."""

    _first_sent: float | None = None  # Of a try that may have taken effect.
    _give_up_at = math.inf
    _pause = 0.0

    def __init__(self, endpoint: Endpoint, producer: Producer, command: Command) -> None:
        self._endpoint = endpoint
        self._command = command
        if command.in_doubt:
            self._producer_id, self._sequence, self._first_sent = command.in_doubt
        else:
            producer.sequence += 1
            self._producer_id, self._sequence = producer.id, producer.sequence

    def count_wait(self, called_at: float) -> None:
        """For a command that waited its turn behind others which then gave up.

        Otherwise each batch of waiting commands would sit out a `retry_for` of its own.
        """
        self._give_up_at = called_at + self._endpoint.retry_for
        is_overdue = time.monotonic() > self._give_up_at + self._endpoint.timeout
        if is_overdue and not self._command.in_doubt:
            raise Unavailable(
                f"the broker at {self._endpoint.broker_url.url} did not serve the calls ahead, "
                "so this one was never sent"
            )

    def request(self, max_bytes: int) -> Request:
        """The bytes of the next try, which the caller sends at once."""
        words, now = self._command.words, time.monotonic()
        if self._command.once:
            age_ms = 0 if self._first_sent is None else math.ceil((now - self._first_sent) * 1000)
            words = ["HR.ONCE", self._producer_id, self._sequence, age_ms, *words]
        elif (ends_at := self._command.wait_ends_at) is not None:
            wait = self._command.wait = min(
                self._command.wait, self._endpoint.routing.longest_poll_seconds
            )
            words = [*words, "WAIT", format_duration(min(wait, max(0, ends_at - now)), "wait")]
        request = pack(words)
        if (size_bytes := sum(map(len, request))) > max_bytes:
            raise TooLarge(
                f"a request of {size_bytes:,} bytes is over the broker's limit of {max_bytes:,} "
                "(max_request); send fewer or smaller messages at a time"
            )
        if self._first_sent is None:
            self._first_sent = now
        return request

    def pause_after(self, failure: OSError | errors.HeadraceError) -> float:
        """How long to wait before the next try. Raises if there is to be none."""
        if isinstance(failure, ShuttingDown):
            self._first_sent = None  # The broker looked, and no earlier try had taken effect.
        in_doubt = self._command.in_doubt = self._earlier_try()
        if not (in_doubt or isinstance(failure, OSError | Unavailable)):
            raise failure
        now = time.monotonic()
        self._give_up_at = min(self._give_up_at, now + self._endpoint.retry_for)
        if now < self._give_up_at:
            self._pause = RECONNECT_BACKOFF.after(self._pause)
            return min(self._pause * random.uniform(0.5, 1), self._give_up_at - now)
        if in_doubt:  # Even if a retry was turned away at the door, the first try got in.
            cause = cause_of(failure) if isinstance(failure, OSError) else failure
            raise OutcomeUnknown(
                f"the broker at {self._endpoint.broker_url.url} did not answer ({cause}); "
                "the request may or may not have taken effect"
            ) from failure
        if isinstance(failure, OSError):
            raise unreachable(self._endpoint, failure) from failure
        raise failure

    def _earlier_try(self) -> EarlierTry | None:
        if not self._command.once or self._first_sent is None:
            return None
        return EarlierTry(self._producer_id, self._sequence, self._first_sent)


def cause_of(failure: OSError) -> str:
    if isinstance(failure, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {failure.verify_message.rstrip('.')}"
    if isinstance(failure, ssl.SSLError):  # Its errno is not the system's.
        return f"TLS: {(failure.reason or 'the broker hung up').lower().replace('_', ' ')}"
    if failure.errno and failure.errno > 0:
        return os.strerror(failure.errno).lower()
    return (failure.strerror or str(failure) or "timed out").lower()


def unreachable(endpoint: Endpoint, failure: OSError) -> Unavailable:
    advice = "start one with `headrace serve`, or check the URL"
    answered = isinstance(failure, ssl.SSLError | ConnectionError)
    if failure.errno in (errno.EMFILE, errno.ENFILE):
        advice = "this process has no file descriptor to spare; close some, or raise `ulimit -n`"
    elif isinstance(failure, TimeoutError):
        advice = "it may be frozen or cut off, so check it, the network and the URL"
    elif answered and not isinstance(failure, ConnectionRefusedError):
        advice = (
            "check that it uses TLS, and the URL's ca, cert and cert_key"
            if endpoint.broker_url.secure
            else "if it uses TLS, begin the URL with headraces://"
        )
    return Unavailable(
        f"cannot reach a broker at {endpoint.broker_url.url} ({cause_of(failure)}); {advice}"
    )
