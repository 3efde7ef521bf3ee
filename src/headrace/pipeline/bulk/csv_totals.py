"""Telling a spreadsheet's row of totals from a row of data that happens to say `Total`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation

import pyarrow as pa
import pyarrow.compute as pc

from headrace.pipeline.bulk.csv_numbers import as_plain_numbers

_LABEL = (
    r"(?i)^\s*((grand|sub)[ -]?)?(totals?|sum|summe|gesamt(summe)?|totale|totaal|summa|suma|"
    r"total général|итого|合計|合计|总计)\s*:?\s*$"
)


def labelled_total(columns: list[pa.Array]) -> pa.Array:
    """For each row, whether its first filled cell is such a word, and a later one has a digit."""
    labelled = pc.match_substring_regex(pc.coalesce(*columns), _LABEL).fill_null(False)
    if not labelled.true_count:
        return labelled
    cells = pc.binary_join_element_wise(*columns, "", null_handling="replace")
    return pc.and_(labelled, pc.match_substring_regex(cells, "[0-9]"))


@dataclass
class Totals:
    """The rows of a file that are labelled as totals."""

    count: int = 0
    line: int = 0  # Of the last of them, whose cells follow.
    cells: list[pa.Array] = field(default_factory=list)
    end_the_file: bool = False
    _blank_in_totals: set[int] = field(default_factory=set)
    _blank_in_data: set[int] = field(default_factory=set)

    def set_aside(self, lines: list[int], columns: list[pa.Array]) -> list[pa.Array]:
        """Takes note of a chunk's totals, and returns its other rows."""
        labelled = labelled_total(columns)
        self.end_the_file = labelled[-1].as_py()
        if labelled.true_count:
            totals = [cells.filter(labelled) for cells in columns]
            columns = [cells.filter(pc.invert(labelled)) for cells in columns]
            self.count += labelled.true_count
            self.line = lines[pc.indices_nonzero(labelled)[-1].as_py()]
            self.cells = [cells[-1:] for cells in totals]
            self._blank_in_totals |= _with_blanks(totals)
        self._blank_in_data |= _with_blanks(columns)
        return columns

    @property
    def look_like_data(self) -> bool:
        """They fill every column that all other rows do."""
        return self._blank_in_totals <= self._blank_in_data

    def add_up(self, data: Iterable[list[pa.Array]], marks: dict[int, str]) -> bool:
        """Whether there is one, at the end, with a column's sum to the digits that it shows."""
        if self.count != 1 or not self.end_the_file:
            return False
        claimed = {
            index: number
            for index, mark in marks.items()
            if (number := _number(self.cells[index], mark))
        }
        sums = dict.fromkeys(claimed, Decimal())
        for columns in data:
            for index in sums:
                numbers = as_plain_numbers(columns[index], marks[index]).drop_null()
                sums[index] += sum(map(Decimal, numbers.to_pylist()))
        return any(
            2 * abs(sums[index] - number) <= Decimal(10) ** int(number.as_tuple().exponent)
            for index, number in claimed.items()
        )


def _with_blanks(columns: list[pa.Array]) -> set[int]:
    return {index for index, cells in enumerate(columns) if cells.null_count}


def _number(cell: pa.Array, mark: str) -> Decimal | None:
    try:
        number = Decimal(as_plain_numbers(cell, mark)[0].as_py() or "")
    except InvalidOperation:
        return None
    return number if number.is_finite() and abs(number.adjusted()) < 100 else None
