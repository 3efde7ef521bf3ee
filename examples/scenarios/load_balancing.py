"""A fast and a slow consumer share a queue, and each gets as much as it can handle.

The broker sends a message only to a consumer that has room in its prefetch, so no backlog forms
behind the slow one.
"""

import time
from concurrent.futures import ThreadPoolExecutor

from headrace.testing import Broker

JOBS = 100


def consume(subscription, seconds_per_job):
    handled = 0
    for message in subscription:
        time.sleep(seconds_per_job)
        message.ack()
        handled += 1
    return handled


with Broker() as broker, ThreadPoolExecutor() as threads, broker.connect() as client:
    with client.subscribe("jobs", prefetch=1) as fast, client.subscribe("jobs", prefetch=1) as slow:
        print("Two consumers subscribe. One needs 5 ms for a job, and the other 100 ms.")
        handled_by_fast = threads.submit(consume, fast, seconds_per_job=0.005)
        handled_by_slow = threads.submit(consume, slow, seconds_per_job=0.1)

        print(f"{JOBS} jobs arrive at once. Whoever finishes one is sent the next.")
        client.publish_many("jobs", [f"job {number}" for number in range(JOBS)])
        while client.stats("jobs").depth:
            time.sleep(0.05)

    stats = client.stats("jobs")
    print()
    print("Published:", stats.published)
    print("Handled by the fast consumer:", handled_by_fast.result())
    print("Handled by the slow consumer:", handled_by_slow.result())
    print("Delivered:", stats.delivered)
    print("Acked:", stats.acked)
