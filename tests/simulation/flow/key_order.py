"""A key's order and concurrency, written the obvious way."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from headrace.wire.options import QueueSettings
from tests.simulation.flow.history import CONSECUTIVE, TAKEN, Event
from tests.simulation.model import require


def check(history, seen):
    queues = defaultdict(Lines)
    for event in history.events:
        if event.kind == "leased" and (lines := queues[event.queue]).limit and event.message.key:
            seen["leases under key_concurrency"] += 1
            seen["leases that kept a slot"] += bool(lines.entry(event.message).slot)
        if event.source not in (None, event.queue):
            queues[event.source].remove(event.message)
        if event.queue:
            queues[event.queue].follow(event)
    for batch in history.batches:
        _check_batch(history, batch)


def _check_batch(history, batch):
    """A client gets messages in the order of their leases, and none without its predecessors."""
    require(batch == sorted(batch, key=lambda it: it.when), "a batch is out of order", batch)
    if batch[0].manner == CONSECUTIVE and batch[0].settings.key_concurrency == 1:
        last = {each.message.key: each.when for each in batch if each.message.key}
        for event in history.events:
            if event.lease == batch[0].lease and event not in batch:
                is_skipped = event.when < last.get(event.message.key, event.when)
                require(not is_skipped, "a batch skips a message of its key", event)


@dataclass(eq=False)
class Entry:
    """One message in its key's line. Of two whose places overlap, either may come first."""

    event: Event  # Its latest.
    earliest_place: int
    latest_place: int
    first_due: tuple[int, int] | None = None  # If it was published with a delay: when, and order.
    slot: int | None = None  # Consecutive messages may share one.
    place_in_slot: int = 0  # Their first lease settles the order of those that share it.
    slot_ends_with_lease: bool = False  # It was leased before the limit was set.

    @property
    def status(self):
        return self.event.status

    @property
    def priority(self):
        return self.event.message.priority

    def precedes(self, other):
        if self.priority != other.priority:
            return self.priority > other.priority
        if self.first_due and other.first_due:
            # However late the timers run, a later message with no shorter wait cannot overtake.
            (due_ms, order), (other_due_ms, other_order) = self.first_due, other.first_due
            if (due_ms - other_due_ms) * (order - other_order) >= 0:
                return order < other_order
        return self.latest_place < other.earliest_place


class Lines:
    """The lines of one queue. It follows events, and raises if a lease breaks a rule."""

    def __init__(self):
        self.settings = QueueSettings()
        self.by_key = defaultdict(dict)
        self._numbers = itertools.count(1)
        self._turn = None  # The lease, line and former slot of the latest message to be leased.
        self._slot = None  # Its slot now.
        self._waking = (0, 0)  # The time and place of the latest messages to come due.

    @property
    def limit(self):
        return self.settings.key_concurrency

    @property
    def is_keyed(self):
        return bool(self.limit or self.settings.key_rate or self.settings.fair)

    def entry(self, message):
        return self.by_key[message.key][message]

    def remove(self, message):
        del self.by_key[message.key][message]

    def deliverable(self, key):
        """The entries of a key that its concurrency does not hold back."""
        line = self.by_key[key].values()
        ready = [each for each in line if each.status in ("ready", "suspect")]
        return [each for each in ready if self._has_slot_for(each, line)]

    def follow(self, event):
        if event.kind == "configured":
            self._configure(event.settings)
        elif event.status is None:
            self.remove(event.message)
        elif event.kind in ("published", "dead-lettered", "redriven", "sent back"):
            self._join(event)
        else:
            entry = self.entry(event.message)
            if event.kind == "leased":
                self._lease(entry, event)
            elif event.kind == "woken":
                self._wake(entry, event)
            elif entry.slot_ends_with_lease:
                entry.slot, entry.slot_ends_with_lease = None, False
            entry.event = event

    def _configure(self, settings):
        """Slots begin afresh, or under a lower limit a key's retries would run side by side."""
        limit, was_keyed, self.settings = self.limit, self.is_keyed, settings
        is_raised = limit and self.limit and self.limit > limit
        if (self.limit != limit and not is_raised) or was_keyed != self.is_keyed:
            for line in self.by_key.values():
                for entry in line.values():
                    entry.slot_ends_with_lease = entry.status == "leased"
                    entry.slot = next(self._numbers) if entry.slot_ends_with_lease else None

    def _join(self, event):
        entry = Entry(event, place := next(self._numbers), place)
        if event.kind == "published" and event.due_at_ms:
            entry.first_due = event.due_at_ms, place
        self.by_key[event.message.key][event.message] = entry
        self._waking = (0, 0)

    def _wake(self, entry, event):
        if not self.is_keyed:
            entry.first_due = None
            return
        if self._waking[0] != event.when.wall_ms:
            self._waking = event.when.wall_ms, next(self._numbers)
        if entry.event.kind == "published":
            entry.earliest_place = entry.latest_place = self._waking[1]
        elif entry.event.kind == "sent back":  # It may join the line when sent, or when due.
            entry.latest_place = self._waking[1]

    def _lease(self, entry, event):
        key, had_slot = event.message.key, entry.slot
        line, turn = self.by_key[key].values(), (event.lease, key, entry.priority, had_slot)
        if event.manner == CONSECUTIVE and self.limit and key and turn == self._turn:
            rivals = [each for each in line if each.slot == had_slot]
            rivals = [each for each in rivals if each.priority == entry.priority]
        else:
            require(self._has_slot_for(entry, line), "a key has too many in progress", event)
            rivals, self._slot = self.deliverable(key), had_slot or next(self._numbers)
        if had_slot:  # It needs no free slot, so it need not wait behind those that do.
            rivals = [each for each in rivals if each.slot or each.priority > entry.priority]
        if event.manner == TAKEN:  # It may go out of turn, but takes no other's free slot.
            needs_slot = self.limit and key and not had_slot
            rivals = [each for each in rivals if needs_slot and not each.slot]
        if entry.status != "suspect":
            passed = [
                each.event for each in rivals if each.status == "ready" and each.precedes(entry)
            ]
            require(not passed, "a message overtook another of its key", event, passed)
        if entry.event.kind == "published":  # If it is taken before it is due, it stays in place.
            entry.first_due = None
        if not had_slot:
            entry.place_in_slot = next(self._numbers)
        self._turn, entry.slot = turn, self._slot if self.is_keyed else None

    def _has_slot_for(self, entry, line):
        if not self.limit or entry.event.message.key is None:
            return True
        if entry.slot is None:
            return len({each.slot for each in line} - {None}) < self.limit
        sharing = [each for each in line if each.slot == entry.slot and each is not entry]
        handed_out = ("leased", "claimed")
        return not any(
            each.status in handed_out or each.place_in_slot < entry.place_in_slot
            for each in sharing
        )
