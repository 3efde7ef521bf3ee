"""Running one seed. A new process can import this, which it cannot do with `__main__`."""

import sys
import traceback
from collections import Counter

from tests.simulation.cluster.world import ClusterWorld
from tests.simulation.drive import Halted
from tests.simulation.flow.world import FlowWorld
from tests.simulation.sqs.world import SqsWorld
from tests.simulation.world import World

_FLAGS = {World: "", FlowWorld: "--flow ", SqsWorld: "--sqs ", ClusterWorld: "--cluster "}


def try_seed(seed, kind=World):
    try:
        return kind(seed).run().seen
    except (Exception, Halted):
        command = f"python -m tests.simulation {_FLAGS[kind]}{seed}"
        replay = f"Seed {seed} failed. Replay it with: {command}"
        print(f"{traceback.format_exc()}{replay}\n", file=sys.stderr, flush=True)
        return Counter(failures=1)
