"""Decoding message bodies into typed columns, on the executors.

`decoder` does it a batch at a time. `bodies` parses each body into plain values, and `converters`
fits each value to its column's type, with `times` for dates and timestamps. `inference` proposes a
schema when the user has given none.

Spark's own parsers are not used: they pass trailing junk and repeated keys, round long decimals,
and read `2010` or `08:26` as timestamps. Here a value is read exactly, or refused with a reason.
"""
