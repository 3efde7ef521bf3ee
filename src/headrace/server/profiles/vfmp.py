"""VFMP's settings. Its `-config` and our `--config` are one file, which may hold keys of both."""

from collections.abc import Sequence
from pathlib import Path

from headrace.server.config import PATH_KEYS, Config
from headrace.server.config_sources import (
    Layer,
    Profile,
    is_missing,
    layer_of,
    read_flags,
    read_variables,
)
from headrace.yaml_file import YamlFile

_SAME = ("http_addr", "log_level", "log_path", "read_timeout", "shutdown_timeout")
_VARIABLES = {name.upper(): name for name in _SAME} | {
    "TCP_ADDR": "grpc_addr",
    "PPROF_ADDR": "metrics_addr",
    "WRITE_TIMEOUT": None,
}
_RENAMED = {"tcp_addr": "grpc_addr", "pprof_addr": "metrics_addr"}
_LISTENERS = {"http_addr", "grpc_addr", "metrics_addr"}
_DEFAULTS = {
    "http_addr": ":8080",
    "grpc_addr": ":9090",
    "metrics_addr": ":5050",
    "shutdown_timeout": "10s",
    "default_lease": "10s",
    "default_max_attempts": 3,
}


def read(arguments: Sequence[str], path: Path | None) -> Profile:
    profile = Profile("vfmp", defaults=_DEFAULTS)
    flags = read_flags(arguments, ["config", "log-path"])
    if not path and (config := flags.pop("config", None)):
        path = Path(config.value)
    profile.flags = profile.translate(flags, {"log-path": "log_path"})
    profile.variables = _usable(profile, profile.translate(read_variables(_VARIABLES), _VARIABLES))
    if path and is_missing(path):
        profile.missing_file = path
    elif path:
        # VFMP's log_path is relative to the working folder.
        theirs = layer_of(YamlFile(path), set(PATH_KEYS) - {"log_path"})
        keys = {name: name for name in Config.model_fields} | _RENAMED
        profile.file = _usable(profile, profile.translate(theirs, keys))
    return profile


def _usable(profile: Profile, layer: Layer) -> Layer:
    """In VFMP an empty address is no listener, and any other empty setting is one not given."""
    if "read_timeout" in layer and layer["read_timeout"].value in (
        "0",
        "0s",
    ):  # We always have one.
        profile.ignored.append(layer.pop("read_timeout").source)
    off = {name: layer[name]._replace(value="off") for name in layer.keys() & _LISTENERS}
    return off | {name: each for name, each in layer.items() if each.value != ""}
