"""Helpers that many tests share."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
HEADRACE = [sys.executable, "-m", "headrace"]
UV = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
FREE_PORTS = [f"--{name}-addr=127.0.0.1:0" for name in ("resp", "http", "grpc")]

is_quick_tier = False  # conftest.py sets it.


def eventually(condition, timeout=30):
    """Wait until the condition gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.01)
    return result


def require(program):
    """The quick tier may use only Java, even on a machine that happens to have more."""
    assert program == "java" or not is_quick_tier, f"this test needs {program}, so mark it slow"
    if not shutil.which(program):
        unavailable(f"{program} is missing")


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def port_of(broker):
    return int(broker.url.rpartition(":")[2])


def run(*arguments, url=None, input=b"", cwd=None, env=None, timeout=240):
    """Run the `headrace` command to its end."""
    variables = {**os.environ, **({"HEADRACE_URL": url} if url else {}), **(env or {})}
    command = [*HEADRACE, *map(str, arguments)]
    result = subprocess.run(
        command, input=input, capture_output=True, cwd=cwd, env=variables, timeout=timeout
    )
    result.out, result.err = (
        each.decode(errors="replace") for each in (result.stdout, result.stderr)
    )
    return result


def succeed(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode == 0, result.err
    return result.out


def fail(*arguments, **options):
    """The single line with which the command fails."""
    result = run(*arguments, **options)
    assert result.returncode in (1, 2), result.err
    [line] = result.err.splitlines()
    assert line.startswith("error: ")
    return line


def bodies(messages):
    return [message.body for message in messages]


def adds_up(stats):
    ended = stats.acked + stats.dead_lettered + stats.redriven + stats.expired + stats.purged
    return stats.published + stats.moved_in == stats.depth + ended
