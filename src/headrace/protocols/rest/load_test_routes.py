"""Routes that run a load test. A broker runs one at a time, and remembers the last."""

from headrace.broker.grants import Right
from headrace.protocols.hosts import AnyBroker
from headrace.protocols.http.request import HttpRequest
from headrace.protocols.load_test import LoadTest
from headrace.protocols.rest import operator_shapes as shapes
from headrace.protocols.rest.typed_route import Operations
from headrace.wire.load_test import LoadPlan


def operations(broker: AnyBroker) -> Operations:
    operation = Operations()
    latest: LoadTest | None = None

    @operation("GET", "/load-test")
    async def load_test(exchange: HttpRequest) -> shapes.LoadTest:
        """Show the load test that is running, or else the last one."""
        _require_admin(exchange)
        return _show(latest)

    @operation("PUT", "/load-test")
    async def plan_load_test(exchange: HttpRequest, body: LoadPlan) -> shapes.LoadTest:
        """Start a load test on a scratch queue, or change the clients of the running one."""
        nonlocal latest
        _require_admin(exchange)
        if latest and latest.running:
            latest.follow(body)
        else:
            latest = LoadTest(broker, body)
        return _show(latest)

    @operation("DELETE", "/load-test")
    async def stop_load_test(exchange: HttpRequest) -> shapes.LoadTest:
        """Stop the load test, and delete its queue."""
        _require_admin(exchange)
        if latest:
            await latest.stop()
        return _show(latest)

    return operation


def _require_admin(exchange: HttpRequest) -> None:
    exchange.session.grants().require_everywhere(Right.ADMIN)


def _show(test: LoadTest | None) -> shapes.LoadTest:
    if test is None:
        return shapes.LoadTest(False, 0, None, None, [], [], None)
    progress = test.samples, test.clients, test.problem
    return shapes.LoadTest(test.running, test.remaining_seconds, test.queue, test.plan, *progress)
