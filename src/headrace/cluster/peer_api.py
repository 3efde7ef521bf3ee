"""Every call that one broker can make on a shard of another. `peer_frames` carries them.

A call is a struct. It travels as its name and an array of its fields. Its base class says which
shard it goes to and what it returns, and its declaration says which method of the owner runs it and
whether it may be repeated.

Brokers of different releases meet in a rolling upgrade, so a released name or list of fields never
changes. To send more, declare a new call and give it a feature. A result may gain a field that has
a default. tests/upgrades/test_peer_protocol.py pins the bytes.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar, get_args, overload

import msgspec

from headrace.broker.api import DeadLetterGroups, Matches, TimedBatch
from headrace.broker.futures import MaybeFuture
from headrace.cluster.shard_service import Paths, ShardService
from headrace.core.entities import ReaderReport, RedriveTask, Route
from headrace.core.rules.claiming import ClaimId, ClaimRequest
from headrace.core.rules.dead_letters import DeadLetterReason
from headrace.core.rules.idempotency import RequestId
from headrace.core.rules.late_settling import Standing
from headrace.core.rules.shipments import Shipment
from headrace.core.sharding import stage_registry
from headrace.core.sharding.fan_out_publish import AdmissionResult, PublishSize
from headrace.core.sharding.stage_registry import StageShards
from headrace.core.views.overview import Order, Overview
from headrace.errors import InvalidArgument
from headrace.wire import feature_levels, views
from headrace.wire.batch import Batch
from headrace.wire.feature_levels import Feature
from headrace.wire.ids import Delivery, IdRun, PublishReport, Receipt
from headrace.wire.options import PublishOptions, QueuePublish, ScheduleSpec
from headrace.wire.sharding import shard_of, shard_of_token

P = ParamSpec("P")
T = TypeVar("T")


# What every call has


class Retry(Enum):
    """What a caller may do if the owner is lost before it answers."""

    SAFE = auto()  # It repeats the call, since doing so twice does no harm.
    BY_REQUEST_ID = auto()  # It repeats the call, whose outcome the shard keeps under `request`.
    NEVER = auto()  # It gives up, since a repeat would report the first try's effect as an error.


class Call(msgspec.Struct, Generic[T], array_like=True, forbid_unknown_fields=True):
    """A request to one shard, which answers with a `T`. The caller chooses the shard."""

    wire_name: ClassVar[str]
    retry: ClassVar[Retry]
    _handler: ClassVar[Callable[..., Any]]
    _decoder: ClassVar["msgspec.msgpack.Decoder[Any]"]
    _result_decoder: ClassVar["msgspec.msgpack.Decoder[Any]"]

    def features(self) -> Sequence[Feature]:
        """What it uses that an older owner would not understand."""
        return ()

    def run(self, service: ShardService) -> object:
        """Returns the result, or something that can be awaited for it."""
        return type(self)._handler(service, *msgspec.structs.astuple(self))

    def decode_result(self, data: msgspec.Raw) -> T:
        result: T = self._result_decoder.decode(data)
        return result


class RoutedCall(Call[T]):
    """A call whose fields say which shard it is for."""

    def shard(self, shard_count: int) -> int:
        raise NotImplementedError


class QueueCall(RoutedCall[T]):
    queue: str

    def shard(self, shard_count: int) -> int:
        return shard_of(self.queue, shard_count)


class _SqsCall(QueueCall[T]):
    def features(self) -> Sequence[Feature]:
        return [feature_levels.SQS]


class _OperatorCall(QueueCall[T]):
    def features(self) -> Sequence[Feature]:
        return [feature_levels.OPERATING]


class _ClaimCall(RoutedCall[T]):
    id: ClaimId

    def shard(self, shard_count: int) -> int:
        return shard_of(self.id.queue, shard_count)


class _ViewCall(RoutedCall[T]):
    token: int

    def shard(self, shard_count: int) -> int:
        return shard_of_token(self.token, shard_count)


class _ReceiptCall(RoutedCall[T]):
    receipt: Receipt

    def shard(self, shard_count: int) -> int:
        return shard_of_token(self.receipt.lease, shard_count)


class _TokenCall(RoutedCall[T]):
    token: bytes

    def shard(self, shard_count: int) -> int:
        return shard_of(self.token[:64].hex(), shard_count)


class _RegistryCall(RoutedCall[T]):
    def shard(self, shard_count: int) -> int:
        return stage_registry.SHARD


CALLS: dict[str, type[Call[Any]]] = {}

_encode = msgspec.msgpack.Encoder(enc_hook=Batch.encode).encode


def encode(call_or_result: object) -> msgspec.Raw:
    try:
        return msgspec.Raw(_encode(call_or_result))
    except (OverflowError, UnicodeError):
        raise InvalidArgument(
            "the request has too large a number, or text that is not UTF-8"
        ) from None


def decode_call(name: str, fields: msgspec.Raw) -> Call[Any]:
    if name not in CALLS:
        raise InvalidArgument(f"the queue's broker does not know {name!r:.60}; upgrade it")
    call: Call[Any] = CALLS[name]._decoder.decode(fields)
    return call


def _decoder_of(shape: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(shape, dec_hook=lambda _, data: Batch.decode(data))


@overload
def _declare(
    name: str, handler: Callable[Concatenate[ShardService, P], Awaitable[T]], retry: Retry
) -> Callable[[Callable[P, Call[T]]], Any]: ...
@overload
def _declare(
    name: str, handler: Callable[Concatenate[ShardService, P], MaybeFuture[T]], retry: Retry
) -> Callable[[Callable[P, Call[T]]], Any]: ...
def _declare(name: str, handler: Callable[..., Any], retry: Retry) -> Callable[[Any], Any]:
    """The types make mypy check a call's fields and result against those of its handler."""

    def register(kind: Any) -> Any:
        [result_type] = get_args(kind.__orig_bases__[0])
        kind.wire_name, kind.retry, kind._handler = name, retry, handler
        kind._decoder, kind._result_decoder = _decoder_of(kind), _decoder_of(result_type)
        CALLS[name] = kind
        return kind

    return register


