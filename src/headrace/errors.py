"""Every error that crosses the wire, with its status in HTTP and in gRPC.

A code is the same in every protocol, and never changes.
"""

from collections.abc import Sequence
from typing import ClassVar


class HeadraceError(Exception):
    """The base of every error that Headrace raises."""

    code: ClassVar[str] = "internal"
    http_status: ClassVar[int] = 500
    grpc_status: ClassVar[str] = "INTERNAL"  # The name of a `grpc.StatusCode`.


class InvalidArgument(HeadraceError, ValueError):
    """The request is malformed. Nothing changed."""

    code = "invalid_argument"
    http_status = 400
    grpc_status = "INVALID_ARGUMENT"


class Stalled(HeadraceError):
    """The rest of a request did not arrive in time. Nothing changed."""

    code = "stalled"
    http_status = 408
    grpc_status = "DEADLINE_EXCEEDED"


class Unauthenticated(HeadraceError):
    """The broker needs a key, and got none or one that it does not have."""

    code = "unauthenticated"
    http_status = 401
    grpc_status = "UNAUTHENTICATED"


class PermissionDenied(HeadraceError):
    """The key has no grant for this."""

    code = "permission_denied"
    http_status = 403
    grpc_status = "PERMISSION_DENIED"


class NotFound(HeadraceError):
    """No such message, reader or claim."""

    code = "not_found"
    http_status = 404


class TooLarge(HeadraceError):
    """A body, a message's headers or a request is over its limit."""

    code = "too_large"
    http_status = 413
    grpc_status = "RESOURCE_EXHAUSTED"


class QueueFull(HeadraceError):
    """The queue, or one that it copies to, is at its `max_depth` or `max_bytes`."""

    code = "queue_full"
    http_status = 429
    grpc_status = "RESOURCE_EXHAUSTED"


class DiskFull(HeadraceError):
    """The broker's disk is nearly full. Queues can still be drained."""

    code = "disk_full"
    http_status = 507
    grpc_status = "RESOURCE_EXHAUSTED"


class LimitReached(HeadraceError):
    """The broker is at its limit of queues, messages, dedup ids or connections."""

    code = "limit_reached"
    http_status = 429
    grpc_status = "RESOURCE_EXHAUSTED"


class Unroutable(HeadraceError):
    """No queue is bound to the routing key. Nothing was stored."""

    code = "unroutable"
    http_status = 404


class LeaseLost(HeadraceError):
    """Some receipts were stale and changed nothing. The others in the request took effect."""

    code = "lease_lost"
    http_status = 409

    def __init__(self, text: str, receipts: Sequence[str] = (), ids: Sequence[str] = ()) -> None:
        super().__init__(text)
        self.receipts = list(receipts)
        self.ids = list(ids)


class Unavailable(HeadraceError):
    """The broker cannot be reached."""

    code = "unavailable"
    http_status = 503
    grpc_status = "UNAVAILABLE"


class ShuttingDown(Unavailable):
    """The broker is stopping, and takes no new messages."""

    code = "shutting_down"

    def __init__(
        self, text: str = "the broker is shutting down; try again when it is back"
    ) -> None:
        super().__init__(text)


class OutcomeUnknown(HeadraceError):
    """The request may or may not have taken effect, and repeating it is no longer safe."""

    code = "outcome_unknown"
    http_status = 504
    grpc_status = "UNAVAILABLE"


class ReaderBusy(HeadraceError):
    """Another live query reads this queue under the same reader name."""

    code = "reader_busy"
    http_status = 409


class CheckpointMismatch(HeadraceError):
    """A reader's checkpoint and the broker disagree on how far it has read."""

    code = "checkpoint_mismatch"


class Damaged(HeadraceError):
    """Stored data failed its checksum."""

    code = "damaged"


def all_kinds() -> list[type[HeadraceError]]:
    """Every class of error that has been imported, each after its base."""
    kinds = [HeadraceError]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return kinds


def from_code(code: str, text: str) -> HeadraceError:
    """Rebuild an error from the wire. A code from a newer broker becomes the base class."""
    for kind in all_kinds():
        if kind.code == code:
            return kind(text)
    return HeadraceError(f"{code}: {text}")
