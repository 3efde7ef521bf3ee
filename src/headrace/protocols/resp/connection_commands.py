"""Commands about the connection itself, and those that stock Redis clients send unasked."""

import re
from typing import Any
from urllib.parse import quote

from headrace.protocols.resp import replies
from headrace.protocols.resp.call import COMMANDS, Call, command, reply
from headrace.protocols.resp.replies import OK, Encoded
from headrace.version import VERSION
from headrace.wire.names import check_name

_REDIS_VERSION = "7.0.0"  # Clients choose features by it.
_CONFIG = {"appendonly": "yes", "appendfsync": "always", "save": "", "databases": "1"}
_LIBRARY_FIELDS = ("lib-name", "lib-ver")
_SEPARATORS = re.compile(r"[\s=%]")


@command("HELLO [2|3 [AUTH user password] [SETNAME label]]")
def hello(call: Call) -> Any:
    wanted = call.text() if call.more else str(call.peer.protocol)
    if wanted not in ("2", "3"):
        return replies.redis_error("NOPROTO", "unsupported protocol version")
    call.read_options(AUTH=lambda call: call.session.sign_in(call.blobs(2)[1]), SETNAME=_set_label)
    call.session.identity.grants()
    call.peer.protocol = int(wanted)
    return {
        "server": "headrace",
        "version": VERSION,
        "proto": call.peer.protocol,
        "id": call.peer.client_info.id,
        "mode": "standalone",
        "role": "master",
        "modules": [],
        "max_request": call.session.limits.max_request,
        "max_body": call.session.limits.max_body,
        **call.session.directions(),
    }


@command("HR.HEARTBEAT time")
def heartbeat(call: Call) -> Encoded:
    timeout_ms = call.duration()
    call.end()
    call.peer.expect_heartbeats(timeout_ms)
    return OK


@command("HR.HELP")
def help_(call: Call) -> list[str]:
    return sorted(usage for name, (_, usage) in COMMANDS.items() if name.startswith(b"HR."))


@command("PING [text]")
def ping(call: Call) -> bytes:
    return call.blob() if call.more else replies.simple(call.peer.listener_options.pong)


@command("ECHO text")
def echo(call: Call) -> bytes:
    return call.blob()


@command("QUIT")
def quit_(call: Call) -> Encoded:
    call.peer.hang_up()
    return OK


@command("RESET")
def reset(call: Call) -> Any:
    """Back to how the connection began."""
    call.end()
    peer = call.peer
    peer.protocol, peer.transaction, peer.subscriber = 2, None, None
    peer.expect_heartbeats(0)
    call.session.connection.label = peer.client_info.address
    return reply(call.session.reset(), lambda _: replies.simple("RESET"))


@command("AUTH [user] password")
def auth(call: Call) -> Encoded:
    """The key is the password. It names itself, so the user is ignored."""
    words = call.blobs()
    if len(words) not in (1, 2):
        raise call.misuse("it takes a key")
    call.session.sign_in(words[-1])
    return OK


@command("SELECT 0")
def select(call: Call) -> Encoded:
    return OK if call.last_text() == "0" else replies.redis_error("ERR", "DB index is out of range")


@command("CLIENT ID | INFO | GETNAME | SETNAME label | SETINFO name value")
def client(call: Call) -> Any:
    match call.text().upper():
        case "ID":
            call.end()
            return call.peer.client_info.id
        case "INFO":
            call.end()
            return replies.verbatim(_describe(call), call.peer.protocol)
        case "SETNAME":
            _set_label(call)
            return OK
        case "GETNAME":
            return call.session.connection.label
        case "SETINFO":
            if call.more and (field := call.text().lower()) in _LIBRARY_FIELDS:
                call.peer.client_info.library[field] = call.text()[:200]
            return OK
        case other:
            return replies.redis_error("ERR", f"unknown subcommand {other!r:.40}")


@command("COMMAND [COUNT|DOCS]")
def command_(call: Call) -> Any:
    if call.next_is(b"COUNT"):
        return len(COMMANDS)
    return {} if call.next_is(b"DOCS") else []


@command("CONFIG GET name...")
def config(call: Call) -> dict[str, str]:
    if call.text().upper() != "GET":
        raise call.misuse("settings are changed with HR.CONFIGURE")
    names = {name.decode(errors="replace").lower() for name in call.blobs()}
    return {name: value for name, value in _CONFIG.items() if name in names or "*" in names}


@command("INFO [section]...")
def info(call: Call) -> str:
    return f"# Server\r\nredis_version:{_REDIS_VERSION}\r\nheadrace_version:{VERSION}\r\n"


def _describe(call: Call) -> str:
    """With the names that Redis gives its fields. Buffers are not measured, and show as zero."""
    peer, client_info, connection = call.peer, call.peer.client_info, call.session.connection
    fields = {
        "id": client_info.id,
        "addr": client_info.address,
        "laddr": client_info.local_address,
        "name": "" if connection.label == client_info.address else connection.label,
        "age": (call.session.scheduler.now_ms() - client_info.opened_at_ms) // 1000,
        "idle": 0,
        "flags": "x" if peer.is_executing else "N",
        "db": 0,
        "sub": call.session.subscription_count,
        "psub": 0,
        "multi": -1,
        **dict.fromkeys(("qbuf", "qbuf-free", "argv-mem", "obl", "oll", "omem", "tot-mem"), 0),
        "cmd": "client|info",
        "user": call.session.identity.grants().name or "default",
        "resp": peer.protocol,
        **{field: client_info.library.get(field, "") for field in _LIBRARY_FIELDS},
    }
    escaped = (_SEPARATORS.sub(lambda it: quote(it[0]), str(each)) for each in fields.values())
    return " ".join(map("{}={}".format, fields, escaped)) + "\n"


def _set_label(call: Call) -> None:
    label = call.text()
    check_name(label, "a label")
    call.session.connection.label = label
