"""FSMQ's variables and its YAML file."""

from collections.abc import Sequence
from pathlib import Path

from headrace.errors import InvalidArgument
from headrace.server.key_sources import KeySource
from headrace.server.layers import ConfigValue, Layer
from headrace.server.profiles import fsmq_files
from headrace.server.profiles.profile import Profile, is_missing, read_flags, read_variables

_IN_FILE = {
    "FSMQ_APP_PORT": ("network", "port"),
    "FSMQ_ROUTE_PREFIX": ("network", "route_prefix"),
    "FSMQ_QUEUE_POOL_PATH": ("pool", "queue"),
    "FSMQ_TOKEN_POOL_PATH": ("pool", "token"),
}
_DATA_FOLDER = ".headrace"  # In the pool, where it is on the volume that was FSMQ's.
_USUAL_FILE = Path("/etc/fsmq/fsmq.yaml")
_LOG_LEVELS = ("debug", "info", "warn", "warning", "error")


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
        profile.key_sources = [KeySource(Path(given.value), fsmq_files.keys_in_json)]
        profile.ignored += fsmq_files.unknown_in_json(Path(given.value))
    return profile


def _read_file(profile: Profile, path: Path) -> Layer:
    """Returns its settings under the names of their variables."""
    file, content = fsmq_files.read_config(path)
    profile.ignored += [file.locate(keys) for keys in content.unknown_keys()]
    profile.fsmq_hooks = [each.hook() for each in content.webhook]
    if "acl" in content.model_fields_set:
        profile.key_sources = [KeySource(path, fsmq_files.keys_in_config)]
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
