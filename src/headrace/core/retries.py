"""The rule that makes any other rule safe to retry."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from headrace.core import records
from headrace.core.outcomes import Request
from headrace.core.state import State
from headrace.errors import InvalidArgument

T = TypeVar("T")


def once(
    state: State, request: Request | None, result_type: type[T], rule: Callable[[State], T]
) -> T:
    """Run the rule, unless it already ran for this request. A refusal is not remembered."""
    if request is None:
        return rule(state)
    if (known := state.outcomes.find(request, state.now.monotonic_ms)) is not None:
        try:
            return msgspec.msgpack.decode(known, type=result_type)
        except msgspec.ValidationError:
            raise InvalidArgument("this sequence number was used for another command") from None
    result = rule(state)
    outcome = msgspec.msgpack.encode(result)
    state.commit(records.Answered(request.producer, request.sequence, outcome))
    return result
