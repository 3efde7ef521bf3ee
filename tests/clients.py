"""The four brokers' clients, on stock libraries: grpcio, h2, httpx and http.client."""

import json
import queue
import socket
from http.client import HTTPResponse
from urllib.parse import urlencode, urlsplit

import grpc
import h2.connection
import h2.events
import httpx
from google.protobuf.message_factory import GetMessageClass

from headrace.protocols.compat.messager import messager_pb2 as messager
from headrace.protocols.compat.vfmp import vfmp_pb2 as vfmp

METHODS = {
    method.name: method
    for module in (messager, vfmp)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def with_key(url, key):
    return url.replace("://", f"://{key}@")


def web(broker, key=None, **options):
    options = {"timeout": 30, "trust_env": False, "verify": False, **options}
    return httpx.Client(base_url=broker.http_url, headers=bearer(key), **options)


def http_socket(broker):
    return socket.create_connection(("127.0.0.1", urlsplit(broker.http_url).port), timeout=30)


class Rpc:
    def __init__(self, broker, key=None, credentials=None):
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        self.channel = (
            grpc.secure_channel(broker.grpc_addr, credentials, options)
            if credentials
            else grpc.insecure_channel(broker.grpc_addr, options)
        )
        self.options = {"metadata": list(bearer(key).items()), "timeout": 60}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def stub(self, name):
        method = METHODS[name]
        shape = [
            "stream" if streaming else "unary"
            for streaming in (method.client_streaming, method.server_streaming)
        ]
        return getattr(self.channel, "_".join(shape))(
            f"/{method.containing_service.full_name}/{name}",
            lambda request: request.SerializeToString(),
            GetMessageClass(method.output_type).FromString,
        )

    def __call__(self, name, **fields):
        return self.stub(name)(GetMessageClass(METHODS[name].input_type)(**fields), **self.options)

    def consume(self, topic, count=100):
        return list(self("Consume", topic=topic, max_messages=count))

    def subscribe(self, queue, prefetch=1):
        stream = MessagerStream(self)
        stream.send(subscribe={"queue": queue, "prefetch_limit": prefetch})
        return stream


class MessagerStream:
    def __init__(self, rpc):
        self._outbox = queue.Queue()
        self.call = rpc.stub("Subscribe")(iter(self._outbox.get, None), **rpc.options)
        self.call.add_done_callback(lambda _: self.finish())

    def send(self, **fields):
        self._outbox.put(messager.ConsumerMessage(**fields))

    def settle(self, id, outcome="ACK"):
        self.send(ack={"message_id": id, "outcome": outcome})

    def finish(self):
        self._outbox.put(None)

    def next(self):
        return next(self.call).message


class _Duplex:
    """A miniqueue subscriber."""

    def say(self, command):
        self.send(json.dumps(command).encode())
        return self.read()

    def read(self):
        """The next reply, or None at the end of the stream."""
        line = self.read_line()
        return json.loads(line) if line else None


class ChunkedDuplex(_Duplex):
    def __init__(self, connection, path, key=None):
        self._socket = connection
        headers = {"host": "localhost", "transfer-encoding": "chunked", **bearer(key)}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection.sendall(f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode())
        self._response = HTTPResponse(connection)
        self._response.begin()
        self.status = self._response.status
        self.read_line = self._response.readline

    def send(self, data):
        self._socket.sendall(b"%x\r\n%s\r\n" % (len(data), data))

    def finish(self):
        self.send(b"")

    def close(self):
        self._response.close()
        self._socket.close()


class H2Duplex(_Duplex):
    def __init__(self, connection, path, key=None):
        self._socket = connection
        self._h2 = h2.connection.H2Connection()
        self._received, self._ended, self.status = b"", False, None
        self._h2.initiate_connection()
        head = {":method": "POST", ":path": path, ":scheme": "http", ":authority": "localhost"}
        self._h2.send_headers(1, [*head.items(), *bearer(key).items()])
        self._flush()
        while self.status is None:
            self._receive()

    def send(self, data):
        self._h2.send_data(1, data)
        self._flush()

    def finish(self):
        self._h2.end_stream(1)
        self._flush()

    def reset(self):
        self._h2.reset_stream(1, error_code=8)
        self._flush()

    def close(self):
        self._socket.close()

    def read_line(self):
        while b"\n" not in self._received and not self._ended:
            self._receive()
        line, _, self._received = self._received.partition(b"\n")
        return line

    def _flush(self):
        self._socket.sendall(self._h2.data_to_send())

    def _receive(self):
        if not (data := self._socket.recv(2**16)):
            raise EOFError
        for event in self._h2.receive_data(data):
            if isinstance(event, h2.events.ResponseReceived):
                self.status = int(dict(event.headers)[b":status"])
            elif isinstance(event, h2.events.DataReceived):
                self._received += event.data
                self._h2.acknowledge_received_data(event.flow_controlled_length, 1)
            elif isinstance(event, h2.events.StreamEnded):
                self._ended = True
        self._flush()


class FsmqClient:
    """Gets a token for each request."""

    def __init__(self, http, key, prefix=""):
        self._http, self._key, self._prefix = http, key, prefix

    def token(self):
        reply = self._http.post(f"{self._prefix}/token/get", data={"token": self._key})
        return reply.raise_for_status().text.removesuffix("\n")

    def post(self, action, **fields):
        return self._http.post(
            f"{self._prefix}/queue/{action}",
            content=urlencode({"token": self.token(), **fields}),  # httpx would garble bytes.
            headers={"content-type": "application/x-www-form-urlencoded"},
        )

    def __call__(self, action, **fields):
        reply = self.post(action, **fields)
        return reply.status_code, reply.text
