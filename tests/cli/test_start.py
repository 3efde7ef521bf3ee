"""What a broker does not need, it does not import: imports are most of a restart."""

import subprocess
import sys


def test_a_broker_starts_without_the_libraries_of_other_commands(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "headrace", "serve", "--stop-with-stdin"]
    command += [f"--{name}-addr=127.0.0.1:0" for name in ("resp", "http", "grpc")]
    ran = subprocess.run(
        command, cwd=tmp_path, input="", capture_output=True, text=True, timeout=60
    )
    imported = {line.rpartition("| ")[2].strip() for line in ran.stderr.splitlines()}
    assert "headrace.server.process" in imported
    assert not imported & {"rich.console", "prometheus_client", "pyarrow", "pyspark", "psycopg"}
