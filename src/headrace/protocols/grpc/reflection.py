"""The standard reflection service, in both of its versions. It takes a key, as our own do."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from headrace.protocols.grpc import framing
from headrace.protocols.grpc import reflection_pb2 as pb
from headrace.protocols.grpc.call import Call
from headrace.protocols.grpc.service import Service, streaming

_MAX_REQUEST_BYTES = 2**14
_NOT_FOUND = pb.ErrorResponse(error_code=5, error_message="not found")
_NAME = "ServerReflection"


def services(others: Sequence[Service]) -> list[Service]:
    versions = [pb.DESCRIPTOR.services_by_name[_NAME], _older_version()]
    reflection = _Reflection([*(each.descriptor for each in others), *versions])
    methods = {"ServerReflectionInfo": streaming(reflection.converse)}
    return [Service(each, methods) for each in versions]


@cache
def _older_version() -> ServiceDescriptor:
    """v1alpha has the same messages under other names, so ours describes it with v1's."""
    pool, package = pb.DESCRIPTOR.pool, "grpc.reflection.v1alpha"
    file = FileDescriptorProto(
        name="headrace/protocols/grpc/reflection_v1alpha.proto",
        syntax="proto3",
        package=package,
        dependency=[pb.DESCRIPTOR.name],
        service=FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb).service,
    )
    pool.Add(file)
    found: ServiceDescriptor = pool.FindServiceByName(f"{package}.{_NAME}")
    return found


class _Reflection:
    """Describes some services, and the files that they need. None of those has extensions."""

    def __init__(self, served: Sequence[ServiceDescriptor]) -> None:
        self._listing = [pb.ServiceResponse(name=each.full_name) for each in served]
        self._files = {file.name: file for each in served for file in _with_imports(each.file)}
        self._methods = {method.full_name: each.file for each in served for method in each.methods}

    async def converse(self, call: Call) -> None:
        while asked := await call.next_request(pb.ServerReflectionRequest, _MAX_REQUEST_BYTES):
            call.send(framing.encode(self._answer(asked)))
            await call.drain()

    def _answer(self, asked: pb.ServerReflectionRequest) -> pb.ServerReflectionResponse:
        reply = pb.ServerReflectionResponse(valid_host=asked.host, original_request=asked)
        extended = asked.all_extension_numbers_of_type
        if asked.HasField("list_services"):
            reply.list_services_response.service.extend(self._listing)
        elif self._file_of(extended):
            reply.all_extension_numbers_response.base_type_name = extended
        elif file := self._files.get(asked.file_by_filename) or self._file_of(
            asked.file_containing_symbol
        ):
            described = {each.name: each.serialized_pb for each in _with_imports(file)}
            reply.file_descriptor_response.file_descriptor_proto.extend(described.values())
        else:
            reply.error_response.CopyFrom(_NOT_FOUND)
        return reply

    def _file_of(self, symbol: str) -> FileDescriptor | None:
        for file in self._files.values():
            with suppress(KeyError):
                if symbol and file.pool.FindFileContainingSymbol(symbol).name == file.name:
                    return file
        return self._methods.get(symbol)


def _with_imports(file: FileDescriptor) -> Iterator[FileDescriptor]:
    yield file
    for imported in file.dependencies:
        yield from _with_imports(imported)
