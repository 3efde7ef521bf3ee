"""Putting each protocol on its port."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from headrace.broker.node import Node
from headrace.protocols import registry
from headrace.protocols.grpc import server as rpc
from headrace.protocols.http import server as http
from headrace.protocols.http.gateway import Gateway
from headrace.protocols.http.routing import Route
from headrace.protocols.resp import listener as resp
from headrace.protocols.resp.call import ListenerOptions
from headrace.protocols.rest.typed_route import refuse
from headrace.server.config import Config, Listener
from headrace.server.sockets import Sockets, address_of, is_loopback

_LOGGED_AS: dict[Listener, tuple[str, str]] = {
    "resp": ("url", "headrace"),
    "http": ("http_url", "http"),
    "metrics": ("metrics_url", "http"),
}


class Listeners:
    """Starts the HTTP, RESP and gRPC servers on the claimed sockets, and stops them."""

    def __init__(self, broker: Node, config: Config, sockets: Sockets) -> None:
        self._broker = broker
        self._config = config
        self._sockets = sockets
        self._addresses = {name: address_of(each) for name, each in sockets.items()}
        self._stops: list[Callable[[], Awaitable[None]]] = []
        self._grpc: rpc.Server | None = None

    def locations(self) -> dict[str, str]:
        found = {
            field: f"{scheme}{'s' if self._config.tls(name) else ''}://{self._addresses[name]}"
            for name, (field, scheme) in _LOGGED_AS.items()
            if name in self._addresses
        }
        return found | ({"grpc_addr": str(self._addresses["grpc"])} if self._grpc else {})

    def ports(self) -> set[int]:
        return {address.port for address in self._addresses.values()}

    @asynccontextmanager
    async def http(self, fsmq: list[Route]) -> AsyncIterator[None]:
        """These start before the recovery, so that health checks are answered during it."""
        broker, config = self._broker, self._config
        routes: dict[Listener, list[Route]] = {
            "http": registry.routes(broker, fsmq),
            "metrics": registry.monitoring_routes(broker),
        }
        async with AsyncExitStack() as stack:
            for name in routes.keys() & self._sockets.keys():
                gateway = Gateway(
                    broker, routes[name], refuse, config.read_timeout, self._hosts(name)
                )
                limits = config.max_connections, config.read_timeout
                serving = http.serving(gateway, self._sockets[name], config.tls(name), *limits)
                self._stops.append(await stack.enter_async_context(serving))
            yield

    @asynccontextmanager
    async def others(self, pong: str) -> AsyncIterator[None]:
        """All listeners end with this block, while the broker can still sync their last replies."""
        broker, config = self._broker, self._config
        async with AsyncExitStack() as stack:
            if listening := self._sockets.get("resp"):
                tls = config.tls("resp")
                options = ListenerOptions(config.read_timeout, pong, config.busy_poll)
                serving = resp.serving(broker, listening, options, tls.context() if tls else None)
                await stack.enter_async_context(serving)
            stack.push_async_callback(self._stop)
            if listening := self._sockets.get("grpc"):
                listening.close()  # gRPC takes no socket, so this one has only held the port.
                self._grpc = rpc.Server(broker, registry.SERVICES, config.read_timeout)
                self._stops.append(self._grpc.stop)
                await self._grpc.start(self._addresses["grpc"], config.tls("grpc"))
            yield
            await broker.interrupt_sessions()

    async def announce_shutdown(self) -> None:
        if self._grpc:
            await self._grpc.announce_shutdown()

    async def _stop(self) -> None:
        self._broker.closing = True
        await asyncio.gather(*(stop() for stop in self._stops))

    def _hosts(self, name: Listener) -> set[str] | None:
        """A broker on a network has names that it cannot know, and a certificate names its own."""
        hosts = {each.lower() for each in self._config.allowed_hosts}
        private = is_loopback(self._addresses[name].host) and not self._config.tls(name)
        return hosts if hosts or private else None
