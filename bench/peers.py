"""Batches and workers, through each broker's Python client, beside the best of four peers."""

from functools import partial

from bench.contestants import beanstalkd, headrace, nats, rabbitmq, redis
from bench.report import Target, alternate, heading, show
from bench.workload import BATCH, LARGE, SMALL, consume_rate, numbered, publish_rate

PREFETCH = 100
# With how many small and large messages, so that each takes a second or two.
CONTESTANTS = {
    "Headrace": (headrace, 200_000, 15_000),
    "Redis": (redis, 100_000, 15_000),
    "RabbitMQ": (rabbitmq, 20_000, 5000),
    "NATS": (nats, 40_000, 10_000),
    "beanstalkd": (beanstalkd, 4000, 2000),
}
WORKS = {
    "publish": f"Publish in {BATCH}s",
    "drain": f"Receive and ack in {BATCH}s",
    "work": f"An empty worker, prefetch {PREFETCH}",
}
TARGETS = {
    ("publish", SMALL): Target(6, 10),
    ("drain", SMALL): Target(4, 6),
    ("work", SMALL): Target(1.2, 3),
    ("publish", LARGE): Target(1.1, 1.5),
}


def measure(kind, counts):
    """Its rate at each work and size."""
    rates = {}
    with kind.start() as contestant:
        warm_up = numbered(2 * BATCH)
        publish_rate(contestant, warm_up)
        consume_rate(contestant, contestant.drain, warm_up, BATCH)
        for size, count in zip((SMALL, LARGE), counts, strict=True):
            bodies = numbered(count, size)
            rates["publish", size] = publish_rate(contestant, bodies)
            rates["drain", size] = consume_rate(contestant, contestant.drain, bodies, BATCH)
            if hasattr(contestant, "work"):
                publish_rate(contestant, bodies := bodies[: count // 2])
                rates["work", size] = consume_rate(contestant, contestant.work, bodies, PREFETCH)
    return rates


def run(rounds):
    contestants = {
        name: partial(measure, kind, counts) for name, (kind, *counts) in CONTESTANTS.items()
    }
    results = alternate(contestants, rounds)
    for size in (SMALL, LARGE):
        heading(f"Python clients, {size:,}-byte messages", "best peer")
        for key, work in WORKS.items():
            able = {name: each for name, each in results.items() if (key, size) in each[0]}
            rates = {name: [one[key, size] for one in each] for name, each in able.items()}
            label = work if size == SMALL else f"{size // 2**10} KiB: {work[0].lower()}{work[1:]}"
            show(label, rates.pop("Headrace"), rates, TARGETS.get((key, size), Target()))
