"""Installed away from the checkout, with nothing but its declared dependencies, it works."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import FREE_PORTS, ROOT, require

UV = shutil.which("uv", path=Path(sys.executable).parent) or "uv"


def call(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, timeout=280, **options
    ).stdout


@pytest.mark.parametrize(
    ("source", "versions"), [("wheel", "pinned"), ("git", "pinned"), ("wheel", "lowest")]
)
def test_it_serves_publishes_and_consumes(source, versions, spawn, tmp_path):
    require(UV)
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        call(UV, "build", "--quiet", "--python", sys.executable, "--out-dir", tmp_path, copy)
        [package] = tmp_path.glob("*.whl")
    else:
        require("git")
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for action in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Copy"]):
            call("git", *action, cwd=copy)
        package = f"git+{copy.as_uri()}"
    call(UV, "venv", "--quiet", "--python", sys.executable, tmp_path / "venv")
    if versions == "lowest":
        pins = ["--resolution", "lowest-direct", "--requirement", copy / "pyproject.toml"]
    else:
        pins = ["--constraint", ROOT / "requirements.txt"]
    call(UV, "pip", "install", "--quiet", "--python", tmp_path / "venv", *pins, package)
    shutil.rmtree(copy)

    headrace = tmp_path / "venv/bin/headrace"
    server = spawn([headrace, "serve", *FREE_PORTS], cwd=tmp_path, stderr=subprocess.PIPE)
    url = ["--url", json.loads(server.stderr.readline())["url"]]
    call(headrace, "publish", "orders", "hello", *url, cwd=tmp_path)
    assert call(headrace, "consume", "orders", "--count", 1, *url, cwd=tmp_path) == b"hello\n"
    server.terminate()
    assert server.wait(30) == 0

    command = [headrace, "serve", *FREE_PORTS, "--store", "postgresql://127.0.0.1:1/none"]
    refusal = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert refusal.stderr.startswith("error: a store in PostgreSQL needs an extra: pip install")


def test_an_executor_may_have_old_versions_of_our_libraries(broker, queue, tmp_path):
    """Its Python is the platform's, so nothing that the package declares applies there."""
    require(UV)
    old = ["hiredis==3.1.0", "msgspec==0.17.0"]
    call(UV, "pip", "install", "--quiet", "--python", sys.executable, "--target", tmp_path, *old)
    program = f"""
import headrace, pyarrow
from headrace.pipeline.decoding.bodies import json_objects
with headrace.connect({broker.url!r}) as client:
    client.publish({queue!r}, '{{"price": 2.50}}')
    print(json_objects(pyarrow.array([each.body for each in client.receive({queue!r})]), {{}}))
"""
    printed = call(sys.executable, "-c", program, env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert printed == b"[{'price': '2.50'}]\n"
