"""What clients may conclude from the answers that they got, and from nothing else.

It is told when a call begins and when it is answered. A call with no answer may go either way,
until a delivery or an audit shows which. Whatever a client has seen must then stay true.
"""

import itertools
from dataclasses import dataclass, field
from math import inf

from headrace.wire.options import PublishOptions


class Violation(Exception):
    pass


def require(condition, problem, *about):
    if not condition:
        raise Violation(f"{problem}: {', '.join(map(repr, about))}")


@dataclass(eq=False)
class Fate:
    """Of one message in one queue, or in its dead-letter queue. `inf` is for not yet."""

    queue: str
    body: bytes = field(repr=False)
    options: PublishOptions = field(repr=False)
    name: bytes
    siblings: list = field(repr=False)  # Stored all or nothing with it.
    sent_at_wall: float
    id: str | None = None
    stored_at: float = inf  # The moment from which it surely had been stored.
    doubted_at: float = inf  # From which it might have ended.
    ended_at: float = inf  # From which it surely had ended, or would never be stored.
    acked_delivery: int | None = None
    deliveries: dict = field(default_factory=dict, repr=False)  # By number.
    rejected_at: float = inf


@dataclass(eq=False)
class Delivery:
    fate: Fate
    message: object
    sure_until: float  # True time until which the lease must hold.
    wall_steps: float
    settled: bool = False


