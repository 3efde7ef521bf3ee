"""Redis's own clients, with their default settings."""

import subprocess

import pytest
import redis

from tests.raw import pack
from tests.support import bodies, port_of, require

pytestmark = pytest.mark.slow


def run(program, broker, *arguments, input=b""):
    require(program)
    command = [program, "-h", "127.0.0.1", "-p", str(port_of(broker)), *arguments]
    result = subprocess.run(command, input=input, capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")
    return result.stdout.decode()


@pytest.mark.parametrize("options", [{}, {"protocol": 2}, {"protocol": 3, "client_name": "me"}])
def test_redis_py_publishes_receives_and_acks(broker, client, queue, options):
    with redis.Redis("127.0.0.1", port_of(broker), **options) as stock:
        assert stock.ping()
        assert stock.publish(queue, b"\0\xff\r\n") == b"OK"
        [message] = stock.execute_command("HR.RECEIVE", queue)
        if isinstance(message, list):
            message = dict(zip(message[::2], message[1::2], strict=True))
        assert message[b"body"] == b"\0\xff\r\n"
        assert stock.execute_command("HR.ACK", message[b"receipt"]) == b"OK"
        with pytest.raises(redis.ResponseError, match="LEASE_LOST"):
            stock.execute_command("HR.ACK", message[b"receipt"])
    assert client.stats(queue).acked == 1


def test_redis_py_pipelines(broker, client, queue):
    sent = [b"%d" % number for number in range(1000)]
    with redis.Redis("127.0.0.1", port_of(broker)) as stock:
        pipeline = stock.pipeline(transaction=False)
        for body in sent:
            pipeline.publish(queue, body)
        assert pipeline.execute() == [b"OK"] * 1000
    assert bodies(client.receive(queue, 2000)) == sent


@pytest.mark.parametrize(("flags", "shown"), [([], "body\nhello\n"), (["-3"], "body hello\n")])
def test_redis_cli_publishes_and_receives(broker, queue, flags, shown):
    assert run("redis-cli", broker, *flags, "PUBLISH", queue, "hello") == "OK\n"
    assert shown in run("redis-cli", broker, *flags, "HR.RECEIVE", queue)


@pytest.mark.parametrize("spell", [pack, lambda *words: " ".join(words).encode() + b"\r\n"])
def test_redis_cli_mass_inserts(broker, client, queue, spell):
    data = b"".join(spell("PUBLISH", queue, str(number)) for number in range(5000))
    assert "errors: 0, replies: 5000" in run("redis-cli", broker, "--pipe", input=data)
    assert bodies(client.receive(queue, 9000)) == [b"%d" % number for number in range(5000)]


def test_redis_benchmark_runs_without_warnings(broker, client, queue):
    output = run("redis-benchmark", broker, "-n", "500", "PUBLISH", queue, "x")
    assert "500 requests completed" in output
    assert client.stats(queue).ready == 500
