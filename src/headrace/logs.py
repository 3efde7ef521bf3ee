"""Structured logs on standard error: readable on a terminal, one JSON object a line elsewhere."""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import WatchedFileHandler
from pathlib import Path

import structlog

_SHARED: list[structlog.typing.Processor] = [
    structlog.contextvars.merge_contextvars,
    structlog.stdlib.add_log_level,
    structlog.processors.TimeStamper(fmt="iso"),
]


class _LogFile(WatchedFileHandler):
    """A log file that cannot be reopened, say on a full disk, loses lines and stops nothing."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:
            # Lines that are stuck in its buffer would keep the new file from being opened.
            stream, self.stream = self.stream, None
            with suppress(OSError):
                if stream:
                    stream.close()
            self.handleError(record)


class OccasionalWarning:
    """A warning that clients can cause at will, so it is logged only now and then, with a count."""

    _INTERVAL_SECONDS = 10

    def __init__(self, text: str) -> None:
        self._text = text
        self._count = 0
        self._quiet_until = 0.0

    def log(self, **fields: object) -> None:
        self._count += 1
        if (now := time.monotonic()) >= self._quiet_until:
            structlog.get_logger().warning(self._text, times=self._count, **fields)
            self._count, self._quiet_until = 0, now + self._INTERVAL_SECONDS


def configure(level: str = "info", format: str = "auto", path: Path | None = None) -> None:
    """With a path, logs are also appended to that file."""
    threshold = logging.CRITICAL + 1 if level == "off" else level.upper()
    logging.basicConfig(handlers=_handlers(format, path), level=threshold, force=True)
    _configure_structlog()


def defer_to_application() -> Callable[[], None]:
    """Log only what an application does not. Call the result once it has set up its own logging.

    Until then the root logger has no handler of ours, which would make `basicConfig` do nothing.
    """
    [handler] = _handlers("auto", None)
    logging.lastResort = handler
    logging.root.setLevel(logging.INFO)

    def fill_gaps() -> None:
        # `dictConfig` turns off the loggers that exist, and ours did only because we came first.
        logging.getLogger("headrace").disabled = False
        if not logging.root.handlers:
            handler.addFilter(lambda record: not _is_handled(record, besides=handler))
            logging.root.addHandler(handler)
        if not structlog.is_configured():
            _configure_structlog()

    return fill_gaps


def _is_handled(record: logging.LogRecord, besides: logging.Handler) -> bool:
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger:
        if any(each is not besides and _prints(each, record) for each in logger.handlers):
            return True
        logger = logger.parent
    return False


def _prints(handler: logging.Handler, record: logging.LogRecord) -> bool:
    """Django's console handler, for one, takes nothing unless DEBUG is set."""
    is_stream = isinstance(handler, logging.StreamHandler)
    return is_stream and record.levelno >= handler.level and bool(handler.filter(record))


def _handlers(format: str, path: Path | None) -> list[logging.Handler]:
    terminal = sys.stderr.isatty() and not path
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
        handlers.append(_LogFile(path, encoding="utf-8"))
    for handler in handlers:
        handler.setFormatter(
            formatter(
                # The SDK logs through the standard library, with its fields in `extra`.
                foreign_pre_chain=[*_SHARED, structlog.stdlib.ExtraAdder()],
                processors=[formatter.remove_processors_meta, *rendering],
            )
        )
    return handlers


def _configure_structlog() -> None:
    structlog.configure(
        processors=[*_SHARED, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
