"""An owner that freezes at the worst moment: with a lock held, and with requests on their way."""

import os
import signal
from contextlib import closing

import psycopg

from scripts.cluster import Cluster
from tests.cluster.support import queue_on
from tests.support import bodies

NEAR, FAR = (queue_on(shard, "q", 2) for shard in (0, 1))


def test_it_delays_nobody_and_what_it_missed_happens_once(postgres, dial):
    url = postgres.new_database()
    with Cluster(url, size=2, shards=2, shard_lease=3) as cluster:
        successor, owner = map(cluster.owner_of, (NEAR, FAR))
        held = cluster.status(owner)["shards"][1]
        direct, copier, committer = dial(owner), dial(successor), dial(successor)
        assert direct(f"HR.CONFIGURE {NEAR} copy_to {FAR}")
        assert committer(f"HR.STAGE t {NEAR} 1 staged") == "OK"

        name = f"headrace {held['owner']}"
        with closing(psycopg.connect(url, application_name=name)) as half_done:
            half_done.execute("SELECT headrace.fence(1, %(owner)s, %(epoch)s)", held)
            os.kill(owner.pid, signal.SIGSTOP)
            direct.send(late := f"HR.ONCE late 1 0 HR.PUBLISH {FAR} late")
            copier.send(f"HR.PUBLISH {NEAR} copied")
            committer.send("HR.COMMIT_STAGES 1 t")
            assert (copier.read()[0] != "-", committer.read()) == (True, 1)
        assert cluster.await_balance([successor])["shards"][1]["epoch"] > held["epoch"]
        id = copier(late.replace(" 1 0 ", " 1 9 "))

        os.kill(owner.pid, signal.SIGCONT)
        reply = direct.read()
        assert reply == id or reply.startswith("-UNAVAILABLE"), reply
        cluster.await_balance()
        with cluster.connect() as client:
            found = [sorted(bodies(client.receive(queue, 9))) for queue in (NEAR, FAR)]
        assert found == [[b"copied", b"staged"], [b"copied", b"late", b"staged"]]
