"""The sources of the broker's settings, kept apart for precedence and so errors can name them."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from headrace.errors import InvalidArgument
from headrace.name_matching import suggestion
from headrace.protocols.compat.fsmq.webhooks import Hook
from headrace.server.keys_file import KeySource
from headrace.yaml_file import YamlFile


class ConfigValue(NamedTuple):
    """A value as it was given, and where, so that an error can point at it."""

    value: Any
    source: str  # Like `--data-dir`, `HEADRACE_DATA_DIR` or `broker.yaml:3: data_dir`.


Layer = dict[str, ConfigValue]


def layer_of(file: YamlFile, paths: Iterable[str]) -> Layer:
    """The values of the keys in `paths` are taken as relative to the file."""
    layer = {key: ConfigValue(value, file.locate([key])) for key, value in file.content.items()}
    for key in layer.keys() & paths:
        if isinstance(layer[key].value, str):
            layer[key] = layer[key]._replace(value=file.resolve(layer[key].value))
    return layer


@dataclass
class Profile:
    """Another broker's settings in our terms, kept apart by source so that precedence holds."""

    name: str = ""
    flags: Layer = field(default_factory=dict)
    variables: Layer = field(default_factory=dict)
    file: Layer = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)  # The sources of what has no meaning here.
    missing_file: Path | None = None  # It was named, and the old broker would go on without it.
    key_sources: list[KeySource] = field(default_factory=list)
    pong: str = "PONG"
    fsmq_prefix: str = ""
    fsmq_pool: Path | None = None
    fsmq_hooks: list[Hook] = field(default_factory=list)

    def translate(self, theirs: Layer, ours: Mapping[str, str | None]) -> Layer:
        """Under Headrace's names. A setting without one is noted as ignored."""
        self.ignored += [each.source for name, each in theirs.items() if not ours.get(name)]
        return {own: each for name, each in theirs.items() if (own := ours.get(name))}


def is_missing(path: Path) -> bool:
    """A file that is only out of reach is not, so that reading it says what is wrong."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def read_variables(names: Collection[str]) -> Layer:
    return {name: ConfigValue(os.environ[name], name) for name in names if os.environ.get(name)}


def read_flags(
    arguments: Sequence[str], names: Collection[str], switches: Collection[str] = ()
) -> Layer:
    """As Go reads them: with one dash or two, as `-x v` or `-x=v`. A switch needs no value."""
    flags, words = {}, iter(arguments)
    for word in words:
        spelled, equals, value = word.partition("=")
        name = spelled.lstrip("-")
        if name not in names or name == spelled:
            hint = suggestion(spelled, [f"-{each}" for each in names]) if names else ""
            raise InvalidArgument(
                f"unknown flag {spelled!r}; {hint or 'see `headrace serve --help`'}"
            )
        following = value if equals else "true" if name in switches else next(words, None)
        if following is None:
            raise InvalidArgument(f"{spelled} needs a value")
        flags[name] = ConfigValue(following, spelled)
    return {name: each for name, each in flags.items() if each.value}


def parse_switch(given: ConfigValue) -> bool:
    text = str(given.value).lower()
    if text not in ("1", "t", "true", "0", "f", "false"):
        raise InvalidArgument(f"{given.source}: must be true or false")
    return text in ("1", "t", "true")
