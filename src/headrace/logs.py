"""Structured logs on standard error: readable on a terminal, one JSON object a line elsewhere."""

import logging
import sys
from logging.handlers import WatchedFileHandler
from pathlib import Path

import structlog


def configure(level: str = "info", format: str = "auto", path: Path | None = None) -> None:
    """With a path, logs are also appended to that file."""
    terminal = sys.stderr.isatty() and not path
    shared: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    rendering: list[structlog.typing.Processor]
    # Tracebacks are plain: the rich kind prints local variables, which hold bodies.
    if format == "text" or (format == "auto" and terminal):
        plain = structlog.dev.plain_traceback
        rendering = [structlog.dev.ConsoleRenderer(colors=terminal, exception_formatter=plain)]
    else:
        rendering = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    formatter = structlog.stdlib.ProcessorFormatter
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stderr)]
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        handlers.append(WatchedFileHandler(path, encoding="utf-8"))
    for handler in handlers:
        handler.setFormatter(
            formatter(
                # The SDK logs through the standard library, with its fields in `extra`.
                foreign_pre_chain=[*shared, structlog.stdlib.ExtraAdder()],
                processors=[formatter.remove_processors_meta, *rendering],
            )
        )
    threshold = logging.CRITICAL + 1 if level == "off" else level.upper()
    logging.basicConfig(handlers=handlers, level=threshold, force=True)
    structlog.configure(
        processors=[*shared, formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
