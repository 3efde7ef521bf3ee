"""A fast producer is held to the pace of a slow consumer, and loses nothing.

`prefetch` bounds what the consumer holds, and `max_depth` what the queue holds. A refused publish
stores nothing, so it is safe to send again.
"""

import threading
import time

import headrace
from headrace.testing import Broker

JOBS = [f"job {number}".encode() for number in range(60)]
MAX_DEPTH = 20
PREFETCH = 5

refusals = []


def publish_patiently(client, body):
    while True:
        try:
            return client.publish("jobs", body)
        except headrace.QueueFull as refusal:
            refusals.append(refusal)
            time.sleep(0.05)


def produce(client):
    for job in JOBS:
        publish_patiently(client, job)


with Broker() as broker, broker.connect() as client:
    client.configure("jobs", max_depth=MAX_DEPTH)
    subscription = client.subscribe("jobs", prefetch=PREFETCH)
    print(f"The queue has a max_depth of {MAX_DEPTH}, and its consumer a prefetch of {PREFETCH}.")

    print(f"While the consumer is busy, a producer sends {len(JOBS)} jobs as fast as it can.")
    threading.Thread(target=produce, args=[client], daemon=True).start()
    while not refusals:
        time.sleep(0.01)
    print(f"It meets QueueFull ({refusals[0]}).")

    print("The consumer works slowly, and the producer waits and tries again at each refusal.")
    received, samples = [], []
    for message in subscription:
        time.sleep(0.02)
        samples.append(client.stats("jobs"))
        received.append(message.body)
        message.ack()
        if message.body == JOBS[-1]:
            break

    stats = client.stats("jobs")
    print()
    print("Most held by the consumer:", max(sample.leased for sample in samples))
    print("Most in the queue:", max(sample.depth for sample in samples))
    print("Refusals:", len(refusals))
    print("Published:", stats.published)
    print("Acked:", stats.acked)
    print("Lost:", len(set(JOBS) - set(received)))
