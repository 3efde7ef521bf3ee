"""What a pipeline file may say. Python's `Pipeline` takes the same keys."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from headrace.errors import InvalidArgument
from headrace.name_matching import composed
from headrace.pipeline import locations
from headrace.wire.units import parse_duration, parse_size
from headrace.yaml_file import Keys, YamlFile, explain

_NAME = re.compile(r"\w[\w .-]{0,49}")


def _seconds(value: object) -> float:
    return (
        parse_duration(str(value.total_seconds() if isinstance(value, timedelta) else value)) / 1000
    )


def _listed(value: object) -> object:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _zone(name: str) -> str:
    try:
        return name if name == "UTC" else ZoneInfo(name).key
    except (ZoneInfoNotFoundError, ValueError):
        raise ValueError(f"{name!r} is not a time zone; write it like Europe/London") from None


def _pattern(pattern: str) -> str:
    try:
        if "%Z" in pattern or not re.search("%[Yy]", pattern):  # strptime reads %Z and drops it.
            raise ValueError
        datetime.strptime(datetime.now(UTC).strftime(pattern), pattern)
    except (ValueError, re.error):
        raise ValueError(
            "write a strptime pattern with a year, like %d/%m/%Y %H:%M, and a zone as %z"
        ) from None
    return pattern


def _name(name: str) -> str:
    if _NAME.fullmatch(name):
        return name  # As it is, since a reader and a checkpoint may already go by it.
    name = composed(name)
    letters = "".join(each for each in name if not unicodedata.category(each).startswith("M"))
    if not _NAME.fullmatch(letters) or len(name) > 50:
        raise ValueError("use up to 50 letters, digits, spaces, dots and dashes")
    return name


_Text = Annotated[str, Field(min_length=1)]
_Location = Annotated[
    str,
    BeforeValidator(lambda path: str(path) if isinstance(path, Path) else path),
    Field(min_length=1),
]
_Seconds = Annotated[float, BeforeValidator(_seconds)]
_Names = Annotated[list[_Text], BeforeValidator(_listed)]
_Metadata = Literal[
    "id", "queue", "key", "headers", "priority", "attempt", "redrives", "published_at", "claimed_at"
]


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_by_name=True)


class Source(_Model):
    """The queue that a pipeline reads, how to decode its bodies, and the most to take at once."""

    queue: _Text
    format: Literal["json", "csv", "text", "binary"] = "json"
    metadata: Annotated[list[_Metadata], BeforeValidator(_listed)] = []
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] = ","
    timezone: Annotated[str, AfterValidator(_zone)] = "UTC"
    timestamp_format: Annotated[str, AfterValidator(_pattern)] | None = None
    epoch_unit: Literal["s", "ms", "us", "ns"] | None = None
    max_messages: Annotated[int, Field(gt=0, le=1_000_000)] = 1_000_000
    max_bytes: Annotated[int, BeforeValidator(lambda size: parse_size(str(size)))] = 256 * 2**20


class Dedupe(_Model):
    """Drop a row whose `keys` were already seen in the last `within` seconds."""

    keys: Annotated[_Names, Field(min_length=1)]
    within: Annotated[_Seconds, Field(gt=0)] = 3600


class Sink(_Model):
    """Where rows go: a Parquet folder, a Delta table or a queue. `where` chooses which rows."""

    parquet: _Location | None = None
    delta: _Location | None = None
    queue: _Text | None = None
    where: _Text | None = None
    partition_by: _Names = []
    key: _Text | None = None

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if [self.parquet, self.delta, self.queue].count(None) != 2:
            raise ValueError("a sink is one of `parquet: PATH`, `delta: PATH` or `queue: NAME`")
        if self.partition_by if self.queue else self.key:
            raise ValueError("partition_by is for tables, and key is for queues")
        return self

    @property
    def kind(self) -> str:
        return "parquet" if self.parquet else "delta" if self.delta else "queue"

    @property
    def target(self) -> str:
        return self.parquet or self.delta or self.queue or ""


class PythonTransform(_Model):
    """A function from one DataFrame to another, or its name as `module:function`."""

    python: str | Callable[..., Any]


class Spec(_Model):
    """A whole pipeline as the user described it, checked as far as it can be without Spark."""

    name: Annotated[str, AfterValidator(_name)]
    source: Source
    every: _Seconds = 1
    checkpoint: _Location | None = None
    archive: _Location | None = None
    columns: _Text | None = Field(None, alias="schema")  # pydantic has a `schema` of its own.
    expect: dict[str, _Text] = {}
    dedupe: Dedupe | None = None
    lookups: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], _Location] = {}
    transform: str | PythonTransform | None = None
    sinks: Annotated[list[Sink], Field(min_length=1)]

    _file: YamlFile | None = PrivateAttr(None)
    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @field_validator("columns", mode="before")
    @classmethod
    def _join_columns(cls, value: object) -> object:
        """The schema may also be a list of `name type`, or a map of name to type."""
        if isinstance(value, Mapping):
            return ", ".join(f"`{name}` {kind}" for name, kind in value.items())
        return ", ".join(map(str, value)) if isinstance(value, list) else value

    @field_validator("transform", mode="before")
    @classmethod
    def _read_transform(cls, value: object) -> object:
        if isinstance(value, Mapping) and value.keys() != {"python"}:
            raise ValueError('write SQL here, or {python: "module:function"}')
        return {"python": value} if callable(value) else value

    @classmethod
    def read(cls, path: Path) -> Self:
        file = YamlFile(path)
        return cls.build(file.content, file)

    @classmethod
    def build(cls, content: Mapping[str, Any], file: YamlFile | None = None) -> Self:
        try:
            spec = cls.model_validate(content, by_name=False, by_alias=True)
        except ValidationError as invalid:
            keys, problem = explain(invalid, _keys_beside(invalid))
            raise InvalidArgument(f"{_locate(file, keys)}: {problem}") from None
        spec._file = file
        spec._folder = file.resolve(".") if file else Path.cwd()
        return spec

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def checkpoint_location(self) -> str:
        return self.resolve(self.checkpoint or f"checkpoints/{self.name}")

    def resolve(self, location: str) -> str:
        return locations.resolve(location, self._folder)

    def error(self, keys: Keys, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{_locate(self._file, keys)}: {problem}")


def _locate(file: YamlFile | None, keys: Keys) -> str:
    return file.locate(keys) if file else ".".join(map(str, keys))


def _keys_beside(invalid: ValidationError) -> Sequence[str]:
    """The keys that are allowed where the first unknown one stands."""
    places = [each["loc"] for each in invalid.errors() if each["type"] == "extra_forbidden"]
    parent = str(places[0][0]) if places and len(places[0]) > 1 else ""
    models: dict[str, type[BaseModel]] = {"source": Source, "sinks": Sink, "dedupe": Dedupe}
    return [field.alias or name for name, field in models.get(parent, Spec).model_fields.items()]
