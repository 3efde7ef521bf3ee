"""Processes that handlers start."""

import os
import sys
import traceback
from typing import NoReturn


def exit_with(error: BaseException | None) -> NoReturn:
    """End a forked child that has left its handler, before it can settle its parent's message."""
    status = 0 if error is None else 1
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = error.code or 0
        elif error is not None:
            traceback.print_exception(error)
        sys.stdout.flush()
    finally:
        os._exit(status)


def terminate() -> None:
    """Those that Python would wait for, or end, at a normal exit."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            child.terminate()
