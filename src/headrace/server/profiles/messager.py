"""Messager's variables."""

from collections.abc import Sequence

from headrace.server.config_sources import Profile, read_flags, read_variables
from headrace.wire.units import parse_count

_VARIABLES = {
    "LISTEN_ADDR": "grpc_addr",
    "WAL_DIR": "data_dir",
    "MAX_RETRIES": "default_max_attempts",
    "DISPATCH_TIMEOUT": "default_lease",
    "SHUTDOWN_TIMEOUT": "shutdown_timeout",
    "DLQ_TTL": "default_dead_letter_ttl",
    "SCAN_INTERVAL": None,
    "DLQ_TTL_SCAN_INTERVAL": None,
}
_DEFAULTS = {"grpc_addr": ":50051", "data_dir": "data/wal", "default_max_attempts": 4}


def read(arguments: Sequence[str]) -> Profile:
    read_flags(arguments, [])
    profile, variables = Profile("messager", defaults=_DEFAULTS), read_variables(_VARIABLES)
    if retries := variables.get("MAX_RETRIES"):
        attempts = parse_count(retries.value, retries.source, high=2**31 - 1) + 1
        variables["MAX_RETRIES"] = retries._replace(value=attempts)
    if (ttl := variables.get("DLQ_TTL")) and ttl.value.startswith("-"):  # Like 0, it is no limit.
        variables["DLQ_TTL"] = ttl._replace(value=0)
    profile.variables = profile.translate(variables, _VARIABLES)
    return profile
