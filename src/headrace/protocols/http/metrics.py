"""`/metrics`: the queues that the caller may look at, for Prometheus."""

import asyncio
from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from headrace.protocols.http.exchange import Exchange, Response
from headrace.protocols.http.routing import Route

_MAX_QUEUES = 1000  # So the number of series is bounded.
_CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
_STATES = ("ready", "leased", "delayed", "claimed")
_TOTALS = {
    "published": "Messages published.",
    "delivered": "Deliveries, repeats included.",
    "acked": "Messages acked.",
    "retried": "Attempts that failed and were followed by another.",
    "dead_lettered": "Messages moved to the dead-letter queue.",
    "expired": "Messages whose TTL ended.",
    "purged": "Messages purged.",
}


class _Queues(Collector):
    def __init__(self, stats: list[dict[str, Any]]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        messages = GaugeMetricFamily(
            "headrace_queue_messages", "Messages in a queue.", labels=["queue", "state"]
        )
        for each in self._stats:
            for state in _STATES:
                messages.add_metric([each["name"], state], each[state])
        yield messages
        yield self._gauge("size_bytes", "size_bytes", "The size of a queue's messages.")
        yield self._gauge("consumers", "consumers", "Subscriptions and long polls.")
        yield self._gauge("oldest_age_seconds", "oldest_age_ms", "Of the oldest message.", 1000)
        for total, meaning in _TOTALS.items():
            counter = CounterMetricFamily(f"headrace_queue_{total}", meaning, labels=["queue"])
            for each in self._stats:
                counter.add_metric([each["name"]], each[total])
            yield counter

    def _gauge(self, name: str, field: str, meaning: str, per_unit: int = 1) -> Metric:
        gauge = GaugeMetricFamily(f"headrace_queue_{name}", meaning, labels=["queue"])
        for each in self._stats:
            gauge.add_metric([each["name"]], each[field] / per_unit)
        return gauge


async def _metrics(exchange: Exchange) -> Response:
    queues = _Queues(exchange.session.queues("", _MAX_QUEUES))
    await exchange.session.synced()
    return Response(200, await asyncio.to_thread(generate_latest, queues), _CONTENT_TYPE)


ROUTES = [Route("GET", "/metrics", _metrics)]
