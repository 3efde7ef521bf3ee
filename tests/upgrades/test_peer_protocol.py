"""The bytes between brokers, which a rolling upgrade relies on.

peer-protocol.json has a real example of each call and of its result. Its entries never change. A
new call adds one, with the level that introduced it.
"""

import json
from pathlib import Path

import msgspec
import pytest

from headrace.broker.grants import UNRESTRICTED, Grants, Right
from headrace.cluster import peer_api, peer_frames
from headrace.errors import InvalidArgument
from headrace.wire import feature_levels

GOLDEN_FILE = Path(__file__).with_name("peer-protocol.json")
GOLDEN = json.loads(GOLDEN_FILE.read_text())
GRANTS = "92a473686f709181a77075626c69736891a573686f702a"
FRAMES = [
    (peer_frames.Ping(), "9102"),
    (peer_frames.Open(channel=1, shard=2, grants=b"g", label="l"), "950a0102c40167a16c"),
    (
        peer_frames.Invoke(channel=1, number=2, name="vitals", fields=msgspec.Raw(b"\x90")),
        "950b0102a6766974616c7390",
    ),
    (peer_frames.Cancel(number=2), "920c02"),
    (peer_frames.Sent(channel=1, cost_bytes=3), "930d0103"),
    (peer_frames.Close(channel=1, blameless=True), "930e01c3"),
    (peer_frames.Result(number=2, value=msgspec.Raw(b"\xc0")), "931402c0"),
    (peer_frames.Refusal(number=2, code="c", text="t"), "941502a163a174"),
    (peer_frames.Push(channel=1, batch=b"b", cost_bytes=3), "941601c4016203"),
    (peer_frames.Ended(channel=1, code="c", text="t"), "941701a163a174"),
]
RELEASED_HELLO = "930101a174"


def includes(ours, theirs):
    """Whether ours is theirs, apart from keys that its maps have gained."""
    if isinstance(theirs, dict):
        return all(key in ours and includes(ours[key], value) for key, value in theirs.items())
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(includes, ours, theirs))
    return (type(ours), ours) == (type(theirs), theirs)


def sent_again(value, golden):
    ours = peer_api.encode(value)
    assert includes(msgspec.msgpack.decode(ours), msgspec.msgpack.decode(bytes.fromhex(golden)))
    return bytes(ours).hex()


def round_trip(name):
    golden = GOLDEN[name]
    call = peer_api.decode_call(name, bytes.fromhex(golden["call"]))
    result = call.decode_result(bytes.fromhex(golden["result"]))
    return call, sent_again(call, golden["call"]), sent_again(result, golden["result"])


@pytest.mark.parametrize(("frame", "golden"), FRAMES, ids=lambda each: type(each).__name__)
def test_a_frame_keeps_its_bytes(frame, golden):
    assert peer_frames.encode_frame(frame).hex() == golden
    assert peer_frames.decode_frame(bytes.fromhex(golden)) == frame


def test_grants_keep_their_bytes():
    assert peer_frames.pack_grants(Grants("shop", {Right.PUBLISH: ["shop*"]})).hex() == GRANTS
    assert peer_frames.unpack_grants(bytes.fromhex(GRANTS)).allow(Right.PUBLISH, "shop-1")
    assert (peer_frames.pack_grants(UNRESTRICTED), peer_frames.unpack_grants(b"")) == (
        b"",
        UNRESTRICTED,
    )


def test_every_call_is_pinned():
    assert peer_api.CALLS.keys() == GOLDEN.keys()


@pytest.mark.parametrize("name", GOLDEN)
def test_a_call_keeps_its_fields_its_result_its_shard_and_its_retry(name):
    golden, (call, *_) = GOLDEN[name], round_trip(name)
    assert " ".join(call.__struct_fields__) == golden["fields"]
    assert call.retry.name == golden["retry"]
    assert (call.shard(12) if isinstance(call, peer_api.RoutedCall) else None) == golden["shard"]
    assert max((each.level for each in call.features()), default=1) == golden["level"]


def test_a_call_from_a_newer_broker_is_refused_and_never_cut_short():
    with pytest.raises(InvalidArgument, match="does not know 'teleport'; upgrade it"):
        peer_api.decode_call("teleport", b"\x90")
    with pytest.raises(msgspec.ValidationError):
        peer_api.decode_call("stats", msgspec.msgpack.encode(["queue", "a field too many"]))


@pytest.mark.parametrize(
    ("hello", "version"),
    [
        (peer_frames.decode_frame(bytes.fromhex(RELEASED_HELLO)), 1),
        (peer_frames.Hello.offer("t"), feature_levels.LEVEL),
        (peer_frames.Hello(1, "t", newest=99), feature_levels.LEVEL),
        (peer_frames.Hello(98, "t", newest=99), None),
    ],
)
def test_brokers_agree_on_the_newest_version_that_both_speak(hello, version):
    assert hello.agreed_version() == version


@pytest.mark.slow
def test_the_release_reads_what_we_send_and_writes_the_golden_bytes(released):
    program = """
import json, sys
from headrace.cluster import frames, operation

calls, some_frames, hello = json.loads(sys.argv[1])
found = {}
for name, (call, result) in calls.items():
    method = operation.operation_named(name)
    call, result = bytes.fromhex(call), bytes.fromhex(result)
    values = method.decode_arguments(call), method.decode_result(result)
    found[name] = [bytes(operation.encode(each)).hex() for each in values]
again = [frames.encode(frames.decode(bytes.fromhex(each))).hex() for each in [*some_frames, hello]]
print(json.dumps([found, again]))
"""
    names = [name for name, golden in GOLDEN.items() if golden["level"] == 1]
    frames = [golden for _, golden in FRAMES]
    hello = peer_frames.encode_frame(peer_frames.Hello.offer("t")).hex()
    ours = [{name: round_trip(name)[1:] for name in names}, frames, hello]
    calls, again = json.loads(released.run(program, json.dumps(ours)))
    assert again == [*frames, RELEASED_HELLO]
    for name in names:
        for found, part in zip(calls[name], ("call", "result"), strict=True):
            theirs, golden = map(bytes.fromhex, (found, GOLDEN[name][part]))
            assert includes(msgspec.msgpack.decode(theirs), msgspec.msgpack.decode(golden)), name
