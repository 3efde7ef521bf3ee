"""The command that runs the broker."""

import gc
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from headrace.cli.options import ConfigFile, DataDir, KeysFile, Shards, Store

commands = typer.Typer()


class _Serve(TyperCommand):
    """A command that, under `--compat`, leaves unknown flags for the profile to read."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        """A profile may have a flag like `-human`, which must not be taken for `-h`."""
        if os.environ.get("HEADRACE_COMPAT") or any(a.startswith("--compat") for a in arguments):
            context.ignore_unknown_options = context.allow_extra_args = True
            context.help_option_names = ["-h" if "-h" in arguments else "--help"]
        return super().parse_args(context, arguments)


def _address(help: str, default: str) -> Any:
    return typer.Option(metavar="HOST:PORT|off", help=help, show_default=default)


def _file(help: str) -> Any:
    return typer.Option(metavar="FILE", help=help)


def _import_plain_structlog() -> None:
    """structlog would import Rich for tracebacks that we never print, a tenth of all imports."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        try:
            import_module("structlog")
        finally:
            del sys.modules["rich"]


@commands.command(cls=_Serve, rich_help_panel="Run")
def serve(
    context: typer.Context,
    config: ConfigFile = None,
    data_dir: DataDir = None,
    resp_addr: Annotated[str | None, _address("The SDK and Redis.", "127.0.0.1:7379")] = None,
    http_addr: Annotated[str | None, _address("HTTP/1.1 and 2.", "127.0.0.1:8080")] = None,
    grpc_addr: Annotated[str | None, _address("gRPC.", "127.0.0.1:50051")] = None,
    metrics_addr: Annotated[str | None, _address("Only metrics and health.", "off")] = None,
    sqs_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where SQS clients reach it, if that is by a proxy."),
    ] = None,
    store: Store = None,
    shards: Shards = None,
    peer_addr: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="For other brokers.", show_default="a free port"),
    ] = None,
    advertise_addr: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="How others in a cluster reach the RESP port."),
    ] = None,
    compat: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            envvar="HEADRACE_COMPAT",
            help="Also take the settings of vfmp, miniqueue, fsmq or messager.",
        ),
    ] = None,
    keys_file: KeysFile = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Listen beyond loopback without keys.")
    ] = False,
    tls_cert: Annotated[Path | None, _file("A certificate, in PEM form.")] = None,
    tls_key: Annotated[Path | None, _file("Its key.")] = None,
    tls_client_ca: Annotated[Path | None, _file("Require certificates signed by this.")] = None,
    shutdown_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="To wait for acks.", show_default="15s")
    ] = None,
    log_level: Annotated[str | None, typer.Option(metavar="debug|info|warning|error")] = None,
    log_format: Annotated[str | None, typer.Option(metavar="auto|json|text")] = None,
    stop_with_stdin: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run the broker. Flags beat HEADRACE_* variables, which beat the file."""
    gc.disable()  # Until it is ready: imports and a recovery make much, and little of it garbage.
    _import_plain_structlog()
    import structlog

    from headrace import logs
    from headrace.server import process
    from headrace.server.config import Config, load
    from headrace.server.profiles.choice import choose

    given = {key: value for key, value in context.params.items() if key in Config.model_fields}
    flags = {key: value for key, value in given.items() if value is not False and value != ""}
    profile, config = choose(compat, context.args, config)
    settings = load(config, flags, profile)
    logs.configure(settings.log_level, settings.log_format, settings.log_path)
    if profile.missing_file:
        structlog.get_logger().warning(
            "going without a configuration file that does not exist", path=str(profile.missing_file)
        )
    if not settings.store and "" in (store, os.environ.get("HEADRACE_STORE")):
        structlog.get_logger().warning(
            "the store is empty, so this broker joins no cluster", data_dir=str(settings.data_dir)
        )
    process.serve(settings, profile, stop_with_stdin)
