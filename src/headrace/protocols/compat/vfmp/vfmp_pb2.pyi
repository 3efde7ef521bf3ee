from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ConsumeRequest(_message.Message):
    __slots__ = ("topic", "max_messages")
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGES_FIELD_NUMBER: _ClassVar[int]
    topic: str
    max_messages: int
    def __init__(self, topic: _Optional[str] = ..., max_messages: _Optional[int] = ...) -> None: ...

class Message(_message.Message):
    __slots__ = ("topic", "correlation_id", "body", "lease_token", "created_at", "lease_expires_at", "delivery_count")
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    CORRELATION_ID_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    LEASE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    LEASE_EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_COUNT_FIELD_NUMBER: _ClassVar[int]
    topic: str
    correlation_id: str
    body: bytes
    lease_token: str
    created_at: _timestamp_pb2.Timestamp
    lease_expires_at: _timestamp_pb2.Timestamp
    delivery_count: int
    def __init__(self, topic: _Optional[str] = ..., correlation_id: _Optional[str] = ..., body: _Optional[bytes] = ..., lease_token: _Optional[str] = ..., created_at: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., lease_expires_at: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., delivery_count: _Optional[int] = ...) -> None: ...

class AckRequest(_message.Message):
    __slots__ = ("topic", "lease_token")
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    LEASE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    topic: str
    lease_token: str
    def __init__(self, topic: _Optional[str] = ..., lease_token: _Optional[str] = ...) -> None: ...

class NckRequest(_message.Message):
    __slots__ = ("topic", "lease_token")
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    LEASE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    topic: str
    lease_token: str
    def __init__(self, topic: _Optional[str] = ..., lease_token: _Optional[str] = ...) -> None: ...

class DlqRequest(_message.Message):
    __slots__ = ("topic", "lease_token")
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    LEASE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    topic: str
    lease_token: str
    def __init__(self, topic: _Optional[str] = ..., lease_token: _Optional[str] = ...) -> None: ...

class AckResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class NckResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DlqResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
