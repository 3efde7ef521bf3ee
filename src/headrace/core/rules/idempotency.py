"""The rule that makes any other rule safe to retry."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from headrace.core import records
from headrace.core.request_outcomes import RequestId
from headrace.core.state import State
from headrace.core.steps import Steps
from headrace.errors import InvalidArgument

T = TypeVar("T")


def once(
    state: State, request: RequestId | None, result_type: type[T], rule: Callable[[State], T]
) -> T:
    """Run the rule, unless it already ran for this request. A refusal is not remembered."""
    if request is None:
        return rule(state)
    if (known := state.outcomes.find(request, state.now.monotonic_ms)) is not None:
        return _recall(known, result_type)
    return _record(state, request, rule(state))


def once_in_steps(
    state: State, request: RequestId | None, result_type: type[T], steps: Steps[T]
) -> Steps[T]:
    if request is None:
        return (yield from steps)
    if (known := state.outcomes.find(request, state.now.monotonic_ms)) is not None:
        return _recall(known, result_type)
    return _record(state, request, (yield from steps))


def part_of(request: RequestId, part: bytes) -> RequestId:
    """Only one outcome is remembered for each producer, so each part needs a name of its own."""
    return replace(request, producer=b"\0%b:%b" % (part, request.producer))


def _recall(outcome: bytes, result_type: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(outcome, type=result_type)
    except msgspec.ValidationError:
        raise InvalidArgument("this sequence number was used for another command") from None


def _record(state: State, request: RequestId, result: T) -> T:
    outcome = msgspec.msgpack.encode(result)
    state.commit(records.Answered(request.producer, request.sequence, outcome))
    return result