# Publishing


@_declare("publish", ShardService.publish, Retry.BY_REQUEST_ID)
class Publish(QueueCall[list[IdRun]]):
    bodies: Sequence[bytes]
    options: Sequence[PublishOptions] = ()
    request: RequestId | None = None

    def features(self) -> Sequence[Feature]:
        return feature_levels.of_options(self.options)


@_declare("publish_and_report", ShardService.publish_here, Retry.BY_REQUEST_ID)
class PublishAndReport(QueueCall[PublishReport]):
    bodies: Sequence[bytes]
    options: Sequence[PublishOptions] = ()
    request: RequestId | None = None

    def features(self) -> Sequence[Feature]:
        return [*feature_levels.of_options(self.options), feature_levels.DUPLICATE_REPORTS]


@_declare("look_ahead", ShardService.precheck, Retry.SAFE)
class Precheck(Call[dict[str, AdmissionResult]]):
    names: list[str]
    size: PublishSize
    step: RequestId


@_declare("look_up_topic", ShardService.precheck_topic, Retry.SAFE)
class PrecheckTopic(Call[dict[str, AdmissionResult]]):
    routing_key: str
    size: PublishSize
    step: RequestId


@_declare("store_copies", ShardService.store_copies, Retry.BY_REQUEST_ID)
class StoreCopies(Call[None]):
    names: list[str]
    bodies: Sequence[bytes]
    options: Sequence[PublishOptions]
    dedup_window_ms: int
    request: RequestId

    def features(self) -> Sequence[Feature]:
        return feature_levels.of_options(self.options)


@_declare("store_source", ShardService.store_source, Retry.BY_REQUEST_ID)
class StoreSource(QueueCall[list[IdRun]]):
    bodies: Sequence[bytes]
    options: Sequence[PublishOptions]
    repeats: dict[int, IdRun]
    request: RequestId

    def features(self) -> Sequence[Feature]:
        return feature_levels.of_options(self.options)


