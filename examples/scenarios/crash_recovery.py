"""A consumer is killed while it holds messages, and another finishes them.

A subscriber's leases end with its connection, so nobody has to wait for them to run out.
"""

import multiprocessing
import signal
import time
from datetime import timedelta

import headrace
from headrace.testing import Broker

JOBS = 20
JOBS_BEFORE_HANGING = 3
PREFETCH = 5


def work_then_hang(url):
    with headrace.connect(url) as client, client.subscribe("jobs", PREFETCH) as subscription:
        for _ in range(JOBS_BEFORE_HANGING):
            subscription.get().ack()
        multiprocessing.parent_process().join()  # Hangs, but cannot outlive the scenario.


def main():
    with Broker() as broker, broker.connect() as client:
        client.configure("jobs", lease=timedelta(hours=1))
        client.publish_many("jobs", [f"job {number}" for number in range(JOBS)])
        print(f"{JOBS} jobs are waiting, and a lease on one lasts an hour.")

        first = multiprocessing.Process(target=work_then_hang, args=[broker.url], daemon=True)
        first.start()
        while client.stats("jobs").delivered < JOBS_BEFORE_HANGING + PREFETCH:
            time.sleep(0.05)
        before = client.stats("jobs")
        held = {message.id for message in client.browse("jobs", "leased").messages}
        print(f"A consumer process finishes {before.acked}, and hangs while it holds {len(held)}.")

        first.kill()
        first.join()
        print(f"It is killed by {signal.Signals(-first.exitcode).name}, and a second one starts.")

        attempts = {}
        for message in client.subscribe("jobs", PREFETCH):
            attempts[message.id] = message.attempt
            message.ack()
            if not client.stats("jobs").depth:
                break

        after = client.stats("jobs")
        print()
        print("Published:", after.published)
        print("Finished by the first consumer:", before.acked)
        print("Held when it died:", len(held))
        print("Of those, finished on attempt 2:", sum(attempts.get(id) == 2 for id in held))
        print("Finished by the second consumer:", len(attempts))
        print("Acked:", after.acked)


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    main()
