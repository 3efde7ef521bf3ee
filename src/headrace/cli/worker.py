"""Commands that run until they are stopped: the broker and the worker."""

import importlib
import sys
from pathlib import Path
from typing import Annotated

import typer

import headrace
from headrace.cli.options import Url, duration
from headrace.errors import InvalidArgument

commands = typer.Typer()

_Level = Annotated[str | None, typer.Option(metavar="debug|info|warning|error")]


@commands.command(rich_help_panel="Run")
def serve(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", envvar="HEADRACE_CONFIG", help="A YAML file.")
    ] = None,
    data_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", show_default="./headrace-data")
    ] = None,
    resp_addr: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", show_default="127.0.0.1:7379")
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Allow an address other than loopback.")
    ] = False,
    shutdown_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="To wait for acks.", show_default="15s")
    ] = None,
    log_level: _Level = None,
    log_format: Annotated[str | None, typer.Option(metavar="auto|json|text")] = None,
    stop_with_stdin: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run the broker. Flags beat HEADRACE_* variables, which beat the file."""
    from headrace import logs
    from headrace.server import config as configuration
    from headrace.server import process

    flags = {
        "data_dir": data_dir,
        "resp_addr": resp_addr,
        "allow_anonymous": allow_anonymous or None,
        "shutdown_timeout": shutdown_timeout,
        "log_level": log_level,
        "log_format": log_format,
    }
    settings = configuration.load(config, flags)
    logs.configure(settings.log_level, settings.log_format)
    process.serve(settings, stop_with_stdin)


@commands.command(rich_help_panel="Run")
def worker(
    target: Annotated[str, typer.Argument(metavar="MODULE:NAME", help="A headrace.Worker.")],
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="For each handler that does not name its own.")
    ] = None,
    drain_timeout: Annotated[float | None, duration("To finish after SIGTERM.")] = None,
    url: Url = None,
) -> None:
    """Run a worker's handlers until SIGTERM or Ctrl-C."""
    from headrace import logs

    logs.configure()
    found = _import_worker(target)
    found.url = url or found.url
    found.concurrency = concurrency or found.concurrency
    found.drain_timeout = found.drain_timeout if drain_timeout is None else drain_timeout
    found.run()


def _import_worker(target: str) -> headrace.Worker:
    module_name, _, name = target.partition(":")
    module_name = module_name.removesuffix(".py").replace("/", ".").lstrip(".")
    if not module_name:
        raise typer.BadParameter("name a module and a worker in it, like app:worker")
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The app's own import failed, and its traceback says where.
        raise InvalidArgument(
            f"there is no module {module_name!r}; run this in the folder that holds it"
        ) from None
    found = getattr(module, name or "worker", None)
    if not isinstance(found, headrace.Worker):
        raise InvalidArgument(
            f"{module_name} has no headrace.Worker named {name or 'worker'!r}; "
            "make one with `worker = headrace.Worker()`"
        )
    return found