@_declare("store_source_and_report", ShardService.store_source_and_report, Retry.BY_REQUEST_ID)
class StoreSourceAndReport(QueueCall[PublishReport]):
    bodies: Sequence[bytes]
    options: Sequence[PublishOptions]
    repeats: dict[int, IdRun]
    request: RequestId

    def features(self) -> Sequence[Feature]:
        return [*feature_levels.of_options(self.options), feature_levels.DUPLICATE_REPORTS]


@_declare("store_bound", ShardService.store_bound, Retry.BY_REQUEST_ID)
class StoreBound(Call[dict[str, IdRun]]):
    names: list[str]
    body: bytes
    options: PublishOptions
    request: RequestId

    def features(self) -> Sequence[Feature]:
        return feature_levels.of_options([self.options])


# Publishes that one shard decides, and the outboxes that take them to the others


@_declare("ack_and_publish", ShardService.ack_and_relay, Retry.BY_REQUEST_ID)
class AckAndPublish(_ReceiptCall[tuple[list[Receipt], Paths]]):
    publishes: Sequence[QueuePublish]
    result: bytes | None
    paths: Paths | None
    request: RequestId

    def features(self) -> Sequence[Feature]:
        options = [one for each in self.publishes for one in each.options]
        return [feature_levels.CHAINS, *feature_levels.of_options(options)]


@_declare("publish_and_relay", ShardService.publish_and_relay, Retry.BY_REQUEST_ID)
class PublishAndRelay(QueueCall[tuple[PublishReport, Paths]]):
    bodies: Sequence[bytes]
    options: Sequence[PublishOptions]
    paths: Paths | None
    request: RequestId

    def features(self) -> Sequence[Feature]:
        return [*feature_levels.of_options(self.options), feature_levels.OUTBOX]


@_declare("store_bound_and_relay", ShardService.store_bound_and_relay, Retry.BY_REQUEST_ID)
class StoreBoundAndRelay(Call[dict[str, IdRun]]):
    names: list[str]
    body: bytes
    options: PublishOptions
    reached: list[str]
    request: RequestId

    def features(self) -> Sequence[Feature]:
        return [*feature_levels.of_options([self.options]), feature_levels.OUTBOX]


@_declare("store_shipment", ShardService.store_shipment, Retry.SAFE)
class StoreShipment(Call[None]):
    shipment: Shipment

    def features(self) -> Sequence[Feature]:
        return [feature_levels.OUTBOX]


@_declare("await_outbox", ShardService.await_outbox, Retry.SAFE)
class AwaitOutbox(Call[bool]):
    route: Route
    wait_ms: int

    def features(self) -> Sequence[Feature]:
        return [feature_levels.OUTBOX]


# Consuming. A subscription belongs to its channel, and ends with it.


@_declare("receive", ShardService.receive_in_turns, Retry.SAFE)
class Receive(QueueCall[Batch | None]):
    max_messages: int
    wait_ms: int
    lease_ms: int | None


@_declare("receive_consecutive", ShardService.receive_consecutive, Retry.SAFE)
class ReceiveConsecutive(QueueCall[Batch | None]):
    max_messages: int
    wait_ms: int
    lease_ms: int | None

    def features(self) -> Sequence[Feature]:
        return [feature_levels.CONSECUTIVE]


@_declare("follow", ShardService.start_pushing, Retry.SAFE)
class Subscribe(QueueCall[None]):
    prefetch: int
    lease_ms: int | None
    loss_spends_attempt: bool


@_declare("unsubscribe", ShardService.unsubscribe, Retry.SAFE)
class Unsubscribe(QueueCall[None]):
    pass


@_declare("set_shared", ShardService.set_shared, Retry.SAFE)
class SetShared(QueueCall[None]):
    shared: bool

    def features(self) -> Sequence[Feature]:
        return [feature_levels.SHARED_SUBSCRIBERS]


@_declare("wind_down", ShardService.wind_down, Retry.SAFE)
class WindDown(Call[None]):
    pass


@_declare("release_all", ShardService.release_all, Retry.SAFE)
class ReleaseAll(Call[None]):
    pass


# Consuming by id


