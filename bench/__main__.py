"""Usage: python -m bench [--rounds N] [queue] [web] [memory] [scale] [spark]"""

import argparse
import os
import platform
from importlib import import_module

SUITES = ["queue", "web", "memory", "scale", "spark"]

parser = argparse.ArgumentParser(prog="python -m bench")
parser.add_argument("suites", nargs="*", metavar="|".join(SUITES))
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")

print(f"{os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}")
for name in arguments.suites or SUITES:
    import_module(f"bench.{name}").run(arguments.rounds)
