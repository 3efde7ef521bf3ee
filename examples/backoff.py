"""Exponential backoff: the wait after a nack doubles with each attempt, up to `max_backoff`.

The broker takes up to a fifth off each wait at random, so that messages which failed together do
not all return together. It does the waiting too, which leaves the consumer free for other work.
"""

import time
from itertools import pairwise

from headrace.testing import Broker

FAILURES = 5

with Broker() as broker, broker.connect() as client:
    settings = client.configure("webhooks", backoff=0.1, max_backoff=0.8)
    print(f"The queue's backoff is {settings.backoff} s, and at most {settings.max_backoff} s.")
    print(f"A webhook fails {FAILURES} times before it goes through.")
    client.publish("webhooks", "order paid")

    arrivals = []
    for message in client.subscribe("webhooks"):
        arrivals.append(time.monotonic())
        if message.attempt > FAILURES:
            message.ack()
            break
        message.nack("the receiver is down")

    stats = client.stats("webhooks")
    print()
    for attempt, (earlier, later) in enumerate(pairwise(arrivals), start=2):
        print(f"Milliseconds before attempt {attempt}:", round((later - earlier) * 1000))
    print("Retried:", stats.retried)
    print("Acked:", stats.acked)
