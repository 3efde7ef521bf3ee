"""One RESP connection: commands run in order, and replies leave once they are durable."""

import asyncio
from collections import deque
from functools import partial
from typing import Any, cast

import structlog

from headrace.broker.access import Grants
from headrace.broker.failures import presentable
from headrace.errors import HeadraceError, Stalled, Unauthenticated
from headrace.protocols.compat.miniqueue.subscriber import Subscriber
from headrace.protocols.hosts import AnyBroker, AnySession
from headrace.protocols.resp import (  # noqa: F401  (importing them registers their commands)
    bulk_commands,
    claim_commands,
    connection_commands,
    message_commands,
    miniqueue_commands,
    queue_commands,
    replies,
)
from headrace.protocols.resp.call import COMMANDS, Call, Manners, Then
from headrace.protocols.resp.parser import Parser
from headrace.protocols.resp.plain_publishes import is_plain_publish
from headrace.protocols.resp.vigil import Vigil

log = structlog.get_logger()

OPEN_COMMANDS = {b"AUTH", b"HELLO", b"PING", b"QUIT"}  # The others need a key, if there are keys.
_STRANGERS_BYTES = 2**14  # Read and not yet run, from a client that has not signed in.
_COMMANDS_PER_TURN = 256  # Then other connections get theirs.
_REPLY_BYTES_PER_TURN = 2**20
_TURNS_PER_SYNC = 64  # So that replies do not pile up behind a slow disk.
_READ_AHEAD_BYTES = 2**20  # While a command waits, reading on is how a disconnect is noticed.
_LINGER_SECONDS = 2.0


