"""Importing FSMQ's pool."""

import os

import pytest

from headrace.protocols.compat.fsmq import pool_import as importing
from headrace.protocols.compat.fsmq.pool_import import Ledger
from tests.clients import FsmqClient, web
from tests.embedded import embed, hr  # noqa: F401
from tests.support import FREE_PORTS, bodies, fail

VARIABLES = {"FSMQ_ACL_FILE": "acl.json", "FSMQ_QUEUE_POOL_PATH": "pool"}


@pytest.fixture
def pool(tmp_path):
    (tmp_path / "acl.json").write_text('[{"name": "me", "key": "k", "producer": true}]')
    jobs = ["q/zulu", "q/mike-locked", "q/alpha", "eu/orders/zulu"]
    for age, name in enumerate(jobs):
        (path := tmp_path / "pool" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(name.encode())
        os.utime(path, (1000 + age, 1000 + age))
    return tmp_path / "pool"


def files(pool):
    found = [path for path in pool.rglob("*") if path.is_file() and ".headrace" not in path.parts]
    return {path: (path.read_bytes(), path.stat().st_mtime) for path in found}


def test_jobs_keep_their_order_ids_and_locks_and_come_once(serve, pool):
    before = files(pool)
    with web(served := serve("--compat", "fsmq", **VARIABLES)) as http:
        fsmq = FsmqClient(http, "k")
        _, new = fsmq("put-job", queue="q", payload="new")
        assert fsmq("get-batch", queue="q") == (200, f"zulu\nalpha\n{new}\n")
        assert fsmq("get-job-payload", queue="q", job="mike-locked") == (200, "q/mike-locked")
        assert fsmq("get-job-payload", queue="eu/orders", job="zulu") == (200, "eu/orders/zulu")
        assert fsmq("ack-job", queue="q", job="zulu")[0] == 200
    served.kill()
    with web(serve("--compat", "fsmq", **VARIABLES)) as http:
        fsmq = FsmqClient(http, "k")
        assert fsmq("unlock-job", queue="q", job="mike")[0] == 200
        assert fsmq("get-batch", queue="q") == (200, f"mike\nalpha\n{new}\n")
    assert files(pool) == before


def test_a_job_that_is_too_large_stops_the_start_and_loses_nothing(serve, pool, tmp_path):
    (pool / "q/large").write_bytes(bytes(2000))
    limited = {**VARIABLES, "HEADRACE_MAX_BODY": "1KB"}
    line = fail("serve", "--compat", "fsmq", *FREE_PORTS, cwd=tmp_path, env=limited)
    assert line.endswith("large has 2,000 bytes; raise max_body to take it")
    with serve("--compat", "fsmq", **VARIABLES).connect("k") as client:
        assert {each.name: each.depth for each in client.queues()} == {"eu/orders": 1, "q": 4}


@pytest.mark.alone("a pool is imported only into a data folder")
@pytest.mark.parametrize("synced", [False, True])
@pytest.mark.parametrize("batch", [1, 2, 3])
def test_an_import_that_is_cut_off_goes_on(hr, pool, monkeypatch, batch, synced):  # noqa: F811
    monkeypatch.setattr(importing, "_BATCH_JOBS", 2)
    (ledger := Ledger(hr.folder)).open(create=True)
    store = importing._store

    async def dying(session, ledger, number, *more):
        if number == batch and not synced:
            session.synced = (
                hr._task.cancel
            )  # The ledger has the batch, and the journal never will.
        try:
            await store(session, ledger, number, *more)
        finally:
            if number == batch:
                raise InterruptedError

    monkeypatch.setattr(importing, "_store", dying)
    with pytest.raises(InterruptedError):
        hr.wait(importing.import_pool(pool, hr.session, ledger, hr.folder))
    monkeypatch.setattr(importing, "_store", store)
    hr.restart()
    hr.wait(importing.import_pool(pool, hr.session, ledger, hr.folder))
    ready = hr.browse("q")
    assert bodies(ready) == [b"q/zulu", b"q/alpha"]
    assert hr.wait(ledger.known_ids([each.id for each in ready])) == ["zulu", "alpha"]
    assert (hr.counts("q")["leased"], hr.counts("eu/orders")) == (1, {"ready": 1})
