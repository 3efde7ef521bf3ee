"""MULTI and its relatives. The replies are Redis's, word for word, since clients match on them."""

from headrace.protocols.resp import replies
from headrace.protocols.resp.call import COMMANDS, Call, command, fits_usage
from headrace.protocols.resp.replies import OK, Encoded
from headrace.protocols.resp.transaction import Transaction

_QUEUED = replies.simple("QUEUED")
_NEVER_QUEUED = {b"MULTI", b"EXEC", b"DISCARD", b"WATCH", b"RESET", b"QUIT"}
# Each of miniqueue's waits for a message, however long that takes, and most give two replies.
_NOT_ALLOWED = {b"SUBSCRIBE", b"ACK", b"NACK", b"BACK", b"DACK"}


def enqueue(transaction: Transaction, words: list[bytes]) -> Encoded | None:
    """Take a known command that follows MULTI. Returns its reply, or None if it must run now."""
    name = words[0].upper()
    if name != b"EXEC" and not fits_usage(COMMANDS[name][1], len(words)):
        transaction.abort()
        return replies.redis_error("ERR", _wrong_number(name.decode()))
    if name in _NEVER_QUEUED:
        return None
    wrapped = words[4].upper() if name == b"HR.ONCE" else name
    if wrapped in _NOT_ALLOWED or wrapped in _NEVER_QUEUED:
        transaction.abort()
        return replies.redis_error("ERR", "Command not allowed inside a transaction")
    transaction.add(words)
    return _QUEUED


@command("MULTI")
def multi(call: Call) -> Encoded:
    if call.more:
        return replies.redis_error("ERR", _wrong_number("MULTI"))
    if call.peer.transaction:
        return replies.redis_error("ERR", "MULTI calls can not be nested")
    call.peer.transaction = Transaction(call.session.limits.max_request)
    return OK


@command("EXEC")
def exec_(call: Call) -> Encoded:
    """Its reply is only the head of an array, which the replies of its commands complete."""
    transaction, call.peer.transaction = call.peer.transaction, None
    if call.more:
        cause = _wrong_number("EXEC")
        return replies.redis_error("EXECABORT", f"Transaction discarded because of: {cause}")
    if transaction is None:
        return replies.redis_error("ERR", "EXEC without MULTI")
    if transaction.is_aborted:
        return replies.redis_error("EXECABORT", "Transaction discarded because of previous errors.")
    call.peer.execute(transaction.commands)
    return Encoded(b"*%d\r\n" % len(transaction.commands))


@command("DISCARD")
def discard(call: Call) -> Encoded:
    if call.more:
        return replies.redis_error("ERR", _wrong_number("DISCARD"))
    if call.peer.transaction is None:
        return replies.redis_error("ERR", "DISCARD without MULTI")
    call.peer.transaction = None
    return OK


@command("WATCH key...")
def watch(call: Call) -> Encoded:
    """To agree would promise a check that is never made."""
    if call.peer.transaction:
        return replies.redis_error("ERR", "WATCH inside MULTI is not allowed")
    return replies.redis_error("ERR", "WATCH is not supported, since a queue is not a key")


@command("UNWATCH")
def unwatch(call: Call) -> Encoded:
    call.end()
    return OK


def _wrong_number(name: str) -> str:
    return f"wrong number of arguments for '{name.lower()}' command"
