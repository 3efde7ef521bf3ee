"""Bodies to typed columns, on the executors.

Spark's own parsers are not used: they pass trailing junk and repeated keys, round long decimals,
and read `2010` or `08:26` as timestamps. Here a value is read exactly, or refused with a reason.
"""
