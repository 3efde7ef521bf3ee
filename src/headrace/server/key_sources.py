"""The files that keys come from, read at the start and again whenever they change."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import structlog

from headrace.broker.grants import Key, Keyring, Patterns
from headrace.errors import InvalidArgument

log = structlog.get_logger()

_POLL_SECONDS = 0.25


class Access(NamedTuple):
    keys: Sequence[Key] = ()
    anonymous: Patterns | None = None


class KeySource(NamedTuple):
    path: Path
    read: Callable[[Path], Access]
    required: bool = True


class KeySources:
    """Nothing that happens to a file opens a broker that has had keys."""

    def __init__(self, sources: Sequence[KeySource]) -> None:
        self._stamps = {source: _stamp(source.path) for source in sources}
        self._access = {
            source: source.read(source.path)
            for source, stamp in self._stamps.items()
            if stamp or source.required
        }
        self._reported: dict[KeySource, object] = {}  # The stamp at which each last failed.

    def keyring(self) -> Keyring | None:
        if not self._access:
            return None
        found = self._access.values()
        anonymous = next((each.anonymous for each in found if each.anonymous), None)
        return Keyring([key for each in found for key in each.keys], anonymous)

    async def watch(self, use: Callable[[Keyring], None]) -> NoReturn:
        latest = dict(self._stamps)
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            before, latest = latest, await asyncio.to_thread(self._look)
            # A file that is still changing may be half written.
            if latest == before and latest != self._stamps:
                keyring = await asyncio.to_thread(self._reload, latest)
                if keyring is not None:
                    use(keyring)
                    log.info("using the keys", keys=len(keyring))

    def _look(self) -> dict[KeySource, object]:
        return {source: _stamp(source.path) for source in self._stamps}

    def _reload(self, stamps: dict[KeySource, object]) -> Keyring | None:
        """None if nothing changed. A failure may pass, so that file is read again at each poll."""
        before = dict(self._access), dict(self._stamps)
        for source, stamp in stamps.items():
            if stamp != self._stamps[source]:
                try:
                    self._access[source], self._stamps[source] = source.read(source.path), stamp
                    self._reported.pop(source, None)
                except InvalidArgument as error:
                    self._access.setdefault(source, Access())
                    if (source, stamp) not in self._reported.items():
                        self._reported[source] = stamp
                        log.error("keeping the keys that were last read", cause=str(error))
        return None if (self._access, self._stamps) == before else self.keyring()


def _stamp(path: Path) -> object:
    """What changes with the file. None if there is no file."""
    try:
        status = path.stat()
    except OSError:  # With the folder out of reach, the broker does not start anyway.
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
