"""The throw-away broker that users get for their own tests."""

import subprocess
import sys
from datetime import timedelta

import pytest

import headrace
from headrace.testing import Broker
from tests.support import bodies, eventually


def is_serving(url):
    try:
        headrace.connect(url).close()
    except headrace.Unavailable:
        return False
    return True


def test_it_keeps_its_port_and_data_across_a_restart_and_leaves_nothing_behind():
    with Broker() as broker, broker.connect() as client:
        client.publish("q", b"x")
        url, pid = broker.url, broker.pid
        assert broker.restart().url == url
        assert (broker.pid != pid, bodies(client.receive("q"))) == (True, [b"x"])
    assert (broker.pid, broker.data_dir.exists(), is_serving(url)) == (None, False, False)


def test_a_folder_of_the_users_own_is_kept(tmp_path):
    folder = tmp_path / "données 📦"
    for count in (1, 2):
        with Broker(folder) as broker, broker.connect() as client:
            client.publish("q", b"x")
            assert client.stats("q").ready == count
    assert list(tmp_path.iterdir()) == [folder]


def test_it_takes_python_values_and_ignores_the_environment(monkeypatch):
    monkeypatch.setenv("HEADRACE_MAX_BODY", "100")
    config = {"max_body": 1, "shutdown_timeout": timedelta(seconds=1), "log_format": "text"}
    with Broker(**config) as broker, broker.connect() as client, pytest.raises(headrace.TooLarge):
        client.publish("q", b"xx")


def test_a_failure_to_start_says_why():
    with pytest.raises(headrace.HeadraceError, match=r"did not start: .*colour: unknown key"):
        Broker(colour="red").__enter__()


def test_it_does_not_outlive_a_killed_test_run(spawn, tmp_path):
    program = "from headrace.testing import Broker; b = Broker().start(); print(b.url); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    run = spawn([sys.executable, "-uc", program], env={"TMPDIR": str(tmp_path)}, **pipes)
    url = run.stdout.readline().decode().strip()
    assert is_serving(url)
    run.kill()
    eventually(lambda: not is_serving(url))
