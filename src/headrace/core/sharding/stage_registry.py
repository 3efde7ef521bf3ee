"""Rules for a cluster's registry of stages, which one shard keeps for all.

A stage has a part on each shard that it writes to, and is registered before it has any. Committing
stages takes one record here, the decision. Any broker may then publish the parts, and afterwards
unregister the stages. A part is dropped only if its stage is not registered, and a decided stage is
never aborted and never expires. So a commit that has reached one shard will reach them all.
"""

from headrace.core import records
from headrace.core.entities import StageEntry
from headrace.core.rules import staging
from headrace.core.rules.planning import committing
from headrace.core.state import State
from headrace.errors import InvalidArgument, LimitReached
from headrace.wire.names import check_name

SHARD = 0  # The one that keeps it. Stored data relies on this.

StageShards = dict[str, list[int]]
"""The shards that have parts of some stages, by token."""


def register_stage(state: State, token: str, queue: str, shards: list[int], count: int) -> None:
    check_name(token, "a stage's token")
    entry = state.stage_entries.get(token)
    if entry is None and len(state.stage_entries) >= state.limits.max_queues:
        raise LimitReached("the cluster has as many stages as its max_queues allows")
    if entry and entry.decided:
        raise InvalidArgument(f"the stage {token!r} is being committed; use another token")
    entry = entry or StageEntry([], [], 0, 0)
    queues, shards = sorted({*entry.queues, queue}), sorted({*entry.shards, *shards})
    revised = StageEntry(queues, shards, entry.messages + count, state.now.wall_ms)
    with committing:
        state.commit(records.StageListed(token, revised))


def undecided(state: State, tokens: list[str]) -> StageShards:
    listed = {token: state.stage_entries[token] for token in tokens if token in state.stage_entries}
    return {token: each.shards for token, each in listed.items() if not each.decided}


def decided(state: State) -> StageShards:
    """In the order in which they are to be published."""
    return {token: each.shards for token, each in state.stage_entries.items() if each.decided}


def decide(state: State, tokens: list[str], writer: str, number: int) -> int | None:
    """As `staging.commit`, but it only settles that the stages will be published."""
    tokens = list(dict.fromkeys(tokens))
    if staging.is_repeat(state, writer, number):
        unlist(state, list(undecided(state, tokens)))
        return None
    staging.check_present(tokens, state.stage_entries)
    with committing:
        state.commit(records.StagesDecided(tokens))
        if writer:
            state.commit(records.WriterAdvanced(writer, number))
    return sum(state.stage_entries[token].messages for token in tokens)


def abort(state: State, prefix: str) -> StageShards:
    check_name(prefix, "a prefix of tokens")
    aborted = undecided(state, tokens_like(state, prefix))
    unlist(state, list(aborted))
    return aborted


def expire(state: State) -> None:
    oldest_ms = state.now.wall_ms - staging.ABANDONED_MS
    idle = [token for token, each in state.stage_entries.items() if each.touched_at_ms < oldest_ms]
    unlist(state, list(undecided(state, idle)))


def unlist(state: State, tokens: list[str]) -> None:
    if listed := [token for token in tokens if token in state.stage_entries]:
        with committing:
            state.commit(records.StagesUnlisted(listed))


def tokens_like(state: State, prefix: str) -> list[str]:
    return [token for token in state.stage_entries if token.startswith(prefix)]


def destinations(state: State, tokens: list[str]) -> set[str]:
    listed = filter(None, map(state.stage_entries.get, tokens))
    return {name for each in listed for name in each.queues}
