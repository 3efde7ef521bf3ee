"""Refusing a folder that holds another broker's messages, which would seem to have vanished."""

from pathlib import Path

from headrace.errors import InvalidArgument

_TRACES = {
    "MANIFEST-[0-9]*": ("miniqueue", "LevelDB files"),
    "*.wal": ("Messager", ".wal files"),
}


def refuse_foreign_data(folder: Path) -> None:
    for pattern, (owner, files) in _TRACES.items():
        if any(folder.glob(pattern)):
            raise InvalidArgument(
                f"{folder} holds {owner}'s {files}, which Headrace does not read; drain it with "
                f"{owner} first, and then move the folder aside or choose another"
            )
