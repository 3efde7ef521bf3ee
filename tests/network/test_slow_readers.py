"""A client on a slow link has not stalled, though the system hides its progress for seconds."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.testing import Broker
from tests.clients import web

pytestmark = pytest.mark.slow

MIB = 2**20


@pytest.mark.parametrize("http2", [False, True])
def test_a_slow_download_is_not_dropped_for_one_that_waits(http2):
    with Broker(max_buffered="8MiB") as broker, broker.connect() as client:
        for queue in ("slow", "next"):
            client.publish(queue, b"x" * 12 * MIB)
        with (
            web(broker, http1=not http2, http2=http2) as http,
            http.stream("POST", "/v1/queues/slow/receive") as reply,
            ThreadPoolExecutor(1) as pool,
        ):
            waiting, received = pool.submit(client.browse, "next"), bytearray()
            for chunk in reply.iter_bytes(2**15):
                received += chunk
                if len(received) < 3 * MIB // 2:  # For six seconds, at 256 KiB in each.
                    time.sleep(0.125)
            assert len(json.loads(received)["messages"][0]["body"]) == 12 * MIB
            assert waiting.result(60)
        assert "max_buffered" not in broker.log
