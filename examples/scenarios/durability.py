"""The broker is killed with SIGKILL and started again, and has forgotten nothing.

It syncs each publish, lease and ack to disk before it answers, so it needs no orderly shutdown.
"""

from datetime import timedelta

from headrace.testing import Broker

ORDERS = [f"order {number}".encode() for number in range(1000)]


def describe(stats):
    return f"{stats.ready} ready, {stats.leased} leased, {stats.acked} acked"


with Broker() as broker, broker.connect() as client:
    client.configure("orders", lease=timedelta(hours=1))
    client.publish_many("orders", ORDERS)
    finished = client.receive("orders", max_messages=300)
    client.ack(finished)
    held = client.receive("orders", max_messages=50)
    before = client.stats("orders")
    print(f"Of {len(ORDERS)} orders, a consumer finishes {len(finished)} and holds {len(held)}.")

    print(f"The broker, process {broker.pid}, is killed by SIGKILL.")
    broker.kill()
    broker.start()
    print(f"Process {broker.pid} starts on the same folder, and the client reconnects by itself.")
    after = client.stats("orders")

    print("The consumer's leases still stand. It acks what it held, and then takes the rest.")
    client.ack(held)
    finished += held
    while batch := client.receive("orders", max_messages=100):
        client.ack(batch)
        finished += batch

    bodies = [message.body for message in finished]
    print()
    print("Before the kill:", describe(before))
    print("After the restart:", describe(after))
    print("At the end:", describe(client.stats("orders")))
    print("Lost:", len(set(ORDERS) - set(bodies)))
    print("Received twice:", len(bodies) - len(set(bodies)))
