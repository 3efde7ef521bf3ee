"""Servers that store nothing, on the broker's own transports. Usage: resp|http|grpc PORT"""

import asyncio
import socket
import sys
from contextlib import contextmanager

import grpc
import hiredis
import uvloop

from bench.processes import HOST, free_port, running
from bench.workload import BODY
from headrace.protocols.compat.messager import messager_pb2 as pb
from headrace.protocols.http import server as http

ID = "000000000001-000000000001"


@contextmanager
def start(transport):
    port = free_port()
    with running(sys.executable, "-m", __name__, transport, port, port=port):
        yield port


class SaysOk(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport, self._reader = transport, hiredis.Reader()

    def data_received(self, data):
        self._reader.feed(data)
        self._transport.write(b"+OK\r\n" * len(list(iter(self._reader.gets, False))))


async def serve_resp(port):
    await (await asyncio.get_running_loop().create_server(SaysOk, HOST, port)).serve_forever()


async def serve_http(port):
    async def created(scope, receive, send):
        await receive()
        await send({"type": "http.response.start", "status": 201, "headers": []})
        await send({"type": "http.response.body", "body": ID.encode()})

    async with http.serving(created, socket.create_server((HOST, port)), None, 10_000, 10_000):
        await asyncio.Future()


async def serve_grpc(port):
    async def publish(request, context):
        return pb.PublishResponse(message_id=ID)

    async def subscribe(requests, context):
        """The prefetch at first, and then one for each ack."""
        event = pb.SubscribeEvent(message=pb.Message(id=ID, queue="q", payload=BODY))
        async for said in requests:
            for _ in range(said.subscribe.prefetch_limit or 1):
                await context.write(event)

    handlers = {
        "Publish": grpc.unary_unary_rpc_method_handler(
            publish, pb.PublishRequest.FromString, pb.PublishResponse.SerializeToString
        ),
        "Subscribe": grpc.stream_stream_rpc_method_handler(
            subscribe, pb.ConsumerMessage.FromString, pb.SubscribeEvent.SerializeToString
        ),
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("broker.Broker", handlers)]
    )
    server.add_insecure_port(f"{HOST}:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    servers = {"resp": serve_resp, "http": serve_http, "grpc": serve_grpc}
    uvloop.run(servers[sys.argv[1]](int(sys.argv[2])))