class Connection(asyncio.Protocol):
    session: AnySession

    def __init__(
        self,
        broker: AnyBroker,
        everyone: set["Connection"],
        manners: Manners,
        grants: Grants | None = None,
        vigil: Vigil | None = None,
    ) -> None:
        self.protocol = 2
        self.manners = manners
        self.subscriber: Subscriber | None = None
        self._broker = broker
        self._everyone = everyone
        self._grants = grants
        self._vigil = vigil
        self._timing = broker.timings.resp
        self._parser = Parser(broker.limits.max_request)
        self._commands: deque[list[bytes] | HeadraceError] = deque()
        self._backlog_bytes = 0  # Read since `_commands` was last empty.
        self._unsynced_turns = 0
        self._awaited: asyncio.Future[Any] | None = None
        self._awaits_briefly = False
        self._yielding = False
        self._reading = True
        self._writable = True
        self._deaf = False  # No more commands will be accepted.
        self._input_ended = False
        self._held_cost_bytes = 0
        self._heard = True
        self._progressed = True
        self._watchdog: asyncio.TimerHandle | None = None

    # The transport's calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        try:
            self.session = self._broker.open_session(self._grants)
        except HeadraceError as error:
            self._deaf = True
            self._transport.write(replies.error(error))
            self._linger()
            return
        self._everyone.add(self)
        self.session.holder.label = "{}:{}".format(*transport.get_extra_info("peername") or "??")

    def data_received(self, data: bytes) -> None:
        self._heard = self._progressed = True
        if self._vigil:
            self._vigil.heard()
        if self._deaf:
            return
        plain = self._parser.short_cut
        if plain and self._writable and not (self._commands or self._awaited):
            bodies = plain.bodies_in(data)
            if bodies and self._unsynced_turns < _TURNS_PER_SYNC and not self.session.congested:
                self._publish(plain.queue, bodies, self._begin_turn())
                return
        commands: list[list[bytes]] = []
        try:
            self._parser.feed(data, commands)
            self._commands += commands
        except HeadraceError as error:
            self._commands += [*commands, error]
            self._deaf = True
        self._backlog_bytes += len(data)
        self._take_turn()
        if max(self._backlog_bytes, self._parser.pending_bytes) > _STRANGERS_BYTES:
            self._drop_input_if_stranger()

    def eof_received(self) -> bool:
        """A client may stop sending and still want its replies, but not wait for messages."""
        if self not in self._everyone or not self._transport.can_write_eof():  # TLS cannot.
            return False
        if not self._deaf:
            self._commands.append([])
        self._deaf = self._input_ended = True
        self._take_turn()
        return True

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self.session.sent(self._held_cost_bytes)
        self._held_cost_bytes = 0
        self._take_turn()

    def connection_lost(self, exc: Exception | None) -> None:
        if self not in self._everyone:
            return
        self._everyone.remove(self)
        self._commands.clear()
        for pending in (self._awaited, self._watchdog):
            if pending:
                pending.cancel()
        self.session.close()

    def check_progress(self) -> None:
        """Called once in each read timeout. Only a client that has signed in may sit idle."""
        if not self._progressed and not self._commands:
            if self._parser.pending_bytes:
                self._end_with(Stalled("the rest of the command did not arrive (read_timeout)"))
            else:
                self._refuse_if_stranger()
        self._progressed = not self._reading

    # What commands may ask for

    def push(self, data: bytes, cost_bytes: int) -> None:
        self._write(data)
        if self._writable:
            self.session.sent(cost_bytes)
        else:
            self._held_cost_bytes += cost_bytes

    def expect_heartbeats(self, timeout_ms: int) -> None:
        """Drop the connection once a whole period passes in silence. 0 turns this off."""
        if self._watchdog:
            self._watchdog.cancel()
        if timeout_ms:
            loop = asyncio.get_running_loop()
            self._watchdog = loop.call_later(timeout_ms / 1000, self._check_pulse, timeout_ms)

    def hang_up(self) -> None:
        self._deaf = True
        self._commands.clear()
        self._commands.append([])

    def close(self) -> None:
        self._transport.close()

    def _refuse_if_stranger(self) -> None:
        try:
            self.session.grants()
        except Unauthenticated as refusal:
            self._end_with(refusal)

    def _drop_input_if_stranger(self) -> None:
        """Parsed input takes many times its size, so none of it is kept."""
        try:
            self.session.grants()
        except Unauthenticated as refusal:
            if self._commands and self._writable and self.session.congested:
                return  # Its AUTH may not have had its turn.
            self._commands.clear()
            self._parser, self._deaf = Parser(0), False
            self._end_with(refusal)

    def _end_with(self, error: HeadraceError) -> None:
        if not self._deaf:
            self._deaf = True
            self._commands.append(error)
            self._take_turn()

    # Running commands

    def _take_turn(self) -> None:
        if self._commands and self._writable and not (self._awaited or self._yielding):
            if self._unsynced_turns < _TURNS_PER_SYNC and not self.session.congested:
                self._run_commands()
            if self._commands and not self._awaited:
                self._yielding = True
                self.session.after_sync(self._resume)
        if self._input_ended and self._awaited and not self._awaits_briefly:
            self._awaited.cancel()
            self._commands.clear()
            self.session.after_sync(self._linger)
        if not self._commands:
            self._backlog_bytes = 0
        reading = self._backlog_bytes < _READ_AHEAD_BYTES
        if reading != self._reading and not self._transport.is_closing():
            self._reading = reading
            (self._transport.resume_reading if reading else self._transport.pause_reading)()

    def _resume(self) -> None:
        self._yielding = False
        self._take_turn()

    def _begin_turn(self) -> list[bytes]:
        """Returns a list for its replies, which leave after the next sync."""
        turn: list[bytes] = []
        self._unsynced_turns += 1
        self.session.after_sync(partial(self._reply, turn))
        if self._timing.idle:
            self._timing.start()
            self.session.after_sync(self._timing.stop)
        return turn

    def _run_commands(self) -> None:
        commands, turn, reply_bytes = self._commands, self._begin_turn(), 0
        for _ in range(_COMMANDS_PER_TURN):
            if not commands or self._awaited or reply_bytes > _REPLY_BYTES_PER_TURN:
                return
            words = commands.popleft()
            if isinstance(words, HeadraceError) or not words:  # The last word, or goodbye.
                turn.append(replies.error(words) if isinstance(words, HeadraceError) else b"")
                self.session.after_sync(self._linger)
            elif is_plain_publish(words):
                self._publish_plain(words, turn)
            else:
                turn.append(self._execute(words))
                reply_bytes += len(turn[-1])

    def _publish_plain(self, first: list[bytes], turn: list[bytes]) -> None:
        """Take this PUBLISH and all like it that follow as one batch."""
        commands, (name, queue, body) = self._commands, first
        bodies = [body]
        while commands:
            words = commands[0]
            if type(words) is not list or len(words) != 3 or words[1] != queue or words[0] != name:
                break
            bodies.append(words[2])
            commands.popleft()
        self._publish(queue.decode(), bodies, turn)

    def _publish(self, queue: str, bodies: list[bytes], turn: list[bytes]) -> None:
        offset = len(turn)
        turn += [replies.OK] * len(bodies)
        self.session.publish_each(queue, bodies, partial(_refuse, turn, offset))

    def _execute(self, words: list[bytes]) -> bytes:
        known = COMMANDS.get(spelled := words[0].upper())
        if known is None:
            name = words[0][:40].decode(errors="replace")
            return replies.redis_error("ERR", f"unknown command {name!r}; HR.HELP lists them")
        try:
            if spelled not in OPEN_COMMANDS:
                self.session.grants()
            return self._encode(known[0](Call(self, words, known[1])))
        except Exception as error:
            return replies.error(presentable(error))

    def _encode(self, result: Any) -> bytes:
        """What can be said of a result at once. The rest is awaited."""
        if isinstance(result, asyncio.Future):
            result = Then(result, is_brief=True)
        elif not isinstance(result, Then):
            return replies.encode(result, self.protocol)
        self._awaited, self._awaits_briefly = asyncio.ensure_future(result.result), result.is_brief
        self._awaited.add_done_callback(partial(self._finish, result))
        return bytes(result.meanwhile)

    def _finish(self, then: Then, done: "asyncio.Future[Any]") -> None:
        if done.cancelled():
            return
        self._awaited, is_durable = None, not self._unsynced_turns
        try:
            reply = self._encode(then.to_reply(done.result()))
        except Exception as error:
            reply, is_durable = replies.error(presentable(error)), False
        if is_durable:
            self._write(reply)
        else:
            self._unsynced_turns += 1
            self.session.after_sync(partial(self._reply, [reply]))
        self._take_turn()

    def _reply(self, turn: list[bytes]) -> None:
        self._unsynced_turns -= 1
        self._write(b"".join(turn))

    def _write(self, data: bytes) -> None:
        if data and not self._transport.is_closing():
            self._transport.write(data)
            if self._vigil:
                self._vigil.replied()

    def _linger(self) -> None:
        """Closing at once, with input unread, would reset the connection and lose the reply."""
        if self._transport.is_closing():
            return
        self.connection_lost(None)
        if self._input_ended or not self._transport.can_write_eof():
            self._transport.close()
        else:
            self._transport.write_eof()
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._transport.close)

    def _check_pulse(self, timeout_ms: int) -> None:
        if self._heard:
            self._heard = False
            self.expect_heartbeats(timeout_ms)
        else:
            log.warning("dropped a silent connection", label=self.session.holder.label)
            self._transport.abort()


def _refuse(turn: list[bytes], offset: int, index: int, error: HeadraceError) -> None:
    turn[offset + index] = replies.error(error)
