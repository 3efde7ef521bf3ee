"""Every HTTP route and gRPC service that a broker has. All are always on."""

from headrace.broker.broker import Broker
from headrace.protocols.compat.messager import service as messager_service
from headrace.protocols.compat.miniqueue import routes as miniqueue
from headrace.protocols.compat.vfmp import routes as vfmp
from headrace.protocols.compat.vfmp import service as vfmp_service
from headrace.protocols.http import health, metrics
from headrace.protocols.http.routing import Route
from headrace.protocols.rest import api

SERVICES = [vfmp_service.SERVICE, messager_service.SERVICE]


def routes(broker: Broker, fsmq: list[Route]) -> list[Route]:
    """FSMQ's come first, since their prefix may be anything."""
    return [*fsmq, *api.ROUTES, *vfmp.ROUTES, *miniqueue.ROUTES, *monitoring_routes(broker)]


def monitoring_routes(broker: Broker) -> list[Route]:
    return [*health.routes(broker), *metrics.ROUTES]
