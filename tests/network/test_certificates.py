"""One TLS stack serves every listener, with any usual certificate, and takes renewed ones."""

import socket
import ssl
import subprocess
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from tests.network.support import (
    PUBLISH,
    Http2,
    events,
    head,
    messages_of,
    next_response,
    port,
    post,
    program,
    publishing,
)
from tests.raw import pack
from tests.support import eventually, free_port

pytestmark = pytest.mark.slow

LISTENERS = ["resp", "http", "grpc", "metrics"]


class Pair(NamedTuple):
    der: bytes
    key: bytes

    @property
    def cert(self):
        return ssl.DER_cert_to_PEM_cert(self.der).encode()

    def write(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "cert.pem").write_bytes(self.cert)
        (folder / "key.pem").write_bytes(self.key)


def self_signed(key=None, version=3):
    key, now = key or ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), timedelta(days=1)
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(name, name, key.public_key(), serial, now - day, now + day)
    made = builder.sign(
        key, None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256()
    )
    der = made.public_bytes(serialization.Encoding.DER) if version == 3 else as_version_1(made, key)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return Pair(der, key.private_bytes(*form, serialization.NoEncryption()))


def as_version_1(certificate, key):
    """The library writes only version 3. Without the field for its version, it is version 1."""

    def tagged(tag, content):
        size = len(content).to_bytes((len(content).bit_length() + 7) // 8)
        return (
            bytes([tag])
            + (size if len(content) < 128 else bytes([128 + len(size)]) + size)
            + content
        )

    signed = tagged(0x30, certificate.tbs_certificate_bytes.partition(b"\xa0\3\2\1\2")[2])
    ecdsa_with_sha256 = bytes.fromhex("300a06082a8648ce3d040302")
    signature = tagged(3, b"\0" + key.sign(signed, ec.ECDSA(hashes.SHA256())))
    der = tagged(0x30, signed + ecdsa_with_sha256 + signature)
    assert x509.load_der_x509_certificate(der).version == x509.Version.v1
    return der


@pytest.fixture
def start(capped):
    def with_files_in(folder):
        metrics_port = free_port()
        files = {"tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem"}
        broker = capped(**files, metrics_addr=f"127.0.0.1:{metrics_port}")
        broker.ports = {name: port(broker, name) for name in LISTENERS[:3]}
        broker.ports["metrics"] = metrics_port
        return broker

    return with_files_in


def shake_hands(broker, listener, protocol=None):
    """It trusts any certificate, since the tests compare the very bytes."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols([protocol or ("h2" if listener == "grpc" else "http/1.1")])
    return context.wrap_socket(socket.create_connection(("127.0.0.1", broker.ports[listener]), 20))


def shown(broker):
    found = set()
    for listener in LISTENERS:
        with shake_hands(broker, listener) as connection:
            found.add(connection.getpeercert(binary_form=True))
    return found


def assert_every_listener_serves(broker, pair):
    assert shown(broker) == {pair.der}
    with shake_hands(broker, "resp") as connection:
        connection.sendall(pack("PUBLISH", "q", "x"))
        assert connection.recv(100) == b"+OK\r\n"
    for listener, request in {
        "http": post("q", b"x"),
        "metrics": head("/metrics", method="GET"),
    }.items():
        with shake_hands(broker, listener) as connection:
            connection.sendall(request)
            assert next_response(connection).status in (200, 201)
    with Http2(shake_hands(broker, "http", "h2")) as http2:
        assert http2.request(messages_of("q"), b"x").succeeded
    with Http2(shake_hands(broker, "grpc")) as http2:
        assert http2.request(PUBLISH, publishing("q", b"x")).succeeded


KINDS = {
    "x509_v1": lambda: self_signed(version=1),
    "p521": lambda: self_signed(ec.generate_private_key(ec.SECP521R1())),
    "ed25519": lambda: self_signed(ed25519.Ed25519PrivateKey.generate()),
    "rsa": lambda: self_signed(rsa.generate_private_key(65537, 2048)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_certificate_works_on_every_listener(start, tmp_path, kind):
    (pair := KINDS[kind]()).write(tmp_path)
    assert_every_listener_serves(broker := start(tmp_path), pair)
    check = [program("grpcurl"), "-insecure", broker.grpc_addr, "grpc.health.v1.Health/Check"]
    assert b'"SERVING"' in subprocess.check_output(check, timeout=60)


def test_renewed_files_are_taken_and_open_connections_stay(start, tmp_path):
    self_signed().write(tmp_path)
    broker = start(tmp_path)
    with shake_hands(broker, "resp") as earlier:
        earlier.sendall(pack("PING"))
        assert earlier.recv(100) == b"+PONG\r\n"
        for kind in ("ed25519", "rsa"):  # A key of another kind must not leave the last one in use.
            (renewed := KINDS[kind]()).write(tmp_path)
            eventually(lambda: shown(broker) == {renewed.der}, 10)
            assert_every_listener_serves(broker, renewed)
        earlier.sendall(pack("PING"))
        assert earlier.recv(100) == b"+PONG\r\n"


def test_so_are_files_behind_a_link_that_moves_as_in_kubernetes(start, tmp_path):
    self_signed().write(tmp_path / "old")
    (renewed := self_signed()).write(tmp_path / "new")
    (tmp_path / "current").symlink_to("old")
    broker = start(tmp_path / "current")
    (tmp_path / "next").symlink_to("new")
    (tmp_path / "next").replace(tmp_path / "current")
    eventually(lambda: shown(broker) == {renewed.der}, 10)
    assert_every_listener_serves(broker, renewed)


@pytest.mark.parametrize("fault", ["half_written", "the_old_key", "no_key"])
def test_a_bad_renewal_is_logged_and_the_old_certificate_stays(start, tmp_path, fault):
    (old := self_signed()).write(tmp_path)
    broker, renewed = start(tmp_path), self_signed()
    if fault == "no_key":
        (tmp_path / "key.pem").unlink()
    else:
        (tmp_path / "cert.pem").write_bytes(
            renewed.cert[: 200 if fault == "half_written" else None]
        )
    name = "key.pem" if fault == "no_key" else "cert.pem"
    eventually(lambda: any(name in line for line in events(broker, "warning")), 10)
    assert_every_listener_serves(broker, old)

    renewed.write(tmp_path)
    eventually(lambda: shown(broker) == {renewed.der}, 10)
