"""Commands that look at queues and administer them."""

from typing import Any

from headrace.core.heap import NEVER
from headrace.protocols.resp import replies
from headrace.protocols.resp.call import Call, Then, command
from headrace.protocols.resp.message_commands import messages_of
from headrace.protocols.resp.replies import OK, Encoded


@command("HR.STATS queue")
def stats(call: Call) -> dict[str, Any]:
    return call.session.stats(call.last_text())


@command("HR.STATUS queue")
def status(call: Call) -> dict[str, Any]:
    return call.session.status(call.last_text())


@command("HR.QUEUES [AFTER name] [LIMIT count]")
def queues(call: Call) -> list[dict[str, Any]]:
    found = call.read_options(AFTER=Call.text, LIMIT=_limit)
    return call.session.queues(found.get("AFTER", ""), found.get("LIMIT", NEVER))


@command("HR.CONSUMERS queue")
def consumers(call: Call) -> list[dict[str, Any]]:
    return call.session.consumers(call.last_text())


@command(
    "HR.BROWSE queue [STATE ready|delayed|leased|claimed] [CURSOR cursor] [LIMIT count] [PACKED]"
)
def browse(call: Call) -> Then:
    queue = call.text()
    found = call.read_options(STATE=Call.text, CURSOR=_position, LIMIT=_limit, PACKED=None)
    state = found.get("STATE", "ready").lower()
    batch, cursor = call.session.browse(
        queue, state, found.get("CURSOR", 0), found.get("LIMIT", 10)
    )
    return Then(batch, lambda page: [str(cursor), replies.messages(page, "PACKED" in found)])


@command("HR.PEEK queue id [PACKED]")
def peek(call: Call) -> Then:
    queue, id = call.text(), call.text()
    packed = "PACKED" in call.read_options(PACKED=None)
    return messages_of(call.session.peek(queue, id), packed)


@command("HR.SETTINGS queue")
def settings(call: Call) -> dict[str, Any]:
    return call.session.settings(call.last_text())


@command("HR.CONFIGURE queue [setting value]...")
def configure(call: Call) -> dict[str, Any]:
    queue, changes = call.text(), []
    while call.more:
        changes.append((call.text().lower(), call.text()))
    call.session.configure(queue, changes)
    return call.session.settings(queue)


@command("HR.BIND queue pattern")
def bind(call: Call) -> Encoded:
    call.session.bind(call.text(), call.last_text())
    return OK


@command("HR.UNBIND queue pattern")
def unbind(call: Call) -> bool:
    return call.session.unbind(call.text(), call.last_text(), call.request)


@command("HR.PAUSE queue")
def pause(call: Call) -> Encoded:
    call.session.set_paused(call.last_text(), True)
    return OK


@command("HR.RESUME queue")
def resume(call: Call) -> Encoded:
    call.session.set_paused(call.last_text(), False)
    return OK


@command("HR.PURGE queue")
def purge(call: Call) -> int:
    return call.session.purge(call.last_text(), call.request)


@command("HR.DELETE queue")
def delete(call: Call) -> int:
    return call.session.delete(call.last_text(), call.request)


@command("HR.REDRIVE queue [LIMIT count] [BEFORE position] [IDS id...]")
def redrive(call: Call) -> int:
    queue = call.text()
    found = call.read_options(LIMIT=_limit, BEFORE=_position, IDS=_ids)
    limit, before = found.get("LIMIT", NEVER), found.get("BEFORE", NEVER)
    return call.session.redrive(queue, limit, found.get("IDS", []), before, call.request)


@command("HR.COMPACT")
def compact(call: Call) -> Then:
    call.end()
    return Then(call.session.compact())


def _limit(call: Call) -> int:
    return call.number("the limit", 1)


def _position(call: Call) -> int:
    return call.number("a position or cursor")


def _ids(call: Call) -> list[str]:
    ids = [call.text()]
    while call.more:
        ids.append(call.text())
    return ids
