"""The blocking client."""

from functools import partial
from typing import Self
from weakref import WeakSet

from headrace.client import operations
from headrace.client.connection_pool import Pool
from headrace.client.message import Message
from headrace.client.operations import Held, blocking
from headrace.client.protocol import Endpoint, unreachable
from headrace.client.subscription import Subscription, wait_closed
from headrace.client.subscription_stream import SubscriptionStream
from headrace.client.values import Duration


def connect(
    url: str | None = None, *, timeout: Duration = 10, retry_for: Duration = 30, label: str = ""
) -> "Client":
    """Connect to the broker at `url`, or else `HEADRACE_URL`, or else the default address.

    A key goes before the host, like `headrace://KEY@host`, or else in `HEADRACE_KEY`.
    For a cluster, name several brokers, like `headrace://one,two:7380`.
    `timeout` is how long the broker may be silent before a connection is given up. A call that
    fails that way, or finds the broker gone, is retried for `retry_for`, and takes effect once.
    `label` names this client in the broker's list of consumers.
    """
    client = Client(Endpoint.of(url, timeout, retry_for, label))
    try:
        client._pool.connect()
    except OSError as failure:
        raise unreachable(client._pool.endpoint, failure) from None
    return client


class Client:
    """Made by `connect`. Safe to share between threads, and to use after a fork."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._pool = Pool(endpoint)
        self._run = self._pool.run
        self._streams: WeakSet[SubscriptionStream[Message]] = WeakSet()

    @property
    def url(self) -> str:
        """Without the key."""
        return self._pool.endpoint.broker_url.url

    @property
    def _url_with_key(self) -> str:
        """For Spark's tasks, which connect by themselves."""
        return self._pool.endpoint.broker_url.url_with_key

    publish = blocking(operations.publish)
    publish_many = blocking(operations.publish_many)
    publish_topic = blocking(operations.publish_topic)
    ack = blocking(operations.ack)
    nack = blocking(operations.nack)
    release = blocking(operations.release)
    reject = blocking(operations.reject)
    extend = blocking(operations.extend)

    configure = blocking(operations.configure)
    settings = blocking(operations.settings)
    stats = blocking(operations.stats)
    queues = blocking(operations.queues)
    consumers = blocking(operations.consumers)
    browse = blocking(operations.browse)
    peek = blocking(operations.peek)
    bind = blocking(operations.bind)
    unbind = blocking(operations.unbind)
    pause = blocking(operations.pause)
    resume = blocking(operations.resume)
    purge = blocking(operations.purge)
    delete = blocking(operations.delete)
    redrive = blocking(operations.redrive)
    compact = blocking(operations.compact)
    readers = blocking(operations.readers)
    release_reader = blocking(operations.release_reader)

    def receive(
        self,
        queue: str,
        max_messages: int = 1,
        wait: Duration = 0,
        lease: Duration | None = None,
        *,
        ack: Held | None = None,
    ) -> list[Message]:
        """Lease up to `max_messages`, returning as soon as there are any, or after `wait`.

        `ack` names earlier messages to ack first, in the same round trip. If that fails, its error
        is raised, and nothing is received.
        """
        receiving = operations.receive(Message, self, queue, max_messages, wait, lease, ack)
        return self._run(receiving)

    def take(self, queue: str, id: str, lease: Duration | None = None) -> Message:
        """Lease one waiting message, out of turn. Raises `NotFound`."""
        return self._run(operations.take(Message, self, queue, id, lease))

    def subscribe(
        self, queue: str, prefetch: int = 10, lease: Duration | None = None
    ) -> Subscription:
        """Have messages pushed, with at most `prefetch` unsettled at a time."""
        self._pool.check_open()
        unpack = partial(Message._unpack, client=self)
        stream = SubscriptionStream(self._pool.endpoint, queue, prefetch, lease, unpack)
        self._streams.add(stream)
        return Subscription(stream)

    def close(self) -> None:
        for closing in [stream.close() for stream in list(self._streams)]:
            wait_closed(closing)
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
