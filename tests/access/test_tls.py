"""TLS and mutual TLS on all three listeners."""

import asyncio
import ssl
from contextlib import closing
from types import SimpleNamespace

import grpc
import httpx
import pytest
import redis
import trustme

import headrace
from headrace.testing import Broker
from tests.clients import H2Duplex, Rpc, http_socket, web
from tests.support import FREE_PORTS, bodies, fail, port_of


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, ca = tmp_path_factory.mktemp("pem files"), trustme.CA()
    blobs = {"ca": ca.cert_pem}
    for name, issuer in (("server", ca), ("client", ca), ("stranger", trustme.CA())):
        issued = issuer.issue_cert("127.0.0.1")
        blobs |= {name: issued.cert_chain_pems[0], f"{name}_key": issued.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return SimpleNamespace(**{name: folder / name for name in blobs})


@pytest.fixture(scope="module")
def plain_tls(pem):
    with Broker(tls_cert=pem.server, tls_key=pem.server_key) as running:
        yield running


@pytest.fixture(scope="module")
def mutual_tls(pem):
    with Broker(tls_cert=pem.server, tls_key=pem.server_key, tls_client_ca=pem.ca) as running:
        yield running


def trusting(ca, *pair):
    context = ssl.create_default_context(cafile=ca)
    if pair:
        context.load_cert_chain(*pair)
    return context


def url_of(broker, ca, *pair):
    named = zip(("ca", "cert", "cert_key"), (ca, *pair), strict=False)
    return f"{broker.url}?" + "&".join(f"{name}={path}" for name, path in named)


def by_sdk(broker, queue, *files):
    with headrace.connect(url_of(broker, *files)) as client:
        client.publish(queue, "x")


def by_redis(broker, queue, ca, *pair):
    options = dict(zip(("ssl_certfile", "ssl_keyfile"), pair, strict=False))
    options |= {"ssl": True, "ssl_ca_certs": ca, "retry": None}
    with redis.Redis("127.0.0.1", port_of(broker), **options) as client:
        client.execute_command("PUBLISH", queue, "x")


def by_http(broker, queue, *files, http2=False):
    with web(broker, verify=trusting(*files), http2=http2) as http:
        reply = http.post(f"/publish/{queue}", content="x")
    assert reply.http_version == ("HTTP/2" if http2 else "HTTP/1.1")


def by_http2(broker, queue, *files):
    by_http(broker, queue, *files, http2=True)


def by_grpc(broker, queue, ca, *pair):
    blobs = [path.read_bytes() for path in (ca, *reversed(pair))]
    with Rpc(broker, credentials=grpc.ssl_channel_credentials(*blobs)) as rpc:
        rpc("Publish", queue=queue, payload=b"x")


WAYS = [by_sdk, by_redis, by_http, by_http2, by_grpc]
REFUSALS = (
    headrace.Unavailable,
    redis.ConnectionError,
    httpx.TransportError,
    grpc.RpcError,
    OSError,
)


@pytest.mark.parametrize("publish", WAYS)
def test_tls(plain_tls, pem, queue, publish):
    publish(plain_tls, queue, pem.ca)
    with headrace.connect(url_of(plain_tls, pem.ca)) as client:
        assert next(client.subscribe(queue)).body == b"x"


@pytest.mark.parametrize("publish", WAYS)
def test_mutual_tls_takes_only_the_authoritys_certificates(mutual_tls, pem, queue, publish):
    for pair in ((), (pem.stranger, pem.stranger_key)):
        with pytest.raises(REFUSALS):
            publish(mutual_tls, queue, pem.ca, *pair)
    publish(mutual_tls, queue, *(files := (pem.ca, pem.client, pem.client_key)))
    with headrace.connect(url_of(mutual_tls, *files)) as client:
        assert bodies(client.receive(queue, 9)) == [b"x"]


def test_large_messages_with_both_clients(plain_tls, pem, queue):
    url, body = url_of(plain_tls, pem.ca), bytes(range(256)) * 40_000

    async def echo():
        async with headrace.connect_async(url) as client:
            await client.publish(queue, (await client.receive(queue))[0].body)

    with headrace.connect(url) as client:
        client.publish(queue, body)
        asyncio.run(echo())
        assert bodies(client.receive(queue)) == [body]


def test_miniqueues_certificate_is_for_http_and_streams_are_duplex(serve, pem, dial):
    served = serve("--compat", "miniqueue", "-cert", pem.server, "-key", pem.server_key)
    assert [dial(served)(f"PUBLISH q {body}") for body in "ab"] == ["OK"] * 2
    (context := trusting(pem.ca)).set_alpn_protocols(["h2"])
    connection = context.wrap_socket(http_socket(served), server_hostname="127.0.0.1")
    with closing(H2Duplex(connection, "/subscribe/q")) as stream:
        assert [stream.say("INIT"), stream.say("ACK")] == [{"msg": "YQ=="}, {"msg": "Yg=="}]


def test_the_sdk_says_what_is_wrong(plain_tls, broker, pem):
    for url, advice in {
        plain_tls.url: "its certificate is not trusted",
        plain_tls.url.replace("headraces", "headrace"): "begin the URL with headraces://",
        broker.url.replace("headrace", "headraces"): "check that it uses TLS",
        url_of(plain_tls, pem.ca.parent / "none"): "No such file",
        url_of(plain_tls, pem.ca, pem.client, pem.server_key): "not a pair",
    }.items():
        with pytest.raises(headrace.HeadraceError, match=advice):
            headrace.connect(url)


@pytest.mark.slow
def test_the_broker_says_what_is_wrong(pem, tmp_path):
    for flags, advice in {
        (pem.server, pem.client_key): "are not a certificate and its key",
        (pem.server, "none"): "cannot read none",
        (pem.server, pem.server_key, "--tls-client-ca", pem.client_key): "has no certificate",
    }.items():
        line = ["--tls-cert", flags[0], "--tls-key", *flags[1:]]
        assert advice in fail("serve", *FREE_PORTS, *line, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []
