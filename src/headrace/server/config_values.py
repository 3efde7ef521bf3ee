"""Settings from one source, each with the place that it came from, for its error."""

from collections.abc import Iterable
from typing import Any, NamedTuple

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
