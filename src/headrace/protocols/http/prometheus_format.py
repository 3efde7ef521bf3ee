"""The broker's figures, as Prometheus wants them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from headrace.broker.latency_histograms import BOUNDS_SECONDS, Histogram
from headrace.core.views.queue_views import STATES
from headrace.protocols.hosts import AnyBroker
from headrace.version import VERSION
from headrace.wire.cluster import Cluster
from headrace.wire.units import in_seconds

Row = Mapping[str, Any]

# Each metric's name after its prefix, with its field and its meaning.
_QUEUE_GAUGES = {
    "size_bytes": ("size_bytes", "The size of a queue's messages."),
    "consumers": ("consumers", "Subscriptions and long polls."),
    "paused": ("paused", "1 if a queue is paused."),
    "oldest_age_seconds": ("oldest_age", "Since the oldest message became ready."),
    "oldest_lease_seconds": ("oldest_lease", "How long the oldest lease has been held."),
}
_QUEUE_COUNTERS = {
    "published": ("published", "Messages published."),
    "delivered": ("delivered", "Deliveries, repeats included."),
    "acked": ("acked", "Messages acked."),
    "retried": ("retried", "Attempts that failed and were followed by another."),
    "dead_lettered": ("dead_lettered", "Messages moved to the dead-letter queue."),
    "expired": ("expired", "Messages whose TTL ended."),
    "purged": ("purged", "Messages purged."),
}
_READER_GAUGES = {
    "lag_messages": ("lag", "Messages that a Spark reader has yet to ack."),
    "running": ("running", "1 while a reader's query is connected."),
    "last_seen_timestamp_seconds": ("seen_at", "When a reader last asked for a claim."),
}
_BROKER_GAUGES = {
    "connections": ("connections", "RESP connections, and HTTP and gRPC requests in progress."),
    "max_connections": ("max_connections", "The limit on connections."),
    "messages": ("messages", "Messages held, in all queues."),
    "max_messages": ("max_messages", "The limit on messages."),
    "disk_live_bytes": ("live_bytes", "Of the journal, what messages still need."),
    "disk_dead_bytes": ("dead_bytes", "Of the journal, what compaction can free."),
    "disk_snapshot_bytes": ("snapshot_bytes", "The size of the snapshot."),
    "disk_room_bytes": ("room_bytes", "What the disk can take before publishes are refused."),
    "queues": ("queues", "Queues, dead-letter queues included."),
    "queues_omitted": ("omitted", "Queues with no series here, since others are deeper."),
}
_CLUSTER_GAUGES = {
    "brokers": ("brokers", "Brokers that are up."),
    "shards": ("shards", "The cluster's shards."),
    "shards_unserved": ("unserved", "Shards that no broker serves now."),
    "view_age_seconds": ("age", "Since this broker last heard from the database."),
}


class Scrape(Collector):
    """Copies of the figures, so that they can be put into words off the event loop."""

    def __init__(
        self,
        broker: AnyBroker,
        vitals: Row,
        queues: list[Row],
        readers: list[Row],
        cluster: Cluster,
    ) -> None:
        self._cluster = cluster
        self._vitals = vitals
        self._queues = queues
        self._readers = readers
        syncs, requests = broker.syncs, vars(broker.timings)
        self._histograms = [
            _histogram("sync", "Writing and syncing one group commit.", [], {(): syncs}),
            _histogram(
                "request",
                "From a request to its durable reply. Long polls and streams are left out.",
                ["protocol"],
                {(protocol,): each for protocol, each in requests.items()},
            ),
        ]

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        queues = [in_seconds(each) | {"queue": each["name"]} for each in self._queues]
        readers = [in_seconds(each) | {"reader": each["name"]} for each in self._readers]
        by_state = [{**each, "state": of, "count": each[of]} for each in queues for of in STATES]
        build = {"build_info": ("one", "The broker's version.")}
        depth = {"messages": ("count", "Messages in a queue.")}
        yield from _families("", build, ["version"], [{"version": VERSION, "one": 1}])
        yield from _families("", _BROKER_GAUGES, [], [self._vitals])
        yield from _families("queue_", depth, ["queue", "state"], by_state)
        yield from _families("queue_", _QUEUE_GAUGES, ["queue"], queues)
        yield from _families("queue_", _QUEUE_COUNTERS, ["queue"], queues, CounterMetricFamily)
        yield from _families("reader_", _READER_GAUGES, ["queue", "reader"], readers)
        if shards := self._cluster.shards:
            counts = {
                "brokers": sum(each.state == "up" for each in self._cluster.brokers),
                "shards": len(shards),
                "unserved": sum(each.state != "serving" for each in shards),
                "age": self._cluster.age,
            }
            yield from _families("cluster_", _CLUSTER_GAUGES, [], [counts])
        yield from self._histograms
        yield from ProcessCollector(registry=None).collect()


def _families(
    prefix: str,
    metrics: Mapping[str, tuple[str, str]],
    labels: Sequence[str],
    rows: Sequence[Row],
    kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
) -> Iterable[Metric]:
    for name, (field, meaning) in metrics.items():
        family = kind(f"headrace_{prefix}{name}", meaning, labels=labels)
        for row in rows:
            family.add_metric([row[label] for label in labels], row[field])
        yield family


def _histogram(
    name: str, meaning: str, labels: list[str], series: Mapping[tuple[str, ...], Histogram]
) -> Metric:
    family = HistogramMetricFamily(f"headrace_{name}_duration_seconds", meaning, labels=labels)
    for values, each in series.items():
        buckets = zip([*map(str, BOUNDS_SECONDS), "+Inf"], accumulate(each.counts), strict=True)
        family.add_metric(values, list(buckets), each.sum_seconds)
    return family
