"""Batches through the Java and Node clients, beside the Python SDK.

Each client publishes, and then receives and acks, the same messages on a new broker of its own. It
does that twice and checks every body, and the second time counts.

They take short turns. On a virtual machine, a broker's write can take three times as long on
memory that has not been used lately, so a whole run would depend on what the last one had freed.
"""

import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from bench.contestants import headrace
from bench.report import Target, alternate, heading, show
from bench.workload import BATCH, SMALL, in_batches, numbered

CLIENTS = Path(__file__).parent.parent / "clients"
JAVA = CLIENTS / "java/client/target"
COUNT = 500_000
TURN = 25_000
PASSES = 2
WORKS = ["publish", "receive and ack"]
PROGRAMS = {
    "Java": ["java", "-cp", f"{JAVA}/classes:{JAVA}/test-classes", "headrace.Benchmark"],
    "Node": ["node", CLIENTS / "node/dist/test/benchmark.js"],
}
FLOORS = {"Java": 1, "Node": 0.7}


def in_python(ours, bodies):
    """Yields the seconds of each turn."""
    for _ in range(PASSES):
        for some in in_batches(bodies, TURN):
            batches, began = in_batches(some), time.perf_counter()
            ours.publish(batches)
            yield time.perf_counter() - began
        received = []
        while len(received) < COUNT:
            began = time.perf_counter()
            received += ours.drain(TURN, BATCH)
            seconds = time.perf_counter() - began
            assert len(received) < COUNT or received == bodies
            yield seconds


@contextmanager
def in_program(ours, command):
    """A program prints a line once it is ready, and then answers each line with a turn's time."""
    arguments = ours.broker.url, *map(str, (PASSES, COUNT, TURN, BATCH, SMALL))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*command, *arguments], **pipes) as program:

        def take_turn():
            program.stdin.write(b"\n")
            return float(program.stdout.readline())

        program.stdout.readline()
        yield take_turn
    assert program.returncode == 0


def measure():
    """For each work, each client's rate."""
    with ExitStack() as stack:
        brokers = {name: stack.enter_context(headrace.start()) for name in ("Python", *PROGRAMS)}
        turns = {"Python": partial(next, in_python(brokers["Python"], numbered(COUNT)))}
        for name, command in PROGRAMS.items():
            turns[name] = stack.enter_context(in_program(brokers[name], command))
        for _ in range(PASSES):
            seconds = {work: alternate(turns, COUNT // TURN) for work in WORKS}
        assert all(each.client.stats("q").acked == PASSES * COUNT for each in brokers.values())
    return {work: {name: COUNT / sum(seconds[work][name]) for name in turns} for work in WORKS}


def run(rounds):
    results = [measure() for _ in range(rounds)]
    heading(f"Other clients, in batches of {BATCH}", "Python")
    for name, floor in FLOORS.items():
        for work in WORKS:
            ours, python = ([rates[work][each] for rates in results] for each in (name, "Python"))
            show(f"{name}: {work}", ours, {"Python": python}, Target(floor))
