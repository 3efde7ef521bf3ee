"""h2spec, the conformance suite for HTTP/2 and HPACK, on both ports that speak them."""

import html
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.network.support import has_tls, messages_of, port, program, running

pytestmark = pytest.mark.slow

# h2spec follows RFC 7540, and libnghttp2 follows RFC 9113, which replaced it.
EXCEPTIONS = {
    # The library keeps no closed streams, and discards their frames, as RFC 9113 allows.
    "http2/5.1 closed: Sends a DATA frame",
    "http2/5.1 closed: Sends a DATA frame after sending RST_STREAM frame",
    "http2/5.1 closed: Sends a HEADERS frame",
    "http2/5.1 closed: Sends a HEADERS frame after sending RST_STREAM frame",
    # These three are the same case whenever the broker has answered before the stray frame comes.
    "http2/5.1 half closed (remote): Sends a DATA frame",
    "http2/5.1 half closed (remote): Sends a HEADERS frame",
    'http2/6.1 Sends a DATA frame on the stream that is not in "open" or "half-closed (local)" '
    "state",
    # Both RFCs want an error, but the library cannot tell such a stream from a closed one.
    # test_smuggling.py shows that its request is not run.
    "http2/5.1.1 Sends stream identifier that is numerically smaller than previous",
    # RFC 9113 deprecates these priorities, and the library passes over every PRIORITY frame.
    "http2/5.3.1 Sends PRIORITY frame that depend on itself",
    "http2/6.3 Sends a PRIORITY frame with 0x0 stream identifier",
    # The whole connection ends, and not just the stream. Any stream error may be treated so.
    "http2/6.9.1 Sends multiple WINDOW_UPDATE frames increasing the flow control window to above "
    "2^31-1 on a stream",
}

# Without ALPN, whatever is not HTTP/2's preface is taken for HTTP/1, and gets a 400 before the end.
SHARED_WITH_HTTP1 = {"http2/3.5 Sends invalid connection preface"}


def run(h2spec, broker, listener, report):
    """Returns the names of the cases that failed or were skipped."""
    # This route reads the body of a POST and answers a GET with one, as h2spec expects.
    flags = [
        "--host",
        "127.0.0.1",
        "--port",
        port(broker, listener),
        "--path",
        messages_of(listener),
    ]
    flags += ["--strict", "--junit-report", report]
    flags += ["--tls", "--insecure"] if has_tls(broker) else []
    output = subprocess.run([h2spec, *map(str, flags)], capture_output=True, text=True, timeout=120)
    print(report.name, output.stdout.rpartition("Failures:")[2], output.stderr)
    # The report is not always XML, since h2spec copies a frame's bytes into it as they are.
    text = report.read_text(errors="replace")
    cases = re.findall(r'<testcase package="(.*?)" classname="(.*?)"[^>]*>(</testcase>)?', text)
    assert len(cases) == 146
    return {f"{package} {html.unescape(name)}" for package, name, is_empty in cases if not is_empty}


def test_only_the_listed_cases_fail(keep, tmp_path):
    """The four runs go side by side, since each mostly waits for timeouts."""
    h2spec = program("h2spec")
    # One case opens more streams than this, and allows only a short time for them all.
    brokers = {
        name: keep(running(tls=name == "with_tls", max_connections=200))
        for name in ("in_clear", "with_tls")
    }
    with ThreadPoolExecutor(4) as pool:
        runs = {
            (listener, name): pool.submit(
                run, h2spec, broker, listener, tmp_path / (listener + name)
            )
            for name, broker in brokers.items()
            for listener in ("http", "grpc")
        }
    for target, each in runs.items():
        allowed = EXCEPTIONS | (SHARED_WITH_HTTP1 if target == ("http", "in_clear") else set())
        assert each.result() - allowed == set(), target
