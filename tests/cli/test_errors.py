"""A foreseeable failure is one line, with its cause and its remedy."""

import pytest

from tests.support import FREE_PORTS, fail, free_port, port_of


@pytest.fixture
def nowhere():
    return f"headrace://127.0.0.1:{free_port()}"


def test_a_wrong_flag(nowhere):
    line = fail("publish", "q", "--cuont", url=nowhere)
    assert "--cuont" in line
    assert line.endswith("see `headrace publish --help`")


@pytest.mark.parametrize("command", [["queues"], ["publish", "q", "x"], ["consume", "q"]])
def test_a_broker_that_is_down(nowhere, command):
    assert fail(*command, url=nowhere) == (
        f"error: cannot reach a broker at {nowhere} (connection refused); "
        "start one with `headrace serve`, or check the URL"
    )


def test_a_taken_port_touches_no_data(broker, tmp_path):
    line = fail("serve", *FREE_PORTS, "--resp-addr", port_of(broker), cwd=tmp_path)
    assert f"127.0.0.1:{port_of(broker)} is already in use" in line
    assert list(tmp_path.iterdir()) == []


@pytest.mark.alone("a cluster locks no folder")
def test_a_locked_folder(broker):
    line = fail("serve", *FREE_PORTS, "--data-dir", broker.data_dir)
    assert f"locked by another broker (process {broker.pid}); stop it" in line


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "file").touch()
    line = fail("serve", *FREE_PORTS, "--data-dir", tmp_path / "file")
    assert line.endswith("as the data folder: File exists; choose another with --data-dir")


def test_a_missing_configuration_file(tmp_path):
    line = fail("serve", *FREE_PORTS, "--config", "no.yaml", cwd=tmp_path)
    assert line == "error: cannot read no.yaml: No such file or directory"


def test_a_damaged_journal(own_broker):
    own_broker.stop()
    [path] = own_broker.data_dir.glob("*.journal")
    path.write_bytes(b"junk")
    line = fail("serve", *FREE_PORTS, "--data-dir", own_broker.data_dir)
    assert line == (
        f"error: {path} is damaged at offset 0: it has no header; "
        "start from a backup, or salvage the rest with `headrace repair`"
    )
