"""Finding files, and telling their formats from their names. Needs no Spark, so it fails fast."""

import glob
from pathlib import Path

from headrace.errors import InvalidArgument
from headrace.pipeline.locations import is_local, resolve

DELTA_LOG = "_delta_log"

_SUFFIXES = {
    ".csv": "csv",
    ".txt": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    "": "parquet",  # A folder.
}


def format_of(location: str, chosen: str | None) -> str:
    suffix = Path(location.lower().removesuffix(".gz")).suffix
    if not (format := chosen or _SUFFIXES.get(suffix)):
        raise InvalidArgument(
            f"cannot tell the format of {location} from its name; use --format csv, tsv, jsonl or "
            "parquet (save a spreadsheet as CSV first)"
        )
    return format


def find_files(patterns: list[str], chosen_format: str | None) -> list[str]:
    """In the order given, each pattern's matches by name, and no file twice."""
    found = []
    for pattern in patterns:
        location = resolve(pattern, Path.cwd())
        if not is_local(location) or Path(location).exists():
            found.append(location)
        elif (
            matches := sorted(Path("/").glob(location.lstrip("/")))
            if glob.has_magic(pattern)
            else []
        ):
            found += map(str, matches)
        else:
            raise InvalidArgument(f"no file matches {pattern}")
    for location in found:
        is_folder = is_local(location) and Path(location).is_dir()
        if is_folder and Path(location, DELTA_LOG).is_dir():
            continue
        if is_folder and not any(Path(location).rglob("*.parquet")):
            raise InvalidArgument(f"{location} is a folder with no Parquet in it; name its files")
        if is_local(location) and not (is_folder or Path(location).suffix or chosen_format):
            raise InvalidArgument(f"{location} has no extension; give its format with --format")
        if is_local(location):  # Elsewhere, only Spark can see whether it is a Delta table.
            format_of(location, chosen_format)
    return list(dict.fromkeys(found))
