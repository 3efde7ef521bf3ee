"""Parsing dates and times as people send them. What could mean two things is refused."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import ROUND_FLOOR, Decimal
from email.utils import parsedate_to_datetime

UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}

_DECIMAL_PLACES = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_UNIT_BY_DIGITS = {10: "s", 13: "ms", 16: "us", 19: "ns"}  # True from the year 2001 on.
_EPOCH = datetime.fromtimestamp(0, UTC)
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    spelling: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for spelling in (name, name[:3])
}
_DATES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
        r"(?P<one>\d\d?)(?P<mark>[-/])(?P<other>\d\d?)(?P=mark)(?P<year>\d{4})",
        r"(?P<day>\d\d?)[- ](?P<month>[a-z]+)\.?[- ](?P<year>\d{4})",
        r"(?P<month>[a-z]+)\.? (?P<day>\d\d?),? (?P<year>\d{4})",
    )
]
_TIME = re.compile(
    r"(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r"(?: ?(?P<half>[ap])m)? ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?[0-5]\d)?(?: utc)?)?",
    re.ASCII,
)
_COMPACT = re.compile(r"(19|20)\d{6}(t\d{6}(\.\d+)?(z|[-+]\d{4})?)?", re.ASCII)
_HTTP = re.compile(
    r"[a-z]{3}, \d\d? [a-z]{3} \d{4} \d\d:\d\d(:\d\d)? (gmt|utc|[-+]\d{4})", re.ASCII
)
_SINCE_EPOCH = re.compile(r"([1-9]\d{9}(?:\d{3}){0,3})(\.\d+)?", re.ASCII)
_NUMBER = re.compile(r"[-+\u2212]?\d+(\.\d*)?(e[-+]?\d{1,2})?", re.ASCII)


class Ambiguous(ValueError):
    """The text could mean more than one date or time."""


def parse(
    text: str,
    pattern: str | None,
    unit: str | None = None,
    on_guess: Callable[[str], None] = lambda unit: None,
) -> datetime:
    """With a time zone if the text has one. Raises ValueError or OverflowError.

    A number counts from 1970 in `unit`. Without one, `on_guess` is told what its length suggests.
    """
    if pattern:
        with suppress(ValueError):
            return datetime.strptime(text.strip(), pattern)
    text = text.strip().lower()
    if unit and is_number(text):
        return _since_epoch(text, unit)
    if match := _SINCE_EPOCH.fullmatch(text):
        on_guess(guess := _UNIT_BY_DIGITS[len(match[1])])
        return _since_epoch(text, guess)
    if _COMPACT.fullmatch(text):
        return datetime.fromisoformat(text.upper())
    if _HTTP.fullmatch(text):
        return parsedate_to_datetime(text.replace("-0000", "+0000"))
    for date_form in _DATES:
        if match := date_form.match(text):
            return _at_time(_day(match.groupdict()), text[match.end() :])
    raise ValueError(text)


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.strip().lower()))


def _since_epoch(number: str, unit: str) -> datetime:
    count = Decimal(number.replace("\u2212", "-"))
    microseconds = count.scaleb(6 - _DECIMAL_PLACES[unit]).to_integral(ROUND_FLOOR)
    return _EPOCH + timedelta(microseconds=int(microseconds))


def _day(parts: dict[str, str]) -> datetime:
    if "one" in parts:
        month, day = sorted((int(parts["one"]), int(parts["other"])))
        if month != day and day <= 12:
            raise Ambiguous
    else:
        name = parts["month"]
        month, day = int(name) if name.isdigit() else _MONTH_NUMBERS.get(name, 0), int(parts["day"])
    return datetime(int(parts["year"]), month, day)


def _at_time(day: datetime, text: str) -> datetime:
    if not text:
        return day
    if not (time := _TIME.fullmatch(text)):
        raise ValueError(text)
    hour = int(time["hour"])
    if time["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(text)
        hour = hour % 12 + 12 * (time["half"] == "p")
    zone = None
    if time["zone"]:
        offset = time["zone"].removesuffix(" utc") if time["zone"][0] in "+-" else "Z"
        zone = datetime.fromisoformat(f"2000-01-01T00:00{offset}").tzinfo
    microsecond = int((time["fraction"] or "").ljust(6, "0")[:6])
    second = int(time["second"] or 0)
    return day.replace(
        hour=hour, minute=int(time["minute"]), second=second, microsecond=microsecond, tzinfo=zone
    )
