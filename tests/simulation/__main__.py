"""Usage: python -m tests.simulation [--flow | --sqs | --cluster] FIRST_SEED [COUNT]"""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.cluster.world import ClusterWorld
from tests.simulation.flow.world import FlowWorld
from tests.simulation.seeds import try_seed
from tests.simulation.sqs.world import SqsWorld
from tests.simulation.world import World

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    choose = partial(parser.add_argument, dest="kind", action="store_const", default=World)
    choose("--flow", const=FlowWorld, help="check the rules of flow control")
    choose("--sqs", const=SqsWorld, help="check the rules that only SQS asks for")
    choose("--cluster", const=ClusterWorld, help="run several brokers on a simulated database")
    parser.add_argument("--processes", type=int, help="the default is one for each core")
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int, nargs="?", default=1)
    arguments, began = parser.parse_args(), time.monotonic()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    with ProcessPoolExecutor(arguments.processes) as pool:
        seen = sum(pool.map(partial(try_seed, kind=arguments.kind), seeds, chunksize=20), Counter())
    for what, count in sorted(seen.items()):
        print(f"{count:>12,} {what}")
    print(f"{len(seeds):,} seeds, {seen['failures']:,} failed, in {time.monotonic() - began:.0f} s")
    sys.exit(bool(seen["failures"]))
