"""The rules of the queues, as a state machine with no I/O, clock or randomness.

A rule (`publishing`, `delivery`, `settling`, `claiming`, `admin`, `timers`) checks a request
against the `State`, and either raises with nothing changed or commits `records`. Only applying a
record changes durable state, so replaying the journal rebuilds it exactly. Records are facts
("positions 5 to 9 return at noon"), not requests, so a later release may change a rule and still
replay an old journal.
"""
