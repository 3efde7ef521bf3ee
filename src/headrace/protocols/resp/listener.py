"""Giving each client of a RESP port its `Connection`."""

from itertools import count

from headrace.broker.grants import Grants
from headrace.broker.node import Node
from headrace.errors import HeadraceError
from headrace.protocols.network.client_socket import ClientSocket
from headrace.protocols.resp import replies
from headrace.protocols.resp.call import ClientInfo, ListenerOptions
from headrace.protocols.resp.connection import Connection

_ids = count(1)


def connect(
    broker: Node, options: ListenerOptions, grants: Grants | None, socket: ClientSocket
) -> Connection | None:
    """If the broker takes no more sessions, the client is told so and gets none."""
    address, local_address = ":".join(socket.peer), ":".join(socket.local)
    client = ClientInfo(next(_ids), address, local_address, broker.scheduler.now_ms())
    try:
        broker.admission.admit_stranger()
        return Connection(broker, socket, client, options, grants)
    except HeadraceError as refusal:
        socket.write(replies.error(refusal))
        socket.end()
        return None
