"""What FSMQ's two files hold: its configuration in YAML, and its ACL in JSON."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from headrace.broker.grants import Key, Right, digest_of
from headrace.errors import InvalidArgument
from headrace.protocols.compat.fsmq.webhooks import Hook
from headrace.server.key_sources import Access
from headrace.yaml_file import Keys, YamlFile, explain, read_text

_CONSUMER = {Right.CONSUME: ["*"], Right.PURGE: ["*"]}
_PRODUCER = _CONSUMER | {Right.PUBLISH: ["*"]}


class _Section(BaseModel, extra="allow"):
    @model_validator(mode="before")
    @classmethod
    def _in_any_letter_case(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key.lower(): value for key, value in given.items() if value is not None}

    def unknown_keys(self) -> Iterator[Keys]:
        yield from ([key] for key in self.model_extra or ())
        for name, value in self:
            if isinstance(value, _Section):
                yield from ([name, *keys] for keys in value.unknown_keys())
            elif isinstance(value, list):
                for index, each in enumerate(value):
                    for keys in each.unknown_keys():
                        yield [name, index, *keys]


class _Network(_Section):
    port: str = ""
    route_prefix: str = ""


class _Pool(_Section):
    queue: str = ""
    token: str = ""


class _Entry(_Section):
    name: str = ""
    username: str = ""
    key: Annotated[str, Field(min_length=1)]
    producer: bool = False


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a URL that begins with http:// or https://")
    return url


class _Header(_Section):
    key: Annotated[str, Field(pattern=r"^[\w!#$%&'*+.^`|~-]+$")]
    value: Annotated[str, Field(pattern=r"^[^\r\n\x00]*$")] = ""


class _Webhook(_Section):
    name: str = ""
    queue: str
    url: Annotated[str, AfterValidator(_check_url)]
    data: str = ""
    headers: list[_Header] = []

    def hook(self) -> Hook:
        headers = [(each.key, each.value.strip()) for each in self.headers]
        return Hook(self.name or self.queue, self.queue, self.url, self.data, headers)


class Content(_Section):
    network: _Network = _Network()
    pool: _Pool = _Pool()
    acl: list[_Entry] = []
    webhook: list[_Webhook] = []


def read_config(path: Path) -> tuple[YamlFile, Content]:
    file = YamlFile(path)
    return file, file.validate(Content, ())


def keys_in_config(path: Path) -> Access:
    return _access(read_config(path)[1].acl)


def keys_in_json(path: Path) -> Access:
    return _access(_read_json(path).acl)


def unknown_in_json(path: Path) -> list[str]:
    return [_locate(path, keys) for keys in _read_json(path).unknown_keys()]


def _read_json(path: Path) -> Content:
    try:
        entries = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"{path}:{error.lineno}: this is not JSON: {error.msg}") from None
    if not isinstance(entries, list):
        raise InvalidArgument(f"{path}: expected a list of objects with name, key and producer")
    try:
        return Content(acl=entries)
    except ValidationError as invalid:
        keys, problem = explain(invalid, ())
        raise InvalidArgument(f"{_locate(path, keys)}: {problem}") from None


def _locate(path: Path, keys: Keys) -> str:
    _, index, *field = keys
    return ": ".join([str(path), f"entry {int(index) + 1}", *map(str, field)])


def _access(entries: list[_Entry]) -> Access:
    """A key that is listed twice is a producer's if either entry says so."""
    return Access(
        [
            Key(
                each.name or each.username or "unnamed",
                digest_of(each.key.encode(errors="replace")),
                _PRODUCER if each.producer else _CONSUMER,
            )
            for each in sorted(entries, key=lambda each: each.producer)
        ]
    )