@_declare("take", ShardService.take, Retry.NEVER)
class Take(QueueCall[Batch]):
    id: str
    lease_ms: int | None


@_declare("offered_ids", ShardService.offered_ids, Retry.SAFE)
class OfferedIds(QueueCall[tuple[list[str], int]]):
    cursor: int
    limit: int


@_declare("lock", ShardService.lock, Retry.NEVER)
class Lock(QueueCall[None]):
    id: str


@_declare("unlock", ShardService.unlock, Retry.NEVER)
class Unlock(QueueCall[None]):
    id: str


@_declare("ack_id", ShardService.ack_id, Retry.NEVER)
class AckId(QueueCall[None]):
    id: str


# Settling. The caller sends each shard its own receipts, and gets back those that were stale.


@_declare("ack", ShardService.ack, Retry.BY_REQUEST_ID)
class Ack(Call[list[Receipt]]):
    receipts: list[Receipt]
    request: RequestId | None = None


@_declare("nack", ShardService.nack, Retry.BY_REQUEST_ID)
class Nack(Call[list[Receipt]]):
    receipts: list[Receipt]
    error: str
    delay_ms: int | None
    to_back: bool
    request: RequestId | None = None


@_declare("release", ShardService.release, Retry.BY_REQUEST_ID)
class Release(Call[list[Receipt]]):
    receipts: list[Receipt]
    delay_ms: int | None
    to_back: bool
    request: RequestId | None = None


@_declare("reject", ShardService.reject, Retry.BY_REQUEST_ID)
class Reject(Call[list[Receipt]]):
    receipts: list[Receipt]
    reason: str
    request: RequestId | None = None


@_declare("extend", ShardService.extend, Retry.SAFE)
class Extend(Call[list[Receipt]]):
    receipts: list[Receipt]
    length_ms: int


@_declare("still_held", ShardService.still_held, Retry.SAFE)
class StillHeld(Call[list[Receipt]]):
    receipts: list[Receipt]


# Following one message


@_declare("report_progress", ShardService.report_progress, Retry.SAFE)
class ReportProgress(_ReceiptCall[list[Receipt]]):
    text: str

    def features(self) -> Sequence[Feature]:
        return [feature_levels.TRACKING]


@_declare("track", ShardService.track, Retry.SAFE)
class Track(QueueCall[views.Tracked]):
    id: str
    wait_ms: int

    def features(self) -> Sequence[Feature]:
        return [feature_levels.TRACKING]


@_declare("cancel", ShardService.cancel, Retry.BY_REQUEST_ID)
class CancelMessage(QueueCall[bool]):
    id: str
    request: RequestId | None = None

    def features(self) -> Sequence[Feature]:
        return [feature_levels.TRACKING]


# Schedules


@_declare("schedule", ShardService.schedule, Retry.SAFE)
class Schedule(QueueCall[views.Schedule]):
    spec: ScheduleSpec

    def features(self) -> Sequence[Feature]:
        return [feature_levels.SCHEDULES]


@_declare("schedules", ShardService.schedules, Retry.SAFE)
class ListSchedules(QueueCall[list[views.Schedule]]):
    after: str
    limit: int

    def features(self) -> Sequence[Feature]:
        return [feature_levels.SCHEDULES]


@_declare("unschedule", ShardService.unschedule, Retry.BY_REQUEST_ID)
class Unschedule(QueueCall[bool]):
    name: str
    request: RequestId | None = None

    def features(self) -> Sequence[Feature]:
        return [feature_levels.SCHEDULES]


# Inspecting one queue


@_declare("stats", ShardService.stats, Retry.SAFE)
class GetStats(QueueCall[views.Stats]):
    pass


@_declare("status", ShardService.status, Retry.SAFE)
class GetStatus(QueueCall[views.Status]):
    pass


@_declare("settings", ShardService.settings, Retry.SAFE)
class GetSettings(QueueCall[views.Settings]):
    pass


@_declare("consumers", ShardService.consumers, Retry.SAFE)
class ListConsumers(QueueCall[list[views.Consumer]]):
    pass


