"""Claiming the broker's ports, and the rule on who may be able to reach them."""

import errno
import ipaddress
import socket
from contextlib import ExitStack
from typing import get_args

import structlog

from headrace.errors import InvalidArgument
from headrace.server.config import Config, Listener
from headrace.wire.address import DEFAULT_HOST, Address, keep_alive

log = structlog.get_logger()

Sockets = dict[Listener, socket.socket]


class _Taken(InvalidArgument):
    """Another process is listening on the address."""


def claim(config: Config, has_keys: bool, replacing: bool, stack: ExitStack) -> Sockets:
    """A broker that is `replacing` another can do without ports which that one never needed."""
    sockets: Sockets = {}
    chosen = {name for name in get_args(Listener) if f"{name}_addr" in config.model_fields_set}
    for name in sorted(get_args(Listener), key=lambda name: name not in chosen):
        if (address := getattr(config, f"{name}_addr")) is None:
            continue
        tls = config.tls(name)
        may_be_open = has_keys or config.allow_anonymous or bool(tls and tls.client_ca)
        try:
            sockets[name] = stack.enter_context(bind(name, address, may_be_open))
        except _Taken:
            if name in chosen or not replacing:
                raise
            log.warning("going without a listener whose port is taken", setting=f"{name}_addr")
            continue
        if not (address.host or may_be_open):
            log.warning(
                "listening on loopback only; every interface takes keys or --allow-anonymous",
                address=str(address_of(sockets[name])),
            )
    if not sockets.keys() - {"metrics"}:
        raise InvalidArgument("resp_addr, http_addr and grpc_addr are all off; turn one on")
    return sockets


def address_of(listening: socket.socket) -> Address:
    return Address(*listening.getsockname()[:2])


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def bind(name: str, address: Address, may_be_open: bool) -> socket.socket:
    flag = f"--{name}-addr"
    if not address.host:
        everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        address = address._replace(host=everywhere if may_be_open else DEFAULT_HOST)
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        family, *_, resolved = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (may_be_open or is_loopback(str(resolved[0]))):
            raise InvalidArgument(
                f"anyone who can reach {address} could read and purge every queue; make a key "
                "with `headrace keys add`, or pass --allow-anonymous on a network that you trust"
            )
        listening = socket.create_server(
            resolved, family=family, dualstack_ipv6=resolved[0] == "::"
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise _Taken(
                f"{address} is already in use; stop what listens there, or choose another "
                f"address, or off, with {flag}"
            ) from None
        raise InvalidArgument(
            f"cannot listen on {address}: {error.strerror}; choose another with {flag}"
        ) from None
    keep_alive(listening)
    return listening
