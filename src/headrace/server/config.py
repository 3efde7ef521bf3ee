"""The broker's configuration. Flags beat `HEADRACE_*` variables, which beat the YAML file."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from headrace.core.settings import Limits
from headrace.errors import InvalidArgument
from headrace.wire.address import DEFAULT_HOST, DEFAULT_PORT, Address
from headrace.wire.units import parse_duration, parse_size
from headrace.yaml_file import YamlFile, explain

_Milliseconds = Annotated[int, BeforeValidator(lambda value: parse_duration(str(value)))]
_Size = Annotated[int, BeforeValidator(lambda value: parse_size(str(value))), Field(gt=0)]
_RequestSize = Annotated[_Size, Field(le=2**30)]  # A frame's length has 32 bits.
_Count = Annotated[int, Field(gt=0)]
_Address = Annotated[Address, NoDecode, BeforeValidator(lambda value: Address.parse(str(value)))]
_LIMITS = Limits()


class Config(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="HEADRACE_", env_ignore_empty=True, extra="forbid")

    data_dir: Path = Path("headrace-data")
    resp_addr: _Address = Address(DEFAULT_HOST, DEFAULT_PORT)
    allow_anonymous: bool = False
    shutdown_timeout: _Milliseconds = Field(default="15s")  # type: ignore[assignment]
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["auto", "json", "text"] = "auto"
    segment_size: Annotated[_RequestSize, Field(ge=4096)] = 64 * 2**20
    min_free_disk: _Size = 256 * 2**20
    max_body: _RequestSize = _LIMITS.max_body
    max_headers: _RequestSize = _LIMITS.max_headers
    max_request: _RequestSize = _LIMITS.max_request
    max_unsent: _RequestSize = _LIMITS.max_unsent
    max_queues: _Count = _LIMITS.max_queues
    max_connections: _Count = _LIMITS.max_connections
    max_messages: _Count = _LIMITS.max_messages
    max_dedup_ids: _Count = _LIMITS.max_dedup_ids

    @property
    def limits(self) -> Limits:
        return Limits(**{field.name: getattr(self, field.name) for field in fields(Limits)})


def load(path: Path | None, flags: Mapping[str, Any]) -> Config:
    file = YamlFile(path) if path else None
    given = {name: value for name, value in flags.items() if value is not None}
    variables = EnvSettingsSource(Config)()
    from_file = dict(file.content) if file else {}
    if file and isinstance(from_file.get("data_dir"), str):
        from_file["data_dir"] = file.resolve(from_file["data_dir"])
    for name in from_file:
        if file and name.startswith("_"):  # pydantic-settings would take it for its own option.
            raise InvalidArgument(f"{file.locate([name])}: unknown key")
    try:
        return Config(**{**from_file, **variables, **given})
    except ValidationError as invalid:
        keys, problem = explain(invalid, Config.model_fields)
        name = str(keys[0])
        if name in given:
            source = "--" + name.replace("_", "-")
        elif file and name not in variables:
            source = file.locate(keys)
        else:
            source = "HEADRACE_" + name.upper()
        raise InvalidArgument(f"{source}: {problem}") from None
