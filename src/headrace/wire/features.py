"""Feature levels, which let brokers of different releases share a cluster and its data.

Level 1 is what the first release has. Whatever an older broker would ignore or fail on is a feature
with a higher level. A broker's level is the highest that it knows, and a cluster's is the least
among its brokers. A feature is refused until the cluster has its level.

Stored data has a version, which is the highest level among the stored features that have been used
on it. A broker refuses data of a newer version than it knows, so a rollback works until the first
such use, and fails at the start afterwards.

A setting or a publish option gets its level in its row of `wire.options`. Any other feature is
listed here, and the code that acts on it first passes it to `Broker.use_features`.
"""

from typing import NamedTuple


class Feature(NamedTuple):
    name: str  # As a refusal names it to the user.
    level: int
    is_stored: bool  # It puts something in the journal that a broker of a lower level cannot read.


SHARED_SUBSCRIBERS = Feature("HR.SHARED", 2, is_stored=False)

_FEATURES = [SHARED_SUBSCRIBERS]

BASE_LEVEL = 1
LEVEL = max(each.level for each in _FEATURES)
NEWEST_STORED_VERSION = max([BASE_LEVEL, *(each.level for each in _FEATURES if each.is_stored)])
