"""A forwarded request keeps its caller's rights, and only brokers get in at the peer port."""

import asyncio
import hashlib
import socket
import ssl
import struct

import msgspec
import pytest
import trustme
import yaml
from msgspec.structs import replace

import headrace
from headrace.cluster import peer_frames
from headrace.cluster.membership import MemberInfo
from headrace.cluster.transport import OutboundPeer
from scripts.cluster import Cluster
from scripts.postgres import sql
from tests.clients import FsmqClient, web, with_key
from tests.cluster.support import queue_of
from tests.support import bodies

KEYS = {"root": {"admin": ["*"]}, "shop": {"publish": ["shop*"]}, "viewer": {"look": ["*"]}}


@pytest.fixture(scope="module")
def guarded(postgres, tmp_path_factory):
    folder, ca = tmp_path_factory.mktemp("guarded"), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "pem")
    keys = {
        name: {"sha256": hashlib.sha256(name.encode()).hexdigest(), **grants}
        for name, grants in KEYS.items()
    }
    (folder / "keys").write_text(yaml.dump({"keys": keys}))
    config = {"keys_file": folder / "keys", "tls_cert": pem, "tls_key": pem, "shard_lease": 30}
    with Cluster(url := postgres.new_database(), size=2, key="root", **config) as running:
        running.store, running.ca = url, folder / "ca"
        yield running


def member_info_of(cluster, broker):
    members = [info for (info,) in sql(cluster.store, "SELECT card FROM headrace.brokers")]
    return next(info for info in members if broker.url.endswith(info["address"]))


def test_the_owner_holds_a_forwarded_request_to_its_callers_rights(guarded):
    asked, owner = guarded.brokers
    open_, closed = queue_of(guarded, owner, "shop"), queue_of(guarded, owner, "bank")
    with web(asked, "root") as root, web(asked, "shop") as shop, web(asked) as nobody:
        for queue in (open_, closed):
            root.put(f"/v1/queues/{queue}/bindings/news").raise_for_status()
            root.post(f"/v1/queues/{queue}/messages", content="x").raise_for_status()
        [held] = root.post(f"/v1/queues/{closed}/receive").json()["messages"]
        refused = [
            shop.post(f"/v1/queues/{closed}/messages"),
            shop.get(f"/v1/queues/{closed}"),
            shop.post(f"/v1/queues/{open_}/purge"),
            shop.post("/v1/topics/news/messages"),
            shop.post("/v1/ack", json={"receipts": [held["receipt"]]}),
        ]
        assert [each.status_code for each in refused] == [403] * 5
        assert nobody.get("/v1/cluster").status_code == 401
        assert [each["name"] for each in shop.get("/v1/queues").json()["queues"]] == [open_]
        assert [root.get(f"/v1/queues/{q}").json()["published"] for q in (open_, closed)] == [1, 1]


def test_a_key_that_may_only_look_does_no_more_at_another_brokers_queue(guarded):
    asked, owner = guarded.brokers
    path = f"/v1/queues/{queue_of(guarded, owner, 'seen')}"
    with web(asked, "root") as root, web(asked, "viewer") as viewer:
        root.post(f"{path}/messages", content="x").raise_for_status()
        refused = [viewer.post(f"{path}/{each}") for each in ("messages", "receive", "purge")]
        assert [each.status_code for each in refused] == [403] * 3
        assert viewer.get(path).json()["ready"] == 1


def test_the_sdk_takes_its_key_and_its_trust_to_the_owner(guarded):
    asked, owner = guarded.brokers
    with headrace.connect(f"{with_key(asked.url, 'root')}?ca={guarded.ca}") as client:
        client.publish(queue := queue_of(guarded, owner, "sdk"), "x")
        assert bodies(client.receive(queue)) == [b"x"]


def test_a_token_of_fsmq_is_good_once_on_any_broker(guarded):
    with web(guarded.brokers[0]) as first, web(guarded.brokers[1]) as second:
        form = {"token": FsmqClient(first, "shop").token(), "queue": "shop", "payload": "x"}
        replies = [http.post("/queue/put-job", data=form) for http in (second, first)]
    assert [each.status_code for each in replies] == [200, 403]


@pytest.mark.parametrize("opening", ["the token", "a wrong token", "a call", "too much", "junk"])
def test_the_peer_port_answers_only_to_the_token_in_the_database(guarded, opening):
    info = member_info_of(guarded, guarded.brokers[0])
    data = {
        "the token": peer_frames.encode_frame(peer_frames.Hello(1, info["token"])),
        "a wrong token": peer_frames.encode_frame(peer_frames.Hello(1, "é")),
        "a call": peer_frames.encode_frame(
            peer_frames.Invoke(1, 1, "queue_names", msgspec.Raw(b"\x90"))
        ),
        "too much": bytes(300),
        "junk": b"\xc1",
    }[opening]
    host, _, port = info["peer_address"].rpartition(":")
    trust = ssl.create_default_context(cafile=guarded.ca)
    with trust.wrap_socket(socket.create_connection((host, port), 30), server_hostname=host) as end:
        end.sendall(struct.pack("<I", len(data)) + data)
        with end.makefile("rb") as replies:
            reply = replies.read(9)
    assert reply[4:] == (
        peer_frames.encode_frame(peer_frames.Hello(1)) if opening == "the token" else b""
    )


def test_a_peer_whose_certificate_is_not_the_one_in_the_member_registry_is_not_used(guarded):
    genuine = MemberInfo(**member_info_of(guarded, guarded.brokers[0]))

    async def dial(info):
        connection = OutboundPeer(info, 30, changed=lambda is_up: None)
        async with asyncio.timeout(30):
            while not (connection.is_greeted or connection.is_over):
                await asyncio.sleep(0.01)
        connection.close()
        return connection.is_greeted or connection.problem

    assert asyncio.run(dial(genuine)) is True
    assert "not the one in the member registry" in asyncio.run(
        dial(replace(genuine, fingerprint="0"))
    )
