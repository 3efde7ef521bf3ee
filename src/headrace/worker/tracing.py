"""OpenTelemetry spans from an enqueue to its handler, by the conventions for messaging.

An application that traces has imported the API, so this module looks among the loaded modules. But
many libraries import it too, and a span that goes nowhere costs more than the rest of a delivery.
So there is one only if a provider has been set, or there is a context to pass on.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Literal

from headrace.client.message import LeasedMessage
from headrace.worker.attempt import Around
from headrace.worker.task_headers import TASK_HEADER, job_id_of

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_API = "opentelemetry.trace"
_Given = LeasedMessage | list[LeasedMessage]


def sending(
    queue: str, name: str, id: str, operation: Literal["send", "create"] = "send"
) -> AbstractContextManager[dict[str, str]]:
    """Gives the headers that carry the trace. A message that is sent later is only created."""
    if _API in sys.modules and (_has_provider() or _has_current_context()):
        return _producer_span(queue, name, id, operation)
    return nullcontext({})


def around(given: _Given) -> list[Around]:
    """For one call of a handler."""
    is_traced = _API in sys.modules and (_has_provider() or _carries_context(given))
    return [_consumer_span] if is_traced else []


def flush() -> None:
    """For a child process, which does not run the `atexit` function that would do this."""
    api = sys.modules.get(_API)
    if api and hasattr(provider := api.get_tracer_provider(), "force_flush"):
        provider.force_flush()


def _has_provider() -> bool:
    from opentelemetry import trace

    return type(trace.get_tracer_provider()) is not trace.ProxyTracerProvider


def _has_current_context() -> bool:
    from opentelemetry import context

    return bool(context.get_current())


def _carries_context(given: _Given) -> bool:
    """A batch's messages are only linked to, which takes a provider."""
    if isinstance(given, list) or not (headers := given.headers):
        return False
    from opentelemetry import propagate

    return not propagate.get_global_textmap().fields.isdisjoint(headers)


@contextmanager
def _producer_span(queue: str, name: str, id: str, operation: str) -> Iterator[dict[str, str]]:
    from opentelemetry import propagate, trace

    attributes = _attributes(operation, queue) | {"messaging.message.id": id, "headrace.task": name}
    with (
        trace.get_tracer("headrace").start_as_current_span(
            f"{operation} {queue}", kind=trace.SpanKind.PRODUCER, attributes=attributes
        ) as span,
        _noting_errors(span),
    ):
        headers: dict[str, str] = {}
        propagate.inject(headers)
        yield headers


@contextmanager
def _consumer_span(given: _Given) -> Iterator[None]:
    """One message's span continues its trace. A batch's has only a link to each."""
    from opentelemetry import context, propagate, trace

    messages = given if isinstance(given, list) else [given]
    senders = [propagate.extract(each.headers) for each in messages]
    spans = [trace.get_current_span(each).get_span_context() for each in senders]
    attributes = _attributes("process", queue := messages[0].queue)
    if isinstance(given, list):
        attributes["messaging.batch.message_count"] = len(given)
    else:
        attributes["messaging.message.id"] = job_id_of(given)
        attributes["headrace.attempt"] = given.attempt
        if name := given.headers.get(TASK_HEADER):
            attributes["headrace.task"] = name
    # The sender's context is attached, and not only named as the parent, to pass on its baggage.
    token = context.attach(context.Context() if isinstance(given, list) else senders[0])
    try:
        with (
            trace.get_tracer("headrace").start_as_current_span(
                f"process {queue}",
                kind=trace.SpanKind.CONSUMER,
                attributes=attributes,
                links=[trace.Link(each) for each in spans if each.is_valid],
            ) as span,
            _noting_errors(span),
        ):
            yield
    finally:
        context.detach(token)


def _attributes(operation: str, queue: str) -> dict[str, str | int]:
    return {
        "messaging.system": "headrace",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": queue,
    }


@contextmanager
def _noting_errors(span: "Span") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        span.set_attribute("error.type", type(error).__qualname__)
        raise
