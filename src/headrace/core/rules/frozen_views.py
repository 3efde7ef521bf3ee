"""A frozen view is a whole queue as it was at one instant, to be read in slices.

The queue moves on meanwhile. The view shares the queue's pages until they change, and keeps their
content from being compacted away. Views are not journalled, so a restart ends them.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from headrace.core.entities import FrozenView
from headrace.core.index.run import Run, one_reply
from headrace.core.rules import queue_admin
from headrace.core.state import State
from headrace.errors import NotFound

MAX_VIEWS = 256  # Beyond this, the one that has been idle longest goes.
IDLE_MS = 3_600_000
IDLE_WHEN_SPACE_IS_WANTED_MS = 60_000


def open_view(state: State, name: str) -> dict[str, int]:
    pages = [page.freeze() for page in queue_admin.queue_or_blank(state, name).index.pages]
    offsets = list(accumulate((page.live for page in pages), initial=0))
    token = state.new_token()
    if pages:
        if len(state.frozen_views) == MAX_VIEWS:
            close(
                state,
                min(
                    state.frozen_views,
                    key=lambda each: state.frozen_views[each].used_at_monotonic_ms,
                ),
            )
        state.frozen_views[token] = FrozenView(name, pages, offsets, state.now.monotonic_ms)
    return {"token": token, "count": offsets[-1]}


def read(state: State, token: int, skip: int, count: int) -> tuple[str, list[Run]]:
    """Messages by their place in the view, oldest first: perhaps fewer than asked."""
    view = state.frozen_views.get(token)
    if view is None:
        raise NotFound(
            "this look at the queue has lapsed, because it lay idle or the broker restarted; "
            "load the queue again"
        )
    view.used_at_monotonic_ms = state.now.monotonic_ms
    return view.queue_name, one_reply(_runs(view, skip, skip + count))


def close(state: State, token: int) -> None:
    state.frozen_views.pop(token, None)


def expire(state: State, space_is_wanted: bool) -> None:
    oldest_ms = state.now.monotonic_ms - (
        IDLE_WHEN_SPACE_IS_WANTED_MS if space_is_wanted else IDLE_MS
    )
    for token, view in list(state.frozen_views.items()):
        if view.used_at_monotonic_ms < oldest_ms:
            close(state, token)


def _runs(view: FrozenView, start: int, stop: int) -> Iterator[Run]:
    first_page = bisect_right(view.offsets, start) - 1
    place = view.offsets[first_page]
    for number in range(first_page, len(view.pages)):
        for run in view.pages[number].live_runs():
            if place >= stop:
                return
            if place + len(run) > start:
                yield run.cut(max(0, start - place), stop - place)
            place += len(run)
