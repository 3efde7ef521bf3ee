"""Choosing a profile by its name."""

from collections.abc import Sequence
from pathlib import Path

from headrace.errors import InvalidArgument
from headrace.name_matching import suggestion
from headrace.server.config_sources import Profile
from headrace.server.profiles import fsmq, messager, miniqueue, vfmp

_WITHOUT_FILE = {"miniqueue": miniqueue.read, "fsmq": fsmq.read, "messager": messager.read}


def choose(
    name: str | None, arguments: Sequence[str], path: Path | None
) -> tuple[Profile, Path | None]:
    """The profile, and the configuration file unless the profile has read it."""
    if not name:
        return Profile(), path
    if name.lower() == "vfmp":
        return vfmp.read(arguments, path), None
    if name.lower() in _WITHOUT_FILE:
        return _WITHOUT_FILE[name.lower()](arguments), path
    hint = suggestion(name, ["vfmp", *_WITHOUT_FILE])
    raise InvalidArgument(f"--compat: there is no profile {name!r}; {hint}")
