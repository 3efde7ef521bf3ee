"""Filling a new data folder, so that no broker takes it for whole before it is."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path

from headrace.errors import InvalidArgument
from headrace.journal.disk import Disk, Readable

MARKER = "incomplete"

_CHUNK_BYTES = 2**22


def refuse_incomplete(folder: Path) -> None:
    if (folder / MARKER).exists():
        raise InvalidArgument(
            f"{folder} is from a backup or a repair that did not finish; make another"
        )


def refuse_occupied(folder: Path) -> None:
    # A mount point has `lost+found`.
    if folder.exists() and {each.name for each in folder.iterdir()} - {"lost+found"}:
        raise InvalidArgument(f"{folder} is not empty; name a new folder")


@asynccontextmanager
async def filling(target: Disk, source: Disk, companions: Iterable[str]) -> AsyncIterator[None]:
    """`companions` are the files beside the journal that go with it, if the source has them."""
    await target.run(partial(_begin, target))
    yield
    for name in sorted(set(companions) & set(source.names())):
        with closing(source.open_to_read(name)) as file:
            await write(target, name, chunks_of(file))
    await target.run(partial(_finish, target))


async def write(target: Disk, name: str, chunks: Iterable[bytes]) -> None:
    def work() -> None:
        with closing(target.open(name, create=True)) as file:
            for chunk in chunks:
                file.write(file.size(), chunk)
            file.sync()

    await target.run(work)


def chunks_of(file: Readable) -> Iterator[bytes]:
    return (file.read(offset, _CHUNK_BYTES) for offset in range(0, file.size(), _CHUNK_BYTES))


def _begin(target: Disk) -> None:
    target.make_folder()
    refuse_occupied(target.path)
    target.open(MARKER, create=True).close()
    target.sync_folder()


def _finish(target: Disk) -> None:
    target.sync_folder()
    target.remove(MARKER)
    target.sync_folder()
