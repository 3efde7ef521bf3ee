"""One way to call the Python, Java and Node clients, so that a scenario is written once.

A driver is a small program with one client. For each line `{"do": name, ...}` it writes a line
`{"result": ...}`, or `{"code", "message", "ids"}` if the client raised its own kind of error. Any
other failure ends the program. Bodies are in hexadecimal, times are in milliseconds, and a message
that has been received is named by its receipt.

`work` runs the client's worker in the background. Its handler notes each run, and then does what
the message's header `do` says: `fail`, `reject`, `stop` the worker, `hold` until `let_go`, or
`chain` to the queue that the body names. `try_chain` does the same, and catches any refusal.
"""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress

from tests.support import ROOT, require, unavailable

JAVA = ROOT / "clients/java/client/target"
NODE = ROOT / "clients/node"
LANGUAGES = ["python", "java", "node"]


class Refusal(Exception):
    def __init__(self, code, message, ids=()):
        super().__init__(message)
        self.code, self.ids = code, ids


class Driver:
    """Each action is a method, as in `driver.publish(queue="q", message=outgoing("hello"))`."""

    def __init__(self, process):
        self.process = process

    def __getattr__(self, action):
        def call(**arguments):
            self.process.stdin.write(json.dumps({"do": action, **arguments}).encode() + b"\n")
            self.process.stdin.flush()
            line = self.process.stdout.readline()
            assert line, "the driver has ended"
            if "code" in (reply := json.loads(line)):
                raise Refusal(**reply)
            return reply.get("result")

        return call


def built(path):
    if not path.exists():
        unavailable(f"{path.name} is missing; `make clients` builds it")
    return path


def java_class_path():
    libraries = built(JAVA / "test-classpath").read_text()
    return f"{JAVA / 'classes'}:{JAVA / 'test-classes'}:{libraries}"


@contextmanager
def driving(language):
    if language == "python":
        command = [sys.executable, "-m", "tests.every_client.python_driver"]
    elif language == "java":
        command = ["java", "-XX:TieredStopAtLevel=1", "-cp", java_class_path(), "headrace.Driver"]
    else:
        command = ["node", built(NODE / "dist/test/driver.js")]
    require(command[0])
    process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        yield Driver(process)
    finally:
        process.kill()
        with suppress(BrokenPipeError):
            process.communicate()


def outgoing(body, **options):
    return {"body": (body.encode() if isinstance(body, str) else body).hex(), **options}


def texts(messages):
    return [bytes.fromhex(each["body"]).decode() for each in messages]


def receipts(messages):
    return [each["receipt"] for each in messages]
