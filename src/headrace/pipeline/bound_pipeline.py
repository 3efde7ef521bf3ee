"""A plan joined to its broker, checkpoint and sinks, and checked against what they already hold."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from hashlib import blake2b
from typing import TYPE_CHECKING, cast

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame

from headrace.client.blocking_client import Client
from headrace.client.values import ReaderInfo
from headrace.errors import CheckpointMismatch, HeadraceError
from headrace.pipeline.checkpoint import Checkpoint, CheckpointState
from headrace.pipeline.dedupe import SeenKeys
from headrace.pipeline.output_files import OutputFiles
from headrace.pipeline.plan import Plan
from headrace.pipeline.sink_limits import SinkLimits
from headrace.pipeline.sinks import Incompatible, TableTarget, Target
from headrace.pipeline.sinks.parquet import ParquetTarget
from headrace.pipeline.sinks.queue import QueueTarget
from headrace.pipeline.spec import Sink
from headrace.spark.claims import Claim, Progress, Reader
from headrace.spark.session import cause_of, require_packages
from headrace.wire.names import is_dead_letter_queue

if TYPE_CHECKING:
    from headrace.pipeline.sinks.delta import DeltaTarget

_RESET = "`headrace pipeline reset`"


class BoundPipeline:
    """All that a run or a maintenance command works with. Making one claims nothing."""

    def __init__(self, plan: Plan, client: Client) -> None:
        self.plan = plan
        self.client = client
        self.spec = spec = plan.spec
        self.reader = Reader(client, spec.source.queue, spec.name)
        self.limits = SinkLimits(plan, client)
        self._owner = f"{spec.source.queue}\0{spec.name}"
        self._check_locations_apart()

        self.archive = self.seen = None
        with self._errors_at("checkpoint"):
            self.checkpoint = Checkpoint(plan.spark, spec.checkpoint_location)
            if spec.dedupe:
                tag = blake2b(repr(self._dedupe_keys()).encode(), digest_size=4).hexdigest()
                files = self._files(f"{self.checkpoint.folder}/seen/{tag}")
                self.seen = SeenKeys(files, plan.dedupe_keys(), spec.dedupe.within)
        if spec.archive:
            with self._errors_at("archive"):
                self.archive = ParquetTarget(self._files(spec.archive), [])
        self.sinks: list[tuple[str, Sink, Target]] = []
        for index, sink in enumerate(spec.sinks):
            repeats = sum(each.queue == sink.queue for each in spec.sinks[:index] if each.queue)
            label = f"{sink.kind} {sink.target}" + (f" ({repeats + 1})" if repeats else "")
            with self._errors_at("sinks", index, sink.kind):
                self.sinks.append((label, sink, self._target(sink, repeats)))

    def check(self) -> None:
        self.check_access()
        self.check_progress()
        self.check_tables()

    def check_access(self) -> None:
        source = self.spec.source
        if is_dead_letter_queue(source.queue) and (source.format != "binary" or self.spec.expect):
            problem = "a dead letter cannot be rejected again; use format binary, with no expect"
            raise self.spec.error(("source", "queue"), problem)
        with self._errors_at("checkpoint"):
            probe = f"{self.checkpoint.folder}/probe-{secrets.token_hex(4)}"
            self.checkpoint.storage.write(probe, b"")
            self.checkpoint.storage.remove([probe])
            if self.seen:
                self.limits.check_names(self.seen.files.folder)
                self.seen.files.check_access()
        if self.archive:
            with self._errors_at("archive"):
                self.limits.check_names(self.archive.files.folder)
                self.archive.check_access()
        for index, (_, sink, target) in enumerate(self.sinks):
            with self._errors_at("sinks", index, sink.kind):
                if not sink.queue:
                    self.limits.check_names(sink.target, self.plan.partitions(sink))
                target.check_access()
                if sink.queue and source.queue in self._reached_from(sink.queue):
                    raise HeadraceError(
                        "this is the source, or copies to it, so it would read its own rows"
                    )

    def check_tables(self) -> None:
        for index, (_, sink, target) in enumerate(self.sinks):
            with self._errors_at("sinks", index, sink.kind):
                try:
                    target.check_schema(self.plan.output_schema)
                except Incompatible as problem:
                    way = "run `headrace pipeline rebuild`" if self.archive else "undo the change"
                    raise HeadraceError(f"{problem}; {way}, or write to a new path") from None

    def check_rebuild(self, force: bool) -> None:
        for index, (_, sink, target) in enumerate(self.sinks):
            if isinstance(target, TableTarget):
                with self._errors_at("sinks", index, sink.kind):
                    target.check_rebuild(force)

    def check_owner(self, saved: CheckpointState) -> None:
        if (saved.queue, saved.reader) != (self.reader.queue, self.reader.name):
            raise CheckpointMismatch(
                f"{self.checkpoint.folder} belongs to the pipeline {saved.reader!r} on "
                f"{saved.queue!r}; give this one a checkpoint of its own"
            )

    def check_progress(self) -> CheckpointState:
        """The checkpoint, if it fits both this pipeline and what the broker knows of it."""
        saved, folder = self.checkpoint.load() or self.blank_checkpoint(), self.checkpoint.folder
        self.check_owner(saved)
        if saved.dedupe_keys and self.seen and saved.dedupe_keys != self._dedupe_keys():
            raise self.spec.error(
                ("dedupe", "keys"),
                f"the checkpoint remembers rows by {', '.join(saved.dedupe_keys)}; undo the "
                f"change, or run {_RESET} to forget them",
            )
        known = self.known_to_broker()
        epoch, acked = (known.epoch, known.acked) if known else (0, 0)
        issued = acked + bool(known and known.claimed)
        if saved.epoch not in (0, epoch) or not acked <= saved.number <= issued:
            found = f"ends at batch {saved.number}" if saved.epoch else "is missing"
            theirs = f"has acked batch {acked}" if saved.epoch in (0, epoch) else "does not know it"
            raise CheckpointMismatch(
                f"the checkpoint in {folder} {found}, but the broker {theirs}; restore the "
                f"checkpoint, or run {_RESET} to go on from where the broker is"
            )
        return saved

    def warnings(self) -> list[str]:
        queue, found = self.reader.queue, []
        stats = self.client.stats(queue)
        others = [each.name for each in self.client.readers(queue) if each.name != self.spec.name]
        if stats.consumers or stats.leased or others:
            who = f"the reader {others[0]!r} takes" if others else "workers take"
            found.append(
                f"{who} messages from {queue!r} too, and this pipeline will not see those; give "
                "it a queue of its own with copy_to: "
                f"headrace configure {queue} --copy-to {queue}-lake"
            )
        if not (stats.published or stats.moved_in or stats.depth):
            # An earlier run on a mistyped queue has made that queue.
            problem = "nothing has been published to" if stats.exists else "there is no queue"
            found.append(f"{problem} {queue!r} yet{self._similar_queue()}")
        if stats.paused:
            found.append(f"{queue!r} is paused, so nothing will be read")
        if operations := self.plan.across_rows:
            found.append(
                f"the transform has {' and '.join(operations)}, but sees one batch at a time, so "
                "each batch appends a partial result; do that where the table is read"
            )
        return found + self._warnings_of_gaps()

    def rows_for(self, sink: Sink, output: DataFrame) -> DataFrame:
        return self.limits.guarded(sink, self.plan.for_sink(sink, output))

    def hold_reader(self, done: Progress) -> Claim | None:
        """Keep other runs out, and tidy up after the last. Returns the open claim, if any."""
        claim = self.reader.advance(done, max_messages=0)
        held = self.known_to_broker() is not None  # Until its first claim, there is none to hold.
        for _, _, target in self.sinks:
            target.recover(held)
        for owner in (self.archive, self.seen):
            if owner:
                owner.files.recover(held)
        return claim

    def known_to_broker(self) -> ReaderInfo | None:
        readers = self.client.readers(self.reader.queue)
        return next((each for each in readers if each.name == self.reader.name), None)

    def blank_checkpoint(self) -> CheckpointState:
        """A Delta table is rebuilt whole, so rows already in it make the archive incomplete."""
        in_use = any(
            cast("DeltaTarget", target).has_rows() for _, sink, target in self.sinks if sink.delta
        )
        return CheckpointState(
            self.reader.queue, self.reader.name, archive=None if in_use else self.spec.archive
        )

    def advanced(
        self, saved: CheckpointState, progress: Progress, read: int = 0
    ) -> CheckpointState:
        """The checkpoint once this pipeline, as it is now, has come so far."""
        return replace(
            saved,
            **progress._asdict(),
            dedupe_keys=self._dedupe_keys(),
            archive=saved.archive if saved.archive == self.spec.archive else None,
            archived=saved.archived + read if self.spec.archive else 0,
        )

    def _warnings_of_gaps(self) -> list[str]:
        """Of sinks that may lack rows, or disagree with each other."""
        saved = self.checkpoint.load() or CheckpointState(self.reader.queue, self.reader.name)
        remedy = "`headrace pipeline rebuild` mends the tables" if self.archive else "check them"
        found = [
            f"{label} lacks batches that this pipeline has already written, so it is new or was "
            f"restored, and may have a gap in its rows; {remedy}"
            for label, sink, target in self.sinks
            if sink.delta and saved.number and not cast("DeltaTarget", target).has(saved.progress)
        ]
        may_vary = self.spec.transform or any(sink.where for sink in self.spec.sinks)
        known = self.known_to_broker()
        if may_vary and len(self.sinks) > 1 and known and known.claimed:
            batch = Progress(known.epoch, known.acked + 1)
            if batch != saved.progress and self.checkpoint.load_rejects(batch) is not None:
                found.append(
                    f"batch {batch.number} may be in some sinks already, and the others will get "
                    "what the pipeline makes of it now; if the file or a lookup has changed, or "
                    f"its SQL uses the clock or chance, their rows may disagree; {remedy}"
                )
        return found

    def _similar_queue(self) -> str:
        used = [each.name for each in self.client.queues() if each.published or each.depth]
        close = get_close_matches(self.reader.queue, used, n=1, cutoff=0.75)
        return f"; did you mean {close[0]!r}?" if close else ""

    def _reached_from(self, queue: str) -> list[str]:
        reached = [queue]
        for name in reached:
            reached += [each for each in self.client.settings(name).copy_to if each not in reached]
        return reached

    def _dedupe_keys(self) -> list[str]:
        schema = self.plan.decoded_schema
        return [
            f"{key.lower()} {schema[key].dataType.simpleString()}"
            for key in self.plan.dedupe_keys()
        ]

    def _files(self, location: str) -> OutputFiles:
        return OutputFiles(self.plan.spark, self.spec.resolve(location), self._owner)

    def _target(self, sink: Sink, repeats: int) -> Target:
        if sink.queue:
            return QueueTarget(self.client, sink.queue, sink.key, f"{self._owner}\0{repeats}")
        if sink.parquet:
            return ParquetTarget(self._files(sink.parquet), self.plan.partitions(sink))
        require_packages("deltalake")
        from headrace.pipeline.sinks.delta import DeltaTarget

        return DeltaTarget(
            self._files(sink.target), self.plan.partitions(sink), self.plan.output_schema
        )

    def _check_locations_apart(self) -> None:
        spec = self.spec
        places: list[tuple[tuple[str | int, ...], str]] = [
            (("checkpoint",), spec.checkpoint_location)
        ]
        places += [(("archive",), spec.archive)] if spec.archive else []
        places += [
            (("sinks", n, s.kind), s.target) for n, s in enumerate(spec.sinks) if not s.queue
        ]
        folders = [os.path.normpath(spec.resolve(location)) + "/" for _, location in places]
        for index, folder in enumerate(folders):
            for other in folders[:index]:
                if folder.startswith(other) or other.startswith(folder):
                    raise spec.error(places[index][0], f"this overlaps {other}; keep them apart")

    @contextmanager
    def _errors_at(self, *keys: str | int) -> Iterator[None]:
        """Report a failure at this place in the pipeline file."""
        try:
            yield
        except OSError as error:
            raise self.spec.error(keys, f"cannot use it: {error}") from error
        except (HeadraceError, PySparkException, Py4JError) as error:
            raise self.spec.error(keys, cause_of(error)) from error
