"""Commands for bulk work: staged writes, frozen looks at a queue, and repaired dead letters."""

from typing import Any

from headrace.core.steps import Steps
from headrace.protocols.resp.call import Call, DeferredReply, command, ok
from headrace.protocols.resp.message_commands import messages_of
from headrace.protocols.resp.message_options import BATCH, read_batch


@command(f"HR.STAGE token queue {BATCH}")
def stage(call: Call) -> Steps[Any]:
    token, queue = call.text(), call.text()
    bodies, options = yield from read_batch(call)
    return ok(call.session.stage(token, queue, bodies, options, call.request))


@command("HR.COMMIT_STAGES count token... [WRITER name number]")
def commit_stages(call: Call) -> Any:
    tokens = _texts(call)
    found = call.read_options(WRITER=lambda call: (call.text(), call.number("the number")))
    writer, number = found.get("WRITER", ("", 0))
    return call.session.commit_stages(tokens, writer, number, call.request)


@command("HR.ABORT_STAGES prefix")
def abort_stages(call: Call) -> Any:
    return call.session.abort_stages(call.last_text())


@command("HR.OPEN_LOOK queue")
def open_look(call: Call) -> Any:
    return call.session.open_look(call.last_text())


@command("HR.READ_LOOK token skip count [PACKED]")
def read_look(call: Call) -> DeferredReply:
    token, skip, count = _token(call), call.number("skip"), call.number("the count")
    packed = "PACKED" in call.read_options(PACKED=None)
    return messages_of(call.session.read_look(token, skip, count), packed)


@command("HR.CLOSE_LOOK token")
def close_look(call: Call) -> Any:
    token = _token(call)
    call.end()
    return ok(call.session.close_look(token))


@command(f"HR.REPAIR queue count id... {BATCH}")
def repair(call: Call) -> Steps[Any]:
    queue, ids = call.text(), _texts(call)
    bodies, options = yield from read_batch(call)
    if len(bodies) != len(ids):
        raise call.misuse("it needs one body for each id")
    return call.session.repair(queue, ids, bodies, options, call.request)


def _token(call: Call) -> int:
    return call.number("the token", 0, 2**63)


def _texts(call: Call) -> list[str]:
    return [call.text() for _ in range(call.number("the count"))]
