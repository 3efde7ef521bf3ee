"""One shard's part of a state that was not sharded."""

from msgspec.structs import replace

from headrace.core.sharding import stage_registry
from headrace.core.state import State
from headrace.wire.cluster import Placement


def split_for_shard(whole: State, placement: Placement, seed: int) -> State:
    """To be written as a snapshot: it shares its queues with the whole, and has no stages.

    Generations keep their numbers, since dedup ids are salted with them. A dedup id or an outcome
    does not say which queue it is for, so every part gets them all.
    """
    state = State(whole.output, whole.now, seed, whole.defaults, whole.limits, placement)
    state.next_serial, state.next_generation = whole.next_serial, whole.next_generation
    state.dedup_ids, state.outcomes = whole.dedup_ids, whole.outcomes
    staged = {queue for stage in whole.stages.values() for queue in stage.queues.values()}
    for queue in whole.generations.values():
        if placement.holds(queue.name) and queue not in staged:
            state.generations[queue.generation] = queue
            if whole.queues.get(queue.name) is queue:
                state.queues[queue.name] = queue
    for lease in whole.leases.values():
        if placement.holds(lease.queue.name):  # A token must name its shard.
            token = state.new_token()
            state.leases[token] = replace(lease, token=token)
    state.readers = {key: each for key, each in whole.readers.items() if placement.holds(key[0])}
    if placement.shard == stage_registry.SHARD:
        state.writers = whole.writers
    return state
