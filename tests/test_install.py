"""Installed away from the checkout, with nothing but its declared dependencies, it works."""

import json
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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_publishes_and_consumes(source, spawn, tmp_path):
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
