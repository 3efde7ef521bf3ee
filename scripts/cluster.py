"""Usage: python -m scripts.cluster

PostgreSQL and three brokers on loopback, until Ctrl-C. Their data goes with them.
"""

import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

import headrace
from headrace.testing import Broker
from headrace.wire.sharding import shard_of
from scripts.postgres import Postgres


class Cluster:
    def __init__(self, store, size=3, key=None, **config):
        """`store` is one URL, or one for each broker. `key` is for asking after their status."""
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        stores = [store] * size if isinstance(store, str) else store
        self.brokers = [Broker(store=each, **config) for each in stores]

    @property
    def url(self):
        return "headrace://" + ",".join(map(_address_of, self.brokers))

    def connect(self, **options):
        return headrace.connect(self.url, **options)

    def await_balance(self, brokers=None, timeout=60):
        """Until these brokers agree that they serve all the shards, and in equal shares."""
        brokers, deadline = brokers or self.brokers, time.monotonic() + timeout
        while not all(_is_balanced(status := self.status(each), brokers) for each in brokers):
            assert time.monotonic() < deadline, status
            time.sleep(0.05)
        return status

    def status(self, broker):
        url = f"{broker.http_url}/v1/cluster"
        return httpx.get(url, headers=self._headers, verify=False, trust_env=False).json()

    def owner_of(self, queue):
        status = self.status(next(each for each in self.brokers if each.pid))
        owner = status["shards"][shard_of(queue, len(status["shards"]))]["owner"]
        [address] = [each["address"] for each in status["brokers"] if each["id"] == owner]
        return next(each for each in self.brokers if _address_of(each) == address)

    def close(self):
        for broker in self.brokers:
            broker.close()

    def __enter__(self):
        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(Broker.start, self.brokers))
            self.await_balance()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()


def _address_of(broker):
    return broker.url.partition("://")[2]


def _is_balanced(status, brokers):
    addresses = sorted(each["address"] for each in status["brokers"])
    shares = Counter(each["owner"] for each in status["shards"])
    counts = [shares[each["id"]] for each in status["brokers"]]
    return (
        addresses == sorted(map(_address_of, brokers))
        and all(each["state"] == "serving" for each in status["shards"])
        and max(counts) - min(counts) <= 1
        and status["age"] < 2
    )


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with Postgres() as postgres, Cluster(postgres.url(), shutdown_timeout=15) as cluster:
        for broker in cluster.brokers:
            print(f"Broker {broker.url}, process {broker.pid}, dashboard {broker.http_url}")
        print(f"\nIn another terminal:\n\n  export HEADRACE_URL={cluster.url}")
        print(f"  headrace cluster status\n  kill -9 {cluster.brokers[0].pid}")
        print(f"  headrace serve --store {postgres.url()} --resp-addr 127.0.0.1:0 \\")
        print("    --http-addr off --grpc-addr off\n\nCtrl-C stops it all.", flush=True)
        signal.pause()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
