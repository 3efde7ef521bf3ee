"""Versions of the broker that tests make up. Each prepares a `Broker` for its next start."""

import ast
import shutil
import subprocess
import sys

from tests.support import ROOT

# `later_release` pretends that this setting and this publish option are new, at level 3.
_LATER_FIELDS = {"max_depth", "priority"}
USES_OF_LATER_FEATURES = [
    "HR.CONFIGURE {} max_depth 5",
    "HR.PUBLISH {} x PRIORITY 1 DELAY 1h",
    "HR.STAGE token {} 1 x PRIORITY 1",
]

_LAUNCHER = """#!{python}
import runpy, sys
{patch}
del sys.argv[1:3]  # They are `-m headrace`.
runpy.run_module("headrace", run_name="__main__")
"""

_RECORD = """
from headrace.cluster import transport

def record(kind, method, way):
    original = getattr(kind, method)

    def recorded(self, frame):
        if isinstance(frame, transport.peer_frames.Invoke):
            with open({path!r}, "a") as file:
                print(way, frame.name, file=file)
        original(self, frame)

    setattr(kind, method, recorded)

record(transport.OutboundPeer, "send", "sent")
record(transport.InboundPeer, "received", "received")
"""

_OVERLOOK_OLDER_BROKERS = """
from headrace.cluster.membership import ClusterView
ClusterView.require = lambda self, feature: None
"""


_HOLD_SHIPMENTS = """
import asyncio, os
from headrace.cluster.outbox_relay import OutboxRelay

async def ship_unless_held(self, route, ship=OutboxRelay._ship):
    while os.path.exists(os.path.join({folder!r}, str(route.shard))):
        await asyncio.sleep(0.02)
    await ship(self, route)

OutboxRelay._ship = ship_unless_held
"""


def holding_shipments(folder):
    """This checkout, sending no shipment to a shard while the folder has a file of its number."""
    return _version(folder / "holding", _HOLD_SHIPMENTS.format(folder=str(folder)))


def recording(path):
    """This checkout, noting each call that it sends to another broker or receives from one."""
    return _version(path.with_name("recording"), _RECORD.format(path=str(path)))


def later_release(folder, sees_older_brokers=True):
    """A copy of this checkout in which two rows of the tables have a level, and nothing else.

    If it does not see older brokers, it acts as it would on one that joined a moment ago.
    """
    shutil.copytree(ROOT / "src", source := folder / "later")
    tree = ast.parse((options := source / "headrace/wire/options.py").read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) in _LATER_FIELDS:
            node.value.keywords.append(ast.keyword("level", ast.Constant(3)))
    options.write_text(ast.unparse(tree))
    patch = f"sys.path.insert(0, {str(source)!r})"
    return _version(source / "run", patch + ("" if sees_older_brokers else _OVERLOOK_OLDER_BROKERS))


def run(broker, *arguments):
    """Run a command of the broker's version."""
    command = [broker._python, "-m", "headrace", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, timeout=120)


def _version(launcher, patch):
    launcher.write_text(_LAUNCHER.format(python=sys.executable, patch=patch))
    launcher.chmod(0o755)

    def prepare(broker):
        broker._python = str(launcher)
        return broker

    return prepare
