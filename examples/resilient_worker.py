"""A worker outlasts a handler that raises and a broker that is killed, and every job gets done.

Neither failure needs code of yours. But a job that was in hand when the broker died may run twice,
so a handler should be idempotent, as adding to a set is.
"""

import logging
import threading
import time

import headrace
from headrace.testing import Broker

worker = headrace.Worker(concurrency=4)
runs, failures, done = [], [], set()


@worker.handler("jobs")
def handle(message):
    number = int(message.body)
    runs.append(number)
    time.sleep(0.02)
    if number % 10 == 0 and message.attempt == 1:
        failures.append(number)
        raise ConnectionError("the database hung up")
    done.add(number)


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


logging.getLogger("headrace").setLevel(logging.CRITICAL)  # Or each failure prints its traceback.

with Broker() as broker, broker.connect() as client:
    client.configure("jobs", backoff=0.1)
    client.publish_many("jobs", map(str, range(80)))

    print("A worker starts on 80 jobs. Its handler raises at the first attempt of every tenth.")
    worker.url = broker.url
    working = threading.Thread(target=worker.run)
    working.start()
    try:
        wait_until(lambda: len(done) >= 30)
        broker.kill()
        print(f"With {len(done)} done, the broker is killed by SIGKILL.")

        broker.start()
        print("It starts again, 20 more jobs arrive, and the same worker carries on.")
        client.publish_many("jobs", map(str, range(80, 100)))
        wait_until(lambda: client.stats("jobs").depth == 0)
    finally:
        worker.stop()
        working.join()

    stats = client.stats("jobs")
    print()
    print("Published:", stats.published)
    print("Exceptions raised:", len(failures))
    print("Runs repeated after the restart:", len(runs) - len(failures) - len(done))
    print("Jobs done:", len(done))
    print("Acked:", stats.acked)
    print("Dead-lettered:", stats.dead_lettered)
