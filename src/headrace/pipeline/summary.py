"""What a run did."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Summary:
    """read = passed + rejected + duplicates. A batch counts in the run that finishes it."""

    read: int = 0
    passed: int = 0
    rejected: int = 0
    duplicates: int = 0
    batches: int = 0
    written: Counter[str] = field(default_factory=Counter)  # Rows, by sink.
    unknown_fields: Counter[str] = field(default_factory=Counter)  # Messages, by field.

    def add(self, other: "Summary") -> None:
        self.read += other.read
        self.passed += other.passed
        self.rejected += other.rejected
        self.duplicates += other.duplicates
        self.batches += other.batches
        self.written.update(other.written)
        self.unknown_fields.update(other.unknown_fields)
        # Keys can be data, and then there is no end to them.
        self.unknown_fields = Counter(dict(self.unknown_fields.most_common(MAX_UNKNOWN_FIELDS)))


MAX_UNKNOWN_FIELDS = 100
