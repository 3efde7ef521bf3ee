"""The last release, installed from this repository's history into an environment of its own."""

import fcntl
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from headrace.testing import Broker
from tests.support import ROOT, require, unavailable

COMMIT = "bf30d87fe36e618a946c98f3466d45e7525c8e9a"

_ENVIRONMENT = ROOT / ".venv" / f"release-{COMMIT[:7]}"
_UV = shutil.which("uv", path=Path(sys.executable).parent) or "uv"


class Release:
    python = _ENVIRONMENT / "bin/python"
    headrace = _ENVIRONMENT / "bin/headrace"

    def broker(self, data_dir=None, **config):
        """A `headrace.testing.Broker` that runs the released code. It is not yet started."""
        return self.roll_back(Broker(data_dir, **config))

    def roll_back(self, broker):
        """Make the broker run the released code from its next start."""
        broker._python = str(self.python)
        return broker

    def upgrade(self, broker):
        """Make the broker run this checkout's code from its next start."""
        broker._python = sys.executable
        return broker

    def run(self, program, *arguments):
        """Run a Python program with the released SDK, and return what it prints."""
        return _call(self.python, "-I", "-c", program, *arguments).decode()


def install():
    """Install the release, unless an earlier run has. Parallel runs wait for each other."""
    require("git")
    require(_UV)
    lookup = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    if subprocess.run(lookup, cwd=ROOT, capture_output=True).returncode:
        unavailable(f"this checkout lacks commit {COMMIT}; run `git fetch --unshallow`")
    _ENVIRONMENT.parent.mkdir(exist_ok=True)
    with _ENVIRONMENT.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done := _ENVIRONMENT / "installed").exists():
            _install_afresh()
            done.touch()
    return Release()


def _install_afresh():
    with tempfile.TemporaryDirectory() as source:
        _call("tar", "-x", "-C", source, input=_call("git", "archive", COMMIT))
        _call(_UV, "venv", "--quiet", "--clear", "--python", sys.executable, _ENVIRONMENT)
        options = ["--quiet", "--compile-bytecode", "--python", _ENVIRONMENT]
        pins = ["--constraint", Path(source, "requirements.txt")]
        _call(_UV, "pip", "install", *options, *pins, f"{source}[cluster]")


def _call(*command, **options):
    words = list(map(str, command))
    return subprocess.check_output(words, cwd=ROOT, timeout=280, **options)
