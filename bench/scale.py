"""Large jobs under caps on memory and time: how their cost grows, and whom they hold up.

Each job runs at a tenth of its size and at full size. At its peak, the backlog is browsed,
compacted and purged while another process publishes and waits for each confirm. The same
process then waits beside some long requests.
"""

import multiprocessing
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import headrace
from bench.report import verdict
from tests.capped import CappedBroker, allow_connections
from tests.raw import Raw, pack
from tests.support import eventually

BODY = b"x" * 100
TIME_CAP_SECONDS = 600
GROWTH_CEILING = 1.5
STALL_CEILING_MS = 100


def litter(client, count):
    """Dead bytes among the live ones, so that a compaction must copy every survivor."""
    client.publish("litter", bytes(count * len(BODY) // 2))


def drain(client, count, queue="q"):
    while count:
        messages = client.receive(queue, min(count, 1000), wait=30)
        assert messages
        client.ack(messages)
        count -= len(messages)


# A job yields at its peak. It then works off half of its backlog, and leaves the rest to a purge.


def batches(broker, client, count):
    for _ in range(count // 1000):
        client.publish_many("q", [BODY] * 1000)
        litter(client, 1000)
    yield "ready"
    drain(client, count // 2)


def singles(broker, client, count):
    chance, raw = random.Random(0), Raw(broker)
    for first in range(0, count, 100):
        options = [("PRIORITY", chance.randrange(10), "DEDUP_ID", first + n) for n in range(100)]
        raw.socket.sendall(b"".join(pack("HR.PUBLISH", "q", BODY, *each) for each in options))
        assert not any(raw.read().startswith("-") for _ in options)
        litter(client, 100)
    yield "ready"
    drain(client, count // 2)


def delayed(broker, client, count):
    """Half are due within seconds, and half not for hours."""
    chance = random.Random(0)
    for _ in range(count // 1000):
        delays = [chance.uniform(1, 20) * (1000 if n % 2 else 1) for n in range(1000)]
        client.publish_many("q", [headrace.Outgoing(BODY, delay=each) for each in delays])
        litter(client, 1000)
    yield "delayed"
    drain(client, count // 2)


def random_acks(broker, client, count):
    receipts = []
    for _ in range(count // 50_000):
        client.publish_many("q", [BODY] * 50_000)
        receipts += [each.receipt for each in client.receive("q", 50_000, lease=3600)]
    assert len(receipts) == count
    random.Random(0).shuffle(receipts)
    for done in range(0, count - count // 10, 100):
        client.ack(receipts[done : done + 100])
        if done == count // 2:
            yield "leased"


def queues(broker, client, count):
    names = ["q", *(f"queue-{number}" for number in range(1, count))]
    for name in names:
        client.publish_many(name, [BODY] * 100)
        litter(client, 100)
    assert len(client.queues()) == count + 1
    yield "ready"
    for name in names:
        drain(client, 50, name)


def idle_subscribers(broker, client, count):
    """Half wait on queues of their own, and half share one. Traffic grows with their number."""
    with ExitStack() as stack:
        for number in range(count):
            stack.enter_context(closing((raw := Raw(broker)).socket))
            assert raw(f"HR.SUBSCRIBE idle-{number * (number % 2)}") == "OK"
        for _ in range(count):
            client.publish_many("q", [BODY] * 2)
            litter(client, 2)
            drain(client, 1)
        yield "ready"
    eventually(lambda: not client.stats("idle-0").consumers)


JOBS = {
    "messages in batches": (batches, 10_000_000),
    "one by one, priorities, dedup ids": (singles, 1_000_000),
    "delayed, each by its own time": (delayed, 1_000_000),
    "acks in random order": (random_acks, 1_000_000),
    "queues": (queues, 10_000),
    "idle subscribers": (idle_subscribers, 5000),
}


# Each of these prepares the broker, and returns a list of commands for each connection.


def wildcards(raw):
    converse(raw, [("HR.BIND", "q", wildcard_pattern(number)) for number in range(1000)])
    return [[("HR.PUBLISH_TOPIC", ".".join("a" * 100), BODY)] * 10]


def wildcard_pattern(number):
    return ".".join("*" if number >> bit & 1 else "a" for bit in range(10)) + ".#" * 89


def words_between_wildcards(raw):
    chance = random.Random(0)
    patterns = (".".join(chance.choice("*#") + ".a" for _ in range(49)) for _ in range(1000))
    converse(raw, [("HR.BIND", "q", pattern) for pattern in patterns])
    return [[("HR.PUBLISH_TOPIC", ".".join("a" * 100), BODY)] * 10]


def wide_pipeline(raw):
    converse(raw, [("HR.BIND", f"queue-{number}", "wide") for number in range(1000)])
    return [[("HR.PUBLISH_TOPIC", "wide", BODY)] * 100]


def wide_transaction(raw):
    [commands] = wide_pipeline(raw)
    return [[("MULTI",), *commands, ("EXEC",)]]


def wide_from_many(raw):
    [commands] = wide_pipeline(raw)
    return [commands[:2]] * 50


def scattered_receipts(raw):
    raw("HELLO 3")
    converse(raw, [("HR.PUBLISH_MANY", "q", 50_000, *[BODY] * 50_000)])
    receipts = [each["receipt"] for each in raw("HR.RECEIVE q MAX 50000 LEASE 1h")]
    return [[("HR.ACK", *receipts[::2])]]


def listings(raw):
    converse(raw, [("PUBLISH", f"queue-{number}", BODY) for number in range(20_000)])
    return [[("TOPICS",), ("HR.QUEUES",)] * 5] * 4


REQUESTS = {
    "100-word keys, 1,000 patterns that end #.#.#": wildcards,
    "the same, with words between wildcards": words_between_wildcards,
    "100 publishes to 1,000 queues, pipelined": wide_pipeline,
    "the same, in MULTI": wide_transaction,
    "the same, from 50 connections": wide_from_many,
    "one ack of 25,000 scattered receipts": scattered_receipts,
    "listings of 20,000 queues": listings,
}


def converse(raw, commands):
    raw.socket.sendall(b"".join(pack(*words) for words in commands))
    assert not any(str(raw.read()).startswith("-") for _ in commands)


def measure_request(prepare):
    with time_cap(), CappedBroker() as broker, ExitStack() as stack:

        def connect():
            stack.enter_context(closing((raw := Raw(broker)).socket))
            return raw

        scripts = prepare(connect())
        connections = [connect() for _ in scripts]
        pool = stack.enter_context(ThreadPoolExecutor(len(scripts)))
        return stall_ms(broker, lambda: list(pool.map(converse, connections, scripts)))


def publish_steadily(url, stopping, results):
    longest = 0
    with headrace.connect(url) as client:
        results.put(client.publish("probe", b"x"))
        while not (longest and stopping.wait(0.001)):
            began = time.perf_counter()
            client.publish("probe", b"x")
            longest = max(longest, time.perf_counter() - began)
    results.put(1000 * longest)


def stall_ms(broker, action):
    stopping, results = multiprocessing.Event(), multiprocessing.Queue()
    probe = multiprocessing.Process(target=publish_steadily, args=(broker.url, stopping, results))
    probe.start()
    try:
        results.get(timeout=60)
        action()
    finally:
        stopping.set()
    longest = results.get(timeout=60)
    probe.join()
    return longest


@contextmanager
def time_cap():
    def give_up(*_):
        raise TimeoutError(f"a job took over {TIME_CAP_SECONDS} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(TIME_CAP_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


def measure(job, count):
    """The broker's CPU seconds for the job itself, its peak memory, and the longest stalls."""
    with time_cap(), CappedBroker() as broker, broker.connect(timeout=TIME_CAP_SECONDS) as client:

        def compact():
            client.purge("litter")
            client.compact()

        seconds = -broker.cpu_seconds()
        for state in job(broker, client, count):
            seconds += broker.cpu_seconds()
            stalls = [stall_ms(broker, lambda at=state: client.browse("q", at, limit=10_000))]
            stalls.append(stall_ms(broker, compact))
            seconds -= broker.cpu_seconds()
        seconds += broker.cpu_seconds()
        stalls.append(stall_ms(broker, lambda: client.purge("q")))
        assert client.stats("q").depth == 0
        assert '"level": "error"' not in broker.log
        return seconds, broker.peak_mb(), stalls


def run(rounds, jobs=JOBS, requests=REQUESTS):
    allow_connections()
    print(f"\n{'Large jobs':<46}  CPU s  growth   peak MB   stall in ms: browse compact purge")
    for name in jobs:
        job, count = JOBS[name]
        tenth, _, _ = measure(job, count // 10)
        seconds, peak_mb, stalls = measure(job, count)
        growth = seconds / tenth / 10
        print(
            f"{count:>10,} {name:<35}{seconds:>7.1f}{growth:>6.2f} "
            f"{verdict(growth <= GROWTH_CEILING):<7}{peak_mb:>4.0f}{'':>15}"
            + "".join(f"{each:>7.0f}" for each in stalls)
            + f" {verdict(max(stalls) <= STALL_CEILING_MS)}",
            flush=True,
        )
    print(f"\n{'Long requests':<46}  stall in ms")
    for name in requests:
        stall = measure_request(REQUESTS[name])
        print(f"{name:<46}{stall:>13.0f} {verdict(stall <= STALL_CEILING_MS)}", flush=True)
