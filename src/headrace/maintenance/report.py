"""What an inspection of a data folder found."""

from dataclasses import dataclass, field

from headrace.core.index.run import Run
from headrace.wire.ids import format_id


@dataclass(slots=True)
class Loss:
    """Messages with consecutive ids. The ids are None if they were lost too."""

    queue: str
    count: int
    cause: str
    first_id: str | None = None
    last_id: str | None = None


@dataclass(slots=True)
class Report:
    queues: int = 0
    messages: int = 0  # That can be read.
    damage: list[str] = field(default_factory=list)
    lost: list[Loss] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_damage(self, problem: str) -> None:
        if problem not in self.damage:
            self.damage.append(problem)

    def add_loss(self, queue: str, run: Run, cause: str) -> None:
        serial, writer = run.origin.serial, run.origin.writer
        last = self.lost[-1] if self.lost else Loss("", 0, "")
        if (last.queue, last.cause, last.last_id) != (queue, cause, format_id(serial - 1, writer)):
            self.lost.append(last := Loss(queue, 0, cause, format_id(serial, writer)))
        last.count += len(run)
        last.last_id = format_id(serial + len(run) - 1, writer)
