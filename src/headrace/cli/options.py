"""Arguments that many commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.errors import InvalidArgument
from headrace.wire.units import parse_duration

Queue = Annotated[str, typer.Argument(metavar="QUEUE", help="The queue's name.")]
Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        envvar="HEADRACE_URL",
        metavar="URL",
        help="The broker. A key goes before the host, or in HEADRACE_KEY.",
        show_default="headrace://127.0.0.1:7379",
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", envvar="HEADRACE_CONFIG", help="The broker's YAML file."),
]
DataDir = Annotated[Path | None, typer.Option(metavar="DIR", show_default="./headrace-data")]
Store = Annotated[
    str | None,
    typer.Option(metavar="postgresql://...", help="The database of a cluster."),
]
Shards = Annotated[
    int | None, typer.Option(metavar="COUNT", help="Of a new cluster.", show_default="12")
]
KeysFile = Annotated[
    Path | None, typer.Option(metavar="FILE", show_default="keys.yaml in the data folder")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
Master = Annotated[
    str | None,
    typer.Option(metavar="URL", help="A Spark master, or sc://... for Spark Connect."),
]
Conf = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A Spark setting.")]


def duration(help: str, *names: str) -> Any:
    """An option written like `30s`, and given to the command as seconds."""

    def parse(text: str) -> float:
        try:
            return parse_duration(str(text)) / 1000
        except InvalidArgument as error:
            raise typer.BadParameter(str(error)) from None

    return typer.Option(*names, parser=parse, metavar="TIME", help=help, show_default=False)


def pairs(texts: list[str] | None, flag: str) -> dict[str, str]:
    split = [text.partition("=") for text in texts or []]
    for name, equals, _ in split:
        if not (name and equals):
            raise typer.BadParameter(f"{name!r} is not NAME=VALUE", param_hint=flag)
    return {name: value for name, _, value in split}