@_declare("browse", ShardService.browse, Retry.SAFE)
class Browse(QueueCall[tuple[Batch, int]]):
    state: str
    cursor: int
    limit: int


@_declare("peek", ShardService.peek, Retry.SAFE)
class Peek(QueueCall[Batch]):
    id: str


@_declare("dead_letter_groups", ShardService.dead_letter_groups, Retry.SAFE)
class GroupDeadLetters(QueueCall[tuple[list[tuple[DeadLetterReason, list[IdRun]]], int]]):
    cursor: int
    limit: int


# Inspecting a whole shard. The caller asks every shard, and joins the answers.


@_declare("queues", ShardService.queues, Retry.SAFE)
class ListQueues(Call[list[views.Stats]]):
    after: str
    limit: int


@_declare("queue_names", ShardService.queue_names, Retry.SAFE)
class ListQueueNames(Call[list[str]]):
    pass


@_declare("readers", ShardService.readers, Retry.SAFE)
class ListReaders(Call[list[views.Reader]]):
    queue: str | None


@_declare("vitals", ShardService.vitals, Retry.SAFE)
class GetVitals(Call[views.Vitals]):
    pass


@_declare("survey", ShardService.overview, Retry.SAFE)
class GetOverview(Call[Overview]):
    order: Order
    skip: int
    limit: int
    match: str = ""
    folded: bool = False

    def features(self) -> Sequence[Feature]:
        return [feature_levels.OPERATING] if self.order == "attention" else []


@_declare("history", ShardService.history, Retry.SAFE)
class GetHistory(Call[list[views.HistoryPoint]]):
    queue: str | None

    def features(self) -> Sequence[Feature]:
        return [feature_levels.OPERATING]


# Finding out what is wrong with one queue, and putting it right


@_declare("exact_dead_letter_groups", ShardService.exact_dead_letter_groups, Retry.SAFE)
class GroupDeadLettersExactly(_OperatorCall[tuple[DeadLetterGroups, int]]):
    cursor: int
    limit: int


@_declare("search", ShardService.search, Retry.SAFE)
class Search(_OperatorCall[Matches]):
    text: str
    state: str
    cursor: int
    limit: int


@_declare("holders", ShardService.holders, Retry.SAFE)
class ListHolders(_OperatorCall[list[views.Holder]]):
    pass


@_declare("reassign", ShardService.reassign, Retry.BY_REQUEST_ID)
class Reassign(_OperatorCall[int]):
    holder_id: str
    request: RequestId | None = None


@_declare("run_now", ShardService.run_now, Retry.BY_REQUEST_ID)
class RunNow(_OperatorCall[bool]):
    id: str
    request: RequestId | None = None


@_declare("dead_letter", ShardService.dead_letter, Retry.BY_REQUEST_ID)
class DeadLetter(_OperatorCall[None]):
    id: str
    request: RequestId | None = None


@_declare("fire_schedule", ShardService.fire_schedule, Retry.BY_REQUEST_ID)
class FireSchedule(_OperatorCall[IdRun]):
    name: str
    request: RequestId | None = None


# Administering


@_declare("configure", ShardService.configure, Retry.SAFE)
class Configure(QueueCall[None]):
    changes: Sequence[tuple[str, str]]

    def features(self) -> Sequence[Feature]:
        return feature_levels.of_settings(self.changes)


@_declare("set_paused", ShardService.set_paused, Retry.SAFE)
class SetPaused(QueueCall[None]):
    paused: bool


@_declare("bind", ShardService.bind, Retry.SAFE)
class Bind(QueueCall[None]):
    pattern: str


@_declare("unbind", ShardService.unbind, Retry.BY_REQUEST_ID)
class Unbind(QueueCall[bool]):
    pattern: str
    request: RequestId | None = None


@_declare("purge", ShardService.purge, Retry.BY_REQUEST_ID)
class Purge(QueueCall[int]):
    request: RequestId | None = None


@_declare("discard", ShardService.discard, Retry.NEVER)
class Discard(QueueCall[int]):
    ids: list[str]


