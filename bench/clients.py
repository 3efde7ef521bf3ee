"""Batches through the Java and Node clients, beside the Python SDK.

Each is a program that publishes, and then receives and acks, the same messages on a new broker. It
does that twice, checks every body, and prints its two rates of the second time.
"""

import subprocess
from functools import partial
from pathlib import Path

from bench.contestants import headrace
from bench.report import Target, alternate, heading, show
from bench.workload import BATCH, SMALL, consume_rate, numbered, publish_rate

CLIENTS = Path(__file__).parent.parent / "clients"
JAVA = CLIENTS / "java/client/target"
COUNT = 500_000
MAIN = ["-cp", f"{JAVA}/classes:{JAVA}/test-classes", "headrace.Benchmark"]
PROGRAMS = {
    "Java": ["java", *MAIN],
    # By default the heap may grow all through the run, so that each new object is on a new page.
    "Java with -Xmx1g": ["java", "-Xmx1g", *MAIN],
    "Node": ["node", CLIENTS / "node/dist/test/benchmark.js"],
}
FLOORS = {"Java": 1, "Java with -Xmx1g": 1, "Node": 0.7}


def in_python():
    bodies = numbered(COUNT)
    with headrace.start() as ours:
        for _ in range(2):
            rates = publish_rate(ours, bodies), consume_rate(ours, ours.drain, bodies, BATCH)
        return rates


def in_program(command):
    with headrace.start() as ours:
        arguments = ours.broker.url, *map(str, (COUNT, BATCH, SMALL))
        printed = subprocess.check_output([*command, *arguments], timeout=300)
        assert ours.client.stats("q").acked == 2 * COUNT
        return list(map(float, printed.split()))


def run(rounds):
    programs = {name: partial(in_program, command) for name, command in PROGRAMS.items()}
    results = alternate({"Python": in_python, **programs}, rounds)
    heading(f"Other clients, in batches of {BATCH}", "Python")
    for name, floor in FLOORS.items():
        for step, work in enumerate(["publish", "receive and ack"]):
            ours, python = ([rates[step] for rates in results[each]] for each in (name, "Python"))
            show(f"{name}: {work}", ours, {"Python": python}, Target(floor))
