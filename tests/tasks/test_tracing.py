"""Spans, with OpenTelemetry's own SDK."""

import asyncio

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import (
    BatchSpanProcessor,
    ConsoleSpanExporter,
    SimpleSpanProcessor,
)
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support import eventually


@pytest.fixture
def spans(monkeypatch):
    """The global provider can be set only once, so it is replaced instead."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)

    def finished(count):
        eventually(lambda: len(exporter.get_finished_spans()) >= count)
        return {each.name: each for each in exporter.get_finished_spans()}

    return finished


def test_one_trace_runs_from_a_request_through_a_chain(worker, start, queue, spans):
    tracer, last = trace.get_tracer("test"), queue + "-last"

    @worker.task(queue=last, max_attempts=1)
    async def fail() -> None:
        await asyncio.sleep(0)
        with tracer.start_as_current_span("inside"):
            raise KeyError(baggage.get_baggage("tenant"))

    @worker.task(queue=queue)
    def step() -> None:
        fail.using(on_success=True).enqueue()

    start(worker)
    token = context.attach(baggage.set_baggage("tenant", "acme"))
    with tracer.start_as_current_span("request"):
        job = step.enqueue()
    context.detach(token)

    found = spans(6)
    order = [f"send {queue}", f"process {queue}", f"create {last}", f"process {last}"]
    chain = [found[name] for name in ["request", *order, "inside"]]
    assert [each.parent.span_id for each in chain[1:]] == [
        each.context.span_id for each in chain[:-1]
    ]
    assert [each.kind.name for each in chain[1:5]] == ["PRODUCER", "CONSUMER"] * 2
    assert dict(chain[2].attributes) == {
        "messaging.system": "headrace",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": queue,
        "messaging.message.id": job.id,
        "headrace.task": "step",
        "headrace.attempt": 1,
    }
    assert chain[1].attributes["messaging.message.id"] == job.id
    assert chain[4].attributes["error.type"] == "KeyError"
    assert chain[4].status.description == "KeyError: 'acme'"


def test_a_batch_links_to_the_trace_of_each_message(worker, start, queue, spans):
    parents = [f"00-{n:032x}-{n:016x}-01" for n in (1, 2)]
    for headers in [*({"traceparent": each} for each in parents), {"traceparent": "nonsense"}]:
        worker.client.publish(queue, "", headers)
    worker.handler(queue, batch=3, linger=30)(lambda messages: None)
    start(worker)
    span = spans(1)[f"process {queue}"]
    assert (span.parent, [each.context.trace_id for each in span.links]) == (None, [1, 2])
    assert span.attributes["messaging.batch.message_count"] == 3


def test_the_api_alone_makes_no_spans(worker, start, queue, monkeypatch):
    """FastAPI, SQLAlchemy and redis-py all import it."""
    asked = []
    monkeypatch.setattr(trace, "get_tracer", asked.append)
    task = worker.task(queue=queue, name="work")(lambda: 7)
    start(worker)
    assert (task.using(headers={"tenant": "acme"}).enqueue().result(), asked) == (7, [])


def test_the_api_alone_passes_on_baggage(worker, start, queue):
    task = worker.task(queue=queue, name="work")(lambda: baggage.get_baggage("tenant"))
    start(worker)
    token = context.attach(baggage.set_baggage("tenant", "acme"))
    job = task.enqueue()
    context.detach(token)
    assert job.result() == "acme"


def test_a_provider_may_be_set_while_the_worker_runs(worker, start, queue, request):
    task = worker.task(queue=queue, name="work")(lambda: None)
    start(worker)
    task.enqueue().result()
    spans = request.getfixturevalue("spans")
    task.enqueue()
    assert set(spans(2)) == {f"send {queue}", f"process {queue}"}


@pytest.mark.slow
def test_a_child_exports_its_spans_before_it_exits(worker, start, queue, monkeypatch, tmp_path):
    @worker.on_startup
    def set_up():
        exporter = ConsoleSpanExporter(out=(tmp_path / f"{worker.is_child}").open("a"))
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=10**6))
        monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)

    job = worker.task(queue=queue, name="work", processes=1)(lambda: None).enqueue()
    stop = start(worker)
    job.result()
    stop()
    assert job.id in (tmp_path / "True").read_text()