@_declare("disconnect", ShardService.disconnect, Retry.NEVER)
class Disconnect(QueueCall[None]):
    consumer_id: str


@_declare("delete", ShardService.delete, Retry.BY_REQUEST_ID)
class Delete(QueueCall[int]):
    request: RequestId | None = None


@_declare("redrive", ShardService.redrive, Retry.BY_REQUEST_ID)
class Redrive(QueueCall[int]):
    limit: int
    ids: list[str]
    before: int
    request: RequestId | None = None


@_declare("repair", ShardService.repair, Retry.BY_REQUEST_ID)
class Repair(QueueCall[int]):
    ids: list[str]
    bodies: list[bytes]
    options: list[PublishOptions]
    request: RequestId | None = None

    def features(self) -> Sequence[Feature]:
        return feature_levels.of_options(self.options)


@_declare("compact", ShardService.compact, Retry.SAFE)
class Compact(Call[views.Compaction]):
    pass


# Dead letters that are on another shard than their `source`


@_declare("dead_letter_queue", ShardService.dead_letter_queue_of, Retry.SAFE)
class GetDeadLetterQueue(QueueCall[str | None]):
    def features(self) -> Sequence[Feature]:
        return [feature_levels.OUTBOX]


@_declare("measure_letters", ShardService.measure_letters, Retry.SAFE)
class MeasureLetters(QueueCall[list[int]]):
    source: str
    limit: int
    ids: list[str]
    before: int
    step: RequestId

    def features(self) -> Sequence[Feature]:
        return [feature_levels.OUTBOX]


@_declare("redrive_from", ShardService.redrive_from, Retry.BY_REQUEST_ID)
class RedriveFrom(QueueCall[int]):
    source: str
    limit: int
    ids: list[str]
    before: int
    request: RequestId

    def features(self) -> Sequence[Feature]:
        return [feature_levels.OUTBOX]


# Redrive tasks


@_declare("dead_letter_sources", ShardService.dead_letter_sources, Retry.SAFE)
class ListDeadLetterSources(_SqsCall[list[str]]):
    """The caller asks every shard."""


@_declare("start_redrive_task", ShardService.start_redrive_task, Retry.BY_REQUEST_ID)
class StartRedriveTask(_SqsCall[int]):
    sources: list[str]
    target: str | None
    per_second: int | None
    request: RequestId | None = None


@_declare("redrive_tasks", ShardService.redrive_tasks, Retry.SAFE)
class ListRedriveTasks(_SqsCall[list[RedriveTask]]):
    pass


@_declare("cancel_redrive_task", ShardService.cancel_redrive_task, Retry.BY_REQUEST_ID)
class CancelRedriveTask(_SqsCall[int]):
    id: int
    request: RequestId | None = None


# Working from a description


@_declare("describe", ShardService.describe, Retry.SAFE)
class Describe(_SqsCall[views.Description]):
    pass


@_declare("amend", ShardService.amend, Retry.BY_REQUEST_ID)
class Amend(_SqsCall[None]):
    revision: int
    changes: Sequence[tuple[str, str]]
    annotations: Mapping[str, str | None]
    request: RequestId | None = None


@_declare("publish_at", ShardService.publish_at, Retry.BY_REQUEST_ID)
class PublishAt(_SqsCall[list[IdRun]]):
    revision: int
    bodies: Sequence[bytes]
    options: Sequence[PublishOptions]
    request: RequestId | None = None


@_declare("receive_at", ShardService.receive_at, Retry.SAFE)
class ReceiveAt(_SqsCall[TimedBatch | None]):
    revision: int
    max_messages: int
    wait_ms: int
    lease_ms: int | None
    consecutive: bool
    name: str


@_declare("settle_at", ShardService.settle_at, Retry.BY_REQUEST_ID)
class SettleAt(_SqsCall[list[Standing]]):
    revision: int
    deliveries: list[Delivery]
    hidden_ms: int | None
    accepts_lapsed: bool
    request: RequestId | None = None


# Claims and frozen views, which Spark reads


