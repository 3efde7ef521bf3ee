"""Servers that store nothing, on bare parsers or grpcio. Usage: resp|http|grpc PORT"""

import asyncio
import sys
from contextlib import contextmanager

import grpc
import hiredis
import httptools
import uvloop

from bench.processes import HOST, free_port, running
from bench.workload import BODY
from headrace.protocols.compat.messager import messager_pb2 as pb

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


class SaysCreated(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport, self._parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_message_complete(self):
        head = b"HTTP/1.1 201 Created\r\ncontent-length: %d\r\n\r\n" % len(ID)
        self._transport.write(head + ID.encode())


async def serve_http(port):
    await (await asyncio.get_running_loop().create_server(SaysCreated, HOST, port)).serve_forever()


async def serve_grpc(port):
    async def subscribe(requests, context):
        """The prefetch at first, and then one for each ack."""
        event = pb.SubscribeEvent(message=pb.Message(id=ID, queue="q", payload=BODY))
        async for said in requests:
            for _ in range(said.subscribe.prefetch_limit or 1):
                await context.write(event)

    handlers = {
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