class Model:
    def __init__(self, clocks):
        self.fates = {}
        self._clocks = clocks
        self._ids = {}
        self._moments = itertools.count()
        self._redriven_at = {}

    def moment(self):
        return next(self._moments)

    # Publishing

    def sending(self, queues, bodies, options):
        """The first queue is the one published to, and the others get copies."""
        fates = []
        for queue in queues:
            for body, each in zip(bodies, options, strict=True):
                fates.append(Fate(queue, body, each, body[:8], fates, self._clocks.wall_travel))
                self.fates[queue, body] = fates[-1]
        return fates

    def confirmed(self, fates, ids=()):
        self._stored(fates[0])
        for fate, id in zip(fates, ids, strict=False):
            self._identify(fate, id)

    def refused(self, fates):
        for fate in fates:
            require(fate.stored_at == inf, "a refused message was stored", fate)
            fate.ended_at = self.moment()

    def retrying(self, fates):
        """If an audit has shown that the first try stored nothing, this one may."""
        for fate in fates:
            if fate.stored_at == inf:
                fate.ended_at = inf

    # Consuming

    def asking(self, lease_ms):
        """Returns what a lease that this call is given can count on."""
        return self._clocks.seconds + lease_ms / 1000 - 0.002, self._clocks.forward_steps

    def delivered(self, message, sure_until=0, wall_steps=0):
        fate, number = self.seen(message), message.deliveries
        require(number not in fate.deliveries, "a delivery's lease was forgotten", fate)
        require(number <= (fate.acked_delivery or inf), "an acked message came back", fate)
        for earlier, delivery in fate.deliveries.items():
            held = earlier < number and self._surely_holds(delivery)
            require(not held, "a message has two leases", fate)
        waited = self._clocks.wall_travel - fate.sent_at_wall
        require(waited >= fate.options.delay_ms / 1000 - 0.002, "a message came early", fate)
        fate.deliveries[number] = Delivery(fate, message, sure_until, wall_steps)
        return fate.deliveries[number]

    def settling(self, how, deliveries):
        """Returns what to call with the deliveries whose leases turn out to be lost."""
        must_hold = [each for each in deliveries if self._surely_holds(each)]
        must_be_lost = [
            each
            for each in deliveries
            if each.settled or each.message.deliveries < max(each.fate.deliveries)
        ]
        began = self.moment()
        for each in deliveries:
            each.sure_until = 0
            if how == "ack":
                each.fate.doubted_at = min(each.fate.doubted_at, began)

        def answered(lost):
            for each in deliveries:
                if each in lost:
                    require(each not in must_hold, "a running lease was lost", each.fate)
                    continue
                require(each not in must_be_lost, "a stale receipt was accepted", each.fate)
                each.settled = how != "extend"
                if how == "ack":
                    each.fate.acked_delivery = each.message.deliveries
                    self.ended([each.fate])
                elif how == "reject" and self._redriven_at.get(each.fate.queue, 0) < began:
                    each.fate.rejected_at = self.moment()

        return answered

    def restarted(self):
        """A lease's deadline is on the wall clock, so a step forward may now have cut it short."""
        for fate in self.fates.values():
            for delivery in fate.deliveries.values():
                if delivery.wall_steps != self._clocks.forward_steps:
                    delivery.sure_until = 0

    def ending(self, fates):
        for fate in fates:
            fate.doubted_at = min(fate.doubted_at, self.moment())

    def ended(self, fates):
        for fate in fates:
            fate.ended_at = min(fate.ended_at, self.moment())

    def purging(self, queue):
        """Returns those that the purge must end."""
        self.ending(fates := [each for each in self.fates.values() if each.queue == queue])
        return [each for each in fates if each.stored_at < inf]

    def redriving(self, queue):
        self._redriven_at[queue] = self.moment()
        for fate in self.fates.values():
            if fate.queue == queue:
                fate.rejected_at = inf

    # Looking

    def seen(self, message):
        fate = self.recognise(message)
        require(fate.stored_at < inf or fate.ended_at == inf, "a message was invented", fate)
        self._stored(fate)
        self._identify(fate, message.id)
        return fate

    def recognise(self, message):
        fate = self.fates.get((message.queue.removesuffix(".dlq"), message.body))
        require(fate, "a message was invented", message, message.body[:20])
        own = {name: text for name, text in message.headers.items() if "headrace-" not in name}
        sent = fate.options.headers, fate.options.key, fate.options.priority
        require((own, message.key, message.priority) == sent, "a message changed", fate)
        return fate

    def check(self, messages, since, until):
        """Of everything that the broker held at some instant between two moments."""
        found = {}
        for message in messages:
            fate = self.recognise(message)
            require(found.setdefault(fate, message) is message, "a message is in two places", fate)
            require(fate.ended_at > since, "a message came back, or was invented", fate)
            require(fate.id in (None, message.id), "an id changed", fate)
            is_dead = message.queue.endswith(".dlq")
            require(is_dead or fate.rejected_at > since, "a dead letter came back", fate)
            require(is_dead == ("headrace-reason" in message.headers), "a reason is amiss", fate)
        for fate in self.fates.values():
            if fate not in found and not self.may_have_ended(fate, until):
                require(fate.stored_at > since, "a confirmed message is lost", fate)
                require(found.keys().isdisjoint(fate.siblings), "a publish was split", fate)
        return found

    def audit(self, messages):
        """Of everything that the broker holds while no call is open. It settles all doubt."""
        found = self.check(messages, now := self.moment(), now)
        for message in messages:
            self.seen(message).doubted_at = inf
        self.ended(fate for fate in self.fates.values() if fate not in found)

    def may_have_ended(self, fate, moment):
        ttl_seconds = (fate.options.ttl_ms or inf) / 1000 - 0.002
        expired = self._clocks.wall_travel - fate.sent_at_wall >= ttl_seconds
        return expired or min(fate.doubted_at, fate.ended_at) < moment

    def _surely_holds(self, delivery):
        undisturbed = not self.may_have_ended(delivery.fate, self.moment())
        return undisturbed and self._clocks.seconds < delivery.sure_until

    def _stored(self, fate):
        if fate.stored_at == inf:
            for each in fate.siblings:
                each.stored_at = self.moment()

    def _identify(self, fate, id):
        require(self._ids.setdefault(id, fate) is fate, "an id was used twice", id)
        require(fate.id in (None, id), "a message was stored twice", fate, id)
        fate.id = id
