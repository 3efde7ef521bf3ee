"""Where the broker's configuration comes from, and how a mistake in it is reported."""

import pytest

from headrace.errors import InvalidArgument
from headrace.server.config import load
from headrace.wire.address import Address


@pytest.fixture
def file(tmp_path):
    return tmp_path / "broker.yaml"


def test_flags_beat_variables_which_beat_the_file(file, monkeypatch):
    file.write_text("shutdown_timeout: 1s\nmax_body: 1KiB\nmax_queues: 1\n")
    monkeypatch.setenv("HEADRACE_SHUTDOWN_TIMEOUT", "2s")
    monkeypatch.setenv("HEADRACE_MAX_BODY", "2KiB")
    monkeypatch.setenv("HEADRACE_MAX_QUEUES", "")
    config = load(file, {"shutdown_timeout": "3s", "max_body": None})
    assert (config.shutdown_timeout, config.max_body, config.max_queues) == (3000, 2048, 1)


def test_the_defaults():
    config = load(None, {})
    assert (str(config.resp_addr), str(config.data_dir)) == ("127.0.0.1:7379", "headrace-data")
    assert (config.shutdown_timeout, config.limits.max_body) == (15_000, 16 * 2**20)


def test_a_folder_in_the_file_is_relative_to_the_file(file):
    file.write_text("data_dir: data")
    assert load(file, {}).data_dir == file.parent / "data"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("max_queues: 1\nmax_bdy: 1", r":2: max_bdy: unknown key; .*max_body"),
        ("_env_prefix: x", r":1: _env_prefix: unknown key"),
        ("max_body: big", r":1: max_body: 'big' is not a size"),
        ("max_queues: 0", r":1: max_queues: must be greater than 0"),
        ("busy_poll: 1", r":1: busy_poll: must be from 0 to 100ms"),
        ("shard_lease: 5000", r":1: shard_lease: must be from 500ms to 1h"),
        ("log_level: a\nlog_level: b", r":2: log_level: this key appears twice"),
        ("a:\n\tb: c", r":2: .*indent with spaces"),
        ("- a", r":1: expected keys and values"),
    ],
)
def test_a_mistake_in_the_file_is_given_with_its_line(file, text, problem):
    file.write_text(text)
    with pytest.raises(InvalidArgument, match=r"broker\.yaml" + problem):
        load(file, {})


def test_a_mistake_elsewhere_names_its_variable_or_flag(file, monkeypatch):
    file.write_text("shutdown_timeout: 1s")
    monkeypatch.setenv("HEADRACE_SHUTDOWN_TIMEOUT", "soon")
    with pytest.raises(InvalidArgument, match=r"^HEADRACE_SHUTDOWN_TIMEOUT: 'soon' is not a"):
        load(file, {})
    with pytest.raises(InvalidArgument, match=r"^--shutdown-timeout: 'later' is not a"):
        load(file, {"shutdown_timeout": "later"})


@pytest.mark.parametrize(
    ("text", "spelled"),
    [("9", "127.0.0.1:9"), (":9", "127.0.0.1:9"), ("host", "host:7379"), ("[::1]:9", "[::1]:9")],
)
def test_an_address_may_leave_a_part_out(text, spelled):
    assert str(Address.parse(text)) == spelled


@pytest.mark.parametrize("text", ["h:x", "h:65536", "h:1/path", "a..b:1", "me:secret@h:1"])
def test_a_bad_address_is_refused_without_repeating_a_password(text):
    with pytest.raises(InvalidArgument, match="is not an address") as refusal:
        Address.parse(text)
    assert "secret" not in str(refusal.value)
