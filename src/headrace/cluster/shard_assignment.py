"""Who should own which shard. Every broker works this out, and all get the same answer."""

from collections import Counter
from collections.abc import Collection, Sequence


def assign_shards(owners: Sequence[str | None], brokers: Collection[str]) -> list[str | None]:
    """As even as can be, with the fewest moves."""
    if not brokers:
        return [None] * len(owners)
    held = Counter(owners)
    share, spare = divmod(len(owners), len(brokers))
    ranked = sorted(brokers, key=lambda id: (-held[id], id))
    room = Counter({id: share + (rank < spare) for rank, id in enumerate(ranked)})
    kept: list[str | None] = []
    for owner in owners:
        if owner and room[owner]:
            room[owner] -= 1
            kept.append(owner)
        else:
            kept.append(None)
    vacancies = iter(sorted(room.elements()))
    return [owner or next(vacancies) for owner in kept]