@_declare("claim", ShardService.claim, Retry.SAFE)
class Claim(RoutedCall[dict[str, int] | None]):
    request: ClaimRequest
    wait_ms: int

    def shard(self, shard_count: int) -> int:
        return shard_of(self.request.done.queue, shard_count)


@_declare("read_claim", ShardService.read_claim, Retry.SAFE)
class ReadClaim(_ClaimCall[Batch]):
    skip: int
    count: int


@_declare("reject_claimed", ShardService.reject_claimed, Retry.SAFE)
class RejectClaimed(_ClaimCall[None]):
    reasons: Mapping[str, str]
    replace: bool


@_declare("report_reader", ShardService.report_reader, Retry.SAFE)
class ReportReader(QueueCall[None]):
    reader: str
    instance: str
    report: ReaderReport

    def features(self) -> Sequence[Feature]:
        return [feature_levels.READER_REPORTS]


@_declare("release_reader", ShardService.release_reader, Retry.BY_REQUEST_ID)
class ReleaseReader(QueueCall[int]):
    reader: str
    requeue: bool
    request: RequestId | None = None


@_declare("open_look", ShardService.open_view, Retry.SAFE)
class OpenView(QueueCall[dict[str, int]]):
    pass


@_declare("read_look", ShardService.read_view, Retry.SAFE)
class ReadView(_ViewCall[Batch]):
    skip: int
    count: int


@_declare("close_look", ShardService.close_view, Retry.SAFE)
class CloseView(_ViewCall[None]):
    pass


# The parts of stages, each on the shard of its queues


@_declare("look_ahead_of_stage", ShardService.precheck_stage, Retry.SAFE)
class PrecheckStage(Call[dict[str, AdmissionResult]]):
    names: list[str]
    count: int
    step: RequestId


@_declare("stage_part", ShardService.stage_part, Retry.BY_REQUEST_ID)
class StagePart(Call[None]):
    token: str
    names: list[str]
    bodies: Sequence[bytes]
    options: Sequence[PublishOptions]
    request: RequestId

    def features(self) -> Sequence[Feature]:
        return feature_levels.of_options(self.options)


@_declare("admit_parts", ShardService.admit_parts, Retry.SAFE)
class AdmitParts(Call[None]):
    tokens: list[str]


@_declare("publish_parts", ShardService.publish_parts, Retry.SAFE)
class PublishParts(Call[None]):
    tokens: list[str]


@_declare("drop_parts", ShardService.drop_parts, Retry.SAFE)
class DropParts(Call[None]):
    tokens: list[str]


# The registry of stages


@_declare("enlist", ShardService.register_stage, Retry.BY_REQUEST_ID)
class RegisterStage(_RegistryCall[None]):
    token: str
    queue: str
    shards: list[int]
    count: int
    request: RequestId


@_declare("look_up_commit", ShardService.precheck_commit, Retry.SAFE)
class PrecheckCommit(_RegistryCall[tuple[StageShards, bool]]):
    tokens: list[str]
    writer: str
    number: int
    step: RequestId


@_declare("decide", ShardService.decide_commit, Retry.BY_REQUEST_ID)
class DecideCommit(_RegistryCall[int | None]):
    tokens: list[str]
    writer: str
    number: int
    request: RequestId


@_declare("decided", ShardService.decided_stages, Retry.SAFE)
class ListDecidedStages(_RegistryCall[StageShards]):
    pass


@_declare("unlist", ShardService.unregister_stages, Retry.SAFE)
class UnregisterStages(_RegistryCall[None]):
    tokens: list[str]


@_declare("abort_listed", ShardService.abort_registered, Retry.SAFE)
class AbortStages(_RegistryCall[StageShards]):
    prefix: str


@_declare("unlisted", ShardService.unregistered_stages, Retry.SAFE)
class FindUnregistered(_RegistryCall[list[str]]):
    tokens: list[str]


# One-time tokens


@_declare("keep_token", ShardService.keep_token, Retry.SAFE)
class KeepToken(_TokenCall[None]):
    digest: bytes


@_declare("redeem_token", ShardService.redeem_token, Retry.SAFE)
class RedeemToken(_TokenCall[bytes | None]):
    pass
