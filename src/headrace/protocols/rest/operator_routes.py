"""Routes for finding out what is wrong, putting it right, and running a load test.

The dashboard is made of them. A broker runs one load test at a time, and remembers the last.
"""

from headrace.broker.grants import Right
from headrace.broker.node import Node
from headrace.load_test_messages import LoadPlan
from headrace.protocols.http.request import HttpRequest
from headrace.protocols.load_test import LoadTest
from headrace.protocols.rest import schemas
from headrace.protocols.rest.schemas import Affected, from_view
from headrace.protocols.rest.typed_route import TypedRoutes
from headrace.version import VERSION
from headrace.wire.ids import format_ids
from headrace.wire.units import parse_count

operation = TypedRoutes()


@operation("GET", "/broker")
async def broker(request: HttpRequest) -> schemas.BrokerInfo:
    """Show the broker's version and use of its disk, and who is calling."""
    grants = request.session.identity.grants()
    caller = {"key": grants.name, "admin": grants.allow_everywhere(Right.ADMIN)}
    vitals = await request.session.vitals()
    return from_view(schemas.BrokerInfo, vitals, version=VERSION, **caller)


@operation("GET", "/cluster")
async def cluster(request: HttpRequest) -> schemas.Cluster:
    """List a cluster's brokers and shards. It answers even while the database does not."""
    return schemas.Cluster.of(request.session.cluster())


@operation("GET", "/overview")
async def overview(request: HttpRequest, query: schemas.OverviewOptions) -> schemas.Overview:
    """Add up all queues, and list a page of them in some order."""
    page = query.sort, query.skip, query.limit, query.match
    found = await request.session.overview(*page, folded=True)
    rows = [from_view(schemas.OverviewRow, row) for row in found.rows]
    return schemas.Overview(from_view(schemas.Totals, found.totals), found.matching, rows)


@operation("GET", "/queues/{queue}/status")
async def status(request: HttpRequest, queue: str) -> schemas.Status:
    """Say why a queue is growing, and when it will be empty."""
    return from_view(schemas.Status, await request.session.status(queue))


@operation("DELETE", "/queues/{queue}/consumers/{consumer}")
async def disconnect(request: HttpRequest, queue: str, consumer: str) -> None:
    """End a subscriber's connection. What it holds is redelivered, with no attempt spent."""
    await request.session.disconnect(queue, consumer)


@operation("GET", "/queues/{queue}/dead-letters")
async def dead_letters(
    request: HttpRequest, queue: str, query: schemas.DeadLetterOptions
) -> schemas.DeadLetters:
    """Group a page of a queue's dead letters by why they died."""
    cursor = parse_count(query.cursor, "the cursor")
    page, cursor = await request.session.dead_letter_groups(queue, cursor, query.limit)
    groups = [schemas.DeadLetterGroup(*why, format_ids(ids)) for why, ids in page]
    return schemas.DeadLetters(groups, str(cursor) if cursor else None)


@operation("POST", "/queues/{queue}/discard")
async def discard(request: HttpRequest, queue: str, body: schemas.Discard) -> Affected:
    """Purge these waiting messages: all of them, or none."""
    return Affected(await request.session.discard(queue, body.ids))


def load_test_operations(broker: Node) -> TypedRoutes:
    operation = TypedRoutes()
    latest: LoadTest | None = None

    @operation("GET", "/load-test")
    async def load_test(request: HttpRequest) -> schemas.LoadTest:
        """Show the load test that is running, or else the last one."""
        _require_admin(request)
        return _show(latest)

    @operation("PUT", "/load-test")
    async def plan_load_test(request: HttpRequest, body: LoadPlan) -> schemas.LoadTest:
        """Start a load test on a scratch queue, or change the clients of the running one."""
        nonlocal latest
        _require_admin(request)
        if latest and latest.running:
            latest.follow(body)
        else:
            latest = LoadTest(broker, body)
        return _show(latest)

    @operation("DELETE", "/load-test")
    async def stop_load_test(request: HttpRequest) -> schemas.LoadTest:
        """Stop the load test, and delete its queue."""
        _require_admin(request)
        if latest:
            await latest.stop()
        return _show(latest)

    return operation


def _require_admin(request: HttpRequest) -> None:
    request.session.identity.grants().require_everywhere(Right.ADMIN)


def _show(test: LoadTest | None) -> schemas.LoadTest:
    if test is None:
        return schemas.LoadTest(False, 0, None, None, [], [], None)
    progress = test.samples, test.clients, test.problem
    return schemas.LoadTest(test.running, test.remaining_seconds, test.queue, test.plan, *progress)
