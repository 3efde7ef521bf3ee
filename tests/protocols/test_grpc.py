"""What gRPC clients rely on: names and field numbers, health and reflection."""

import os
import subprocess

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support import ROOT, UV, require

_SETTLING = "1 topic string, 2 lease_token string"
MESSAGES = {
    "vfmp.v1.ConsumeRequest": "1 topic string, 2 max_messages int32",
    "vfmp.v1.AckRequest": _SETTLING,
    "vfmp.v1.NckRequest": _SETTLING,
    "vfmp.v1.DlqRequest": _SETTLING,
    "vfmp.v1.Message": "1 topic string, 2 correlation_id string, 3 body bytes, "
    "4 lease_token string, 5 created_at Timestamp, 6 lease_expires_at Timestamp, "
    "7 delivery_count int32",
    "broker.Header": "1 key string, 2 value string",
    "broker.PublishRequest": "1 queue string, 2 payload bytes, 3 headers Header[]",
    "broker.PublishResponse": "1 message_id string",
    "broker.ConsumerMessage": "1 payload.subscribe SubscribeRequest, 2 payload.ack AckRequest, "
    "100 payload.unsubscribe UnsubscribeRequest",
    "broker.SubscribeRequest": "1 queue string, 2 prefetch_limit int32",
    "broker.AckRequest": "1 message_id string, 2 outcome AckOutcome, 100 error string",
    "broker.SubscribeEvent": "1 event.message Message",
    "broker.Message": "1 id string, 2 queue string, 3 payload bytes, 4 headers Header[], "
    "5 retry_count int32, 6 enqueue_time_unix int64, 100 attempt int32",
}
SERVICES = {
    "vfmp.v1.MessageService": [
        "Consume ConsumeRequest Message...",
        "Ack AckRequest AckResponse",
        "Nck NckRequest NckResponse",
        "Dlq DlqRequest DlqResponse",
    ],
    "broker.Broker": [
        "Publish PublishRequest PublishResponse",
        "Subscribe ConsumerMessage... SubscribeEvent...",
    ],
}


def spell_field(field):
    named = field.message_type or field.enum_type
    kind = named.name if named else FieldDescriptorProto.Type.Name(field.type)[5:].lower()
    oneof = f"{field.containing_oneof.name}." if field.containing_oneof else ""
    return f"{field.number} {oneof}{field.name} {kind}{'[]' * field.is_repeated}"


def spell_method(method):
    request = method.input_type.name + "..." * method.client_streaming
    return f"{method.name} {request} {method.output_type.name}{'...' * method.server_streaming}"


def test_reflection_shows_the_contracts(rpc):
    database = ProtoReflectionDescriptorDatabase(rpc.channel)
    pool = DescriptorPool(database)
    assert {*SERVICES, "grpc.health.v1.Health"} < set(database.get_services())
    for name, methods in SERVICES.items():
        assert list(map(spell_method, pool.FindServiceByName(name).methods)) == methods
    for name, fields in MESSAGES.items():
        assert ", ".join(map(spell_field, pool.FindMessageTypeByName(name).fields)) == fields
    outcomes = pool.FindEnumTypeByName("broker.AckOutcome").values
    assert [(each.name, each.number) for each in outcomes] == [("ACK", 0), ("NACK", 1)]


@pytest.mark.parametrize("service", ["", *SERVICES])
def test_health(rpc, service):
    request = health_pb2.HealthCheckRequest(service=service)
    reply = health_pb2_grpc.HealthStub(rpc.channel).Check(request, timeout=30)
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.slow
def test_the_generated_code_follows_the_proto_files(tmp_path):
    require(UV)
    source, command = ROOT / "src", [ROOT / "scripts/make-protos", tmp_path]
    subprocess.run(command, env={**os.environ, "UV": UV}, check=True, timeout=280)
    made = {path.relative_to(tmp_path): path.read_text() for path in tmp_path.rglob("*.py*")}
    assert len(made) == 8
    assert made == {path: (source / path).read_text() for path in made}, "run `make protos`"
