"""Headrace: a durable work queue with a Spark pipeline attached.

These names and `headrace.testing` are the public API. Other modules may change.
"""

from headrace.client.async_client import AsyncClient, connect_async
from headrace.client.blocking_client import Client, connect
from headrace.client.message import AsyncMessage, Message, StoredMessage
from headrace.client.operations import Page
from headrace.client.subscription import AsyncSubscription, Subscription
from headrace.client.values import Outgoing, Settings, Stats
from headrace.errors import (
    CheckpointMismatch,
    Damaged,
    DiskFull,
    HeadraceError,
    InvalidArgument,
    LeaseLost,
    LimitReached,
    NotFound,
    OutcomeUnknown,
    PermissionDenied,
    QueueFull,
    ReaderBusy,
    ShuttingDown,
    TooLarge,
    Unauthenticated,
    Unavailable,
    Unroutable,
)
from headrace.worker.worker import Worker

__all__ = [
    "AsyncClient",
    "AsyncMessage",
    "AsyncSubscription",
    "CheckpointMismatch",
    "Client",
    "Damaged",
    "DiskFull",
    "HeadraceError",
    "InvalidArgument",
    "LeaseLost",
    "LimitReached",
    "Message",
    "NotFound",
    "OutcomeUnknown",
    "Outgoing",
    "Page",
    "PermissionDenied",
    "QueueFull",
    "ReaderBusy",
    "Settings",
    "ShuttingDown",
    "Stats",
    "StoredMessage",
    "Subscription",
    "TooLarge",
    "Unauthenticated",
    "Unavailable",
    "Unroutable",
    "Worker",
    "connect",
    "connect_async",
]
