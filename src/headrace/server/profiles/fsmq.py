"""FSMQ's variables and its two files: its configuration in YAML, and its ACL in JSON."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from headrace.broker.grants import Key, Right, digest_of
from headrace.errors import InvalidArgument
from headrace.protocols.compat.fsmq.webhooks import Hook
from headrace.server.config_sources import (
    ConfigValue,
    Layer,
    Profile,
    is_missing,
    read_flags,
    read_variables,
)
from headrace.server.keys_file import KeySet, KeySource
from headrace.yaml_file import Keys, YamlFile, explain, read_text

_CONSUMER = {Right.CONSUME: ["*"], Right.PURGE: ["*"]}
_PRODUCER = _CONSUMER | {Right.PUBLISH: ["*"]}

_IN_FILE = {
    "FSMQ_APP_PORT": ("network", "port"),
    "FSMQ_ROUTE_PREFIX": ("network", "route_prefix"),
    "FSMQ_QUEUE_POOL_PATH": ("pool", "queue"),
    "FSMQ_TOKEN_POOL_PATH": ("pool", "token"),
}
_DATA_FOLDER = ".headrace"  # In the pool, where it is on the volume that was FSMQ's.
_USUAL_FILE = Path("/etc/fsmq/fsmq.yaml")
_LOG_LEVELS = ("debug", "info", "warn", "warning", "error")


class _Section(BaseModel, extra="allow"):
    """A part of FSMQ's configuration. As there, keys may be in any letter case."""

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
    """One key in the ACL."""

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


class FsmqConfig(_Section):
    """The content of fsmq.yaml."""

    network: _Network = _Network()
    pool: _Pool = _Pool()
    acl: list[_Entry] = []
    webhook: list[_Webhook] = []


def read_config(path: Path) -> tuple[YamlFile, FsmqConfig]:
    file = YamlFile(path)
    return file, file.validate(FsmqConfig, ())


def keys_in_config(path: Path) -> KeySet:
    return _access(read_config(path)[1].acl)


def keys_in_json(path: Path) -> KeySet:
    return _access(_read_json(path).acl)


def unknown_in_json(path: Path) -> list[str]:
    return [_locate(path, keys) for keys in _read_json(path).unknown_keys()]


def _read_json(path: Path) -> FsmqConfig:
    try:
        entries = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"{path}:{error.lineno}: this is not JSON: {error.msg}") from None
    if not isinstance(entries, list):
        raise InvalidArgument(f"{path}: expected a list of objects with name, key and producer")
    try:
        return FsmqConfig(acl=entries)
    except ValidationError as invalid:
        keys, problem = explain(invalid, ())
        raise InvalidArgument(f"{_locate(path, keys)}: {problem}") from None


def _locate(path: Path, keys: Keys) -> str:
    _, index, *field = keys
    return ": ".join([str(path), f"entry {int(index) + 1}", *map(str, field)])


def _access(entries: list[_Entry]) -> KeySet:
    """A key that is listed twice is a producer's if either entry says so."""
    return KeySet(
        [
            Key(
                each.name or each.username or "unnamed",
                digest_of(each.key.encode(errors="replace")),
                _PRODUCER if each.producer else _CONSUMER,
            )
            for each in sorted(entries, key=lambda each: each.producer)
        ]
    )


def read(arguments: Sequence[str]) -> Profile:
    read_flags(arguments, [])
    profile = Profile("fsmq", defaults={"http_addr": ":8080"})
    variables = read_variables([*_IN_FILE, "FSMQ_ACL_FILE", "FSMQ_CONFIG_FILE", "FSMQ_LOG_LEVEL"])
    if given := variables.get("FSMQ_CONFIG_FILE"):
        profile.file = _adopt(profile, _read_file(profile, Path(given.value)))
    elif not is_missing(_USUAL_FILE):
        profile.file = _adopt(profile, _read_file(profile, _USUAL_FILE))
    profile.variables = _adopt(profile, variables)
    if given := variables.get("FSMQ_ACL_FILE"):
        profile.key_sources = [KeySource(Path(given.value), keys_in_json)]
        profile.ignored += unknown_in_json(Path(given.value))
    return profile


def _read_file(profile: Profile, path: Path) -> Layer:
    """Returns its settings under the names of their variables."""
    file, content = read_config(path)
    profile.ignored += [file.locate(keys) for keys in content.unknown_keys()]
    profile.fsmq_hooks = [each.hook() for each in content.webhook]
    if "acl" in content.model_fields_set:
        profile.key_sources = [KeySource(path, keys_in_config)]
    return {
        variable: ConfigValue(value, file.locate([section, key]))
        for variable, (section, key) in _IN_FILE.items()
        if (value := getattr(getattr(content, section), key))
    }


def _adopt(profile: Profile, theirs: Layer) -> Layer:
    layer = {}
    if port := theirs.get("FSMQ_APP_PORT"):
        layer["http_addr"] = port
    if prefix := theirs.get("FSMQ_ROUTE_PREFIX"):
        if not prefix.value.isprintable():
            raise InvalidArgument(f"{prefix.source}: this is not a path")
        profile.fsmq_prefix = prefix.value
    if pool := theirs.get("FSMQ_QUEUE_POOL_PATH"):
        profile.fsmq_pool = Path(pool.value)
        layer["data_dir"] = pool._replace(value=profile.fsmq_pool / _DATA_FOLDER)
    if tokens := theirs.get("FSMQ_TOKEN_POOL_PATH"):
        profile.ignored.append(tokens.source)
    if (level := theirs.get("FSMQ_LOG_LEVEL")) and level.value.lower() in _LOG_LEVELS:
        layer["log_level"] = level
    elif level:  # FSMQ takes any word, and heeds only `debug`.
        profile.ignored.append(level.source)
    return layer
