"""miniqueue's flags."""

from collections.abc import Sequence

from headrace.server.config_sources import Profile, parse_switch, read_flags

_FLAGS = {
    "port": "http_addr",
    "cert": "tls_cert",
    "key": "tls_key",
    "db": "data_dir",
    "human": "log_format",
    "level": "log_level",
    "period": None,
}
_DEFAULTS = {
    "http_addr": ":8080",
    "resp_addr": "127.0.0.1:6379",
    "data_dir": "miniqueue",
    "default_max_attempts": 0,
}


def read(arguments: Sequence[str]) -> Profile:
    profile = Profile("miniqueue", defaults=dict(_DEFAULTS), pong="pong")
    flags = read_flags(arguments, _FLAGS, switches=["human"])
    if human := flags.get("human"):
        flags["human"] = human._replace(value="text" if parse_switch(human) else "json")
    if (level := flags.get("level")) and level.value == "disabled":
        flags["level"] = level._replace(value="off")
    if "cert" in flags:  # Its Redis clients know no TLS.
        profile.defaults["tls_for"] = ["http"]
    profile.flags = profile.translate(flags, _FLAGS)
    return profile
