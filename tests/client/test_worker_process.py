"""The worker as a process, which no one message may end, stall or keep from ending."""

import json
import os
import signal
import sys
import textwrap

import pytest

from tests.cluster.support import queue_on
from tests.support import HEADRACE, bodies, eventually

pytestmark = pytest.mark.slow

PRELUDE = """
import asyncio, concurrent.futures, contextvars, functools, logging, multiprocessing
import os, subprocess, sys, threading, time
import headrace

Q = {queue!r}
worker = headrace.Worker({url!r}, drain_timeout={drain_timeout})

def say(*words):
    print(*words, flush=True)
"""
KINDS = pytest.mark.parametrize("kind", ["def", "async def"])


class App:
    """An application's file, and the processes that run it."""

    def __init__(self, folder, spawn, url, queue):
        self._folder, self._spawn, self.url, self._queue = folder, spawn, url, queue
        self.command = [*HEADRACE, "worker", "app:worker"]

    def write(self, source, drain_timeout=1, first=""):
        prelude = PRELUDE.format(queue=self._queue, url=self.url, drain_timeout=drain_timeout)
        ending = "\nif __name__ == '__main__':\n    worker.run()\n    say('returned')\n"
        (self._folder / "app.py").write_text(first + prelude + textwrap.dedent(source) + ending)
        return self

    def start(self, **options):
        with (self._folder / "out").open("a") as out, (self._folder / "err").open("a") as err:
            self.process = self._spawn(
                self.command, cwd=self._folder, stdout=out, stderr=err, **options
            )
        return self

    def touch(self, name):
        (self._folder / name).touch()

    def said(self):
        return (self._folder / "out").read_text().splitlines()

    def log(self):
        return (self._folder / "err").read_text()

    def records(self):
        return [json.loads(line) for line in self.log().splitlines()]

    def stop(self):
        self.process.terminate()
        return self.process.wait(20)


@pytest.fixture
def app(tmp_path, spawn, broker, queue):
    return App(tmp_path, spawn, broker.url, queue)


@pytest.fixture(params=["command", "run"])
def either_way(request, app):
    if request.param == "run":
        app.command = [sys.executable, "app.py"]


def ended(client, queue):
    """How many messages were acked, and how many are dead, once there are no others."""
    eventually(lambda: client.stats(queue).depth == 0)
    return client.stats(queue).acked, client.stats(queue).dead


def notes(client, queue, name):
    return [each.headers["headrace-" + name] for each in client.browse(queue + ".dlq").messages]


# What a handler raises

RAISED = {
    "sys.exit('x')": "SystemExit: x",
    "raise KeyboardInterrupt('x')": "KeyboardInterrupt: x",
    "raise GeneratorExit('x')": "GeneratorExit: x",
    "raise BaseExceptionGroup('x', [SystemExit()])": "BaseExceptionGroup: x (1 sub-exception)",
    "raise Unspeakable": "Unspeakable: <str() failed>",
    "raise Noteless('x')": "Noteless: x",
    "raise ValueError('\\udc80')": "ValueError: \\udc80",
    "raise ValueError('x' * 5_000_000)": "ValueError: xxx",
    "(again := lambda: again())()": "RecursionError",
}


@KINDS
def test_whatever_a_handler_raises_is_a_nack(app, either_way, client, queue, kind):
    client.configure(queue, max_attempts=1)
    client.publish_many(queue, [*RAISED, "pass"])
    app.write(f"""
        class Unspeakable(Exception):
            def __str__(self):
                sys.exit("not even this")

        class Noteless(Exception):
            def __getattr__(self, name):
                raise KeyError(name)

        @worker.handler(Q)
        {kind} handle(message):
            exec(message.body, globals())
    """).start()
    assert ended(client, queue) == (1, len(RAISED))
    for error, expected in zip(notes(client, queue, "error"), RAISED.values(), strict=True):
        assert error.startswith(expected)
    assert all("in handle" in each for each in notes(client, queue, "traceback"))
    assert max(map(len, notes(client, queue, "traceback"))) <= 4096
    assert app.stop() == 0
    assert len(app.log()) < 100_000


def test_what_a_handler_does_to_tasks_spares_the_worker(app, client, queue):
    client.configure(queue, max_attempts=1)
    client.publish_many(queue, ["exit", "cancel", "cancel and wait", "fine"])
    app.write("""
        async def leave():
            sys.exit("x")

        @worker.handler(Q)
        async def handle(message):
            if message.body == b"exit":
                await asyncio.create_task(leave())
            if message.body.startswith(b"cancel"):
                asyncio.current_task().cancel()
            if message.body.endswith(b"wait"):
                await asyncio.sleep(1)
            if message.body == b"fine":
                assert not asyncio.current_task().cancelling()
    """).start()
    assert ended(client, queue) == (2, 2)
    errors = ["SystemExit: x", "RuntimeError: the handler was cancelled"]
    assert (notes(client, queue, "error"), app.stop()) == (errors, 0)


@KINDS
def test_middleware_and_logging_that_raise_spare_the_worker(app, client, queue, kind):
    client.configure(queue, max_attempts=1)
    client.publish_many(queue, ["before", "after", "fine"])
    app.write(f"""
        logging.getLogger("headrace").addFilter(lambda record: record.exc_info and sys.exit(3))

        @worker.around_message
        def around(message):
            if message.body == b"before":
                sys.exit("before")
            yield
            if message.body == b"after":
                sys.exit("after")

        @worker.handler(Q)
        {kind} handle(message):
            pass
    """).start()
    assert ended(client, queue) == (1, 2)
    assert notes(client, queue, "error") == ["SystemExit: before", "SystemExit: after"]


@KINDS
def test_a_worker_with_no_descriptor_to_spare_still_settles(app, client, queue, kind):
    client.configure(queue, lease=2, max_attempts=1)
    client.publish_many(queue, ["fine", "raise", "fine"])
    app.write(f"""
        import resource

        @worker.handler(Q)
        {kind} handle(message):
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
            assert message.body == b"fine"
    """).start()
    assert ended(client, queue) == (2, 1)
    assert notes(client, queue, "error") == ["AssertionError: "]


# Hooks


def test_a_plain_hook_has_djangos_database_the_loop_and_the_main_thread(app, client, queue):
    client.publish(queue, "x")
    app.write("""
        import django.conf, django.db, signal

        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}
        django.conf.settings.configure(DATABASES={"default": database})

        @worker.on_startup
        @worker.on_shutdown
        def hook():
            django.db.connection.cursor().execute("select 1")
            asyncio.get_running_loop()
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            say("hook")

        @worker.handler(Q)
        async def handle(message):
            try:
                django.db.connection.cursor()
            except Exception as error:
                say(type(error).__name__)
            worker.stop()
    """).start()
    assert (app.process.wait(30), app.said()) == (0, ["hook", "SynchronousOnlyOperation", "hook"])


# Children


def test_a_forked_child_can_settle_its_parents_message(app, client, queue):
    client.publish(queue, "x")
    app.write("""
        @worker.handler(Q)
        def handle(message):
            child = multiprocessing.get_context("fork").Process(target=message.reject, args=["no"])
            child.start()
            child.join()
    """).start()
    assert (ended(client, queue), notes(client, queue, "reason")) == ((0, 1), ["no"])


@KINDS
def test_a_signal_to_a_child_ends_the_child_alone(app, either_way, client, queue, kind):
    client.publish_many(queue, ["fork"] * 10 + ["spawn", "subprocess", "os.fork"])
    app.write(f"""
        @worker.handler(Q)
        {kind} handle(message):
            if message.body == b"os.fork":
                say(os.waitstatus_to_exitcode(os.waitpid(os.fork() or sys.exit(7), 0)[1]))
            elif message.body == b"subprocess":
                child = subprocess.Popen(["sleep", "5"], preexec_fn=os.getpid)
                child.terminate()
                say(child.wait())
            else:
                context = multiprocessing.get_context(message.body.decode())
                child = context.Process(target=time.sleep, args=[5])
                child.start()
                child.terminate()
                child.join()
                say(child.exitcode)
    """).start()
    assert ended(client, queue) == (13, 0)
    assert app.said() == ["-15"] * 12 + ["7"]
    assert (client.stats(queue).retried, app.process.poll()) == (0, None)


# Stopping

LEFT_RUNNING = {
    "to_thread": ("async def", "await asyncio.to_thread(time.sleep, 60)"),
    "blocked loop": ("async def", "time.sleep(60)"),
    "deaf to signals": ("async def", "block_in_c()"),
    "deaf to cancellation": ("async def", "await stubborn()"),
    "thread": ("def", "threading.Thread(target=time.sleep, args=[60], daemon=False).start()"),
    "executor": ("def", "concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 60).result()"),
    "child": ("def", "multiprocessing.Process(target=time.sleep, args=[60]).start()"),
}


def start_stuck(app, client, queue, what, drain_timeout):
    kind, line = LEFT_RUNNING[what]
    client.publish(queue, "x")
    source = f"""
        async def stubborn():
            for _ in range(60):
                try:
                    await asyncio.sleep(1)
                except asyncio.CancelledError:
                    pass

        worker.on_shutdown(lambda: say("drained"))

        def block_in_c():
            import sqlite3
            holder = sqlite3.connect("db")
            holder.execute("begin exclusive")
            sqlite3.connect("db", timeout=60).execute("begin exclusive")

        @worker.handler(Q)
        {kind} handle(message):
            threading.Timer(0.1, say, ["began"]).start()
            {line}
    """
    eventually(app.write(source, drain_timeout).start().said)


@pytest.mark.parametrize("what", LEFT_RUNNING)
def test_the_drain_timeout_holds_whatever_is_left_running(app, client, queue, what):
    start_stuck(app, client, queue, what, drain_timeout=0.1)
    assert app.stop() == 0


def test_run_returns_although_a_thread_is_left_running(app, client, queue):
    app.command = [sys.executable, "app.py"]
    start_stuck(app, client, queue, "to_thread", drain_timeout=0.1)
    assert (app.stop(), app.said()) == (0, ["began", "drained", "returned"])


@pytest.mark.parametrize("what", ["deaf to signals", "thread"])
def test_a_second_signal_ends_it_whatever_is_left_running(app, either_way, client, queue, what):
    start_stuck(app, client, queue, what, drain_timeout=3600)
    app.process.terminate()
    eventually(lambda: not client.consumers(queue))
    assert app.stop() in (-signal.SIGTERM, 128 + signal.SIGTERM)


def test_a_second_signal_ends_it_after_the_drain_too(app, either_way, client, queue):
    start_stuck(app, client, queue, "to_thread", drain_timeout=0.1)
    app.process.terminate()
    eventually(lambda: "drained" in app.said())
    assert app.stop() in (-signal.SIGTERM, 128 + signal.SIGTERM)


CHILDREN = {
    "subprocess": "subprocess.run(['sh', '-c', 'echo began; exec sleep 60'], check=True)",
    "pool": "concurrent.futures.ProcessPoolExecutor(1).submit(begin).result()",
}


@pytest.mark.parametrize(
    ("child", "number"), [("subprocess", signal.SIGINT), *((c, signal.SIGTERM) for c in CHILDREN)]
)
def test_a_child_that_the_stop_signal_kills_spends_no_attempt(app, client, queue, child, number):
    client.configure(queue, max_attempts=1)
    client.publish(queue, "x")
    source = f"""
        def begin():
            say("began")
            time.sleep(60)

        @worker.handler(Q)
        def handle(message):
            {CHILDREN[child]}
    """
    eventually(app.write(source, drain_timeout=30).start(start_new_session=True).said)
    os.killpg(app.process.pid, number)
    assert app.process.wait(20) == 0
    assert (client.stats(queue).ready, client.stats(queue).retried) == (1, 0)


def test_other_failures_spend_an_attempt_while_stopping_or_not(app, client, queue):
    client.configure(queue, max_attempts=1)
    client.publish_many(queue, ["kill $$", "exit 1"])
    app.write("""
        @worker.handler(Q)
        def handle(message):
            if message.body == b"exit 1":
                worker.stop()
            subprocess.run(message.body, shell=True, check=True)
    """).start()
    assert ended(client, queue) == (0, 2)


HANGING_UP = """
    import signal

    @worker.handler(Q)
    def handle(message):
        for _ in range(2):  # As from a terminal that closes, and then from its shell.
            os.kill(os.getpid(), signal.SIGHUP)
            time.sleep(0.2)
"""


def test_a_hangup_drains(app, client, queue):
    client.publish_many(queue, ["a", "b"])
    app.write(HANGING_UP, first="import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)\n")
    assert app.start().process.wait(30) == 0
    stats = client.stats(queue)
    assert (stats.acked, stats.ready, stats.retried) == (1, 1, 0)


@pytest.mark.parametrize(
    "setup",
    [
        "signal.signal(signal.SIGHUP, signal.SIG_IGN)",
        "signal.signal(signal.SIGHUP, say)",
        "worker.on_startup(lambda: signal.signal(signal.SIGHUP, say))",
    ],
)
def test_a_hangup_is_left_to_an_application_that_has_a_use_for_it(app, client, queue, setup):
    client.publish_many(queue, ["a", "b"])
    app.write(f"{HANGING_UP}\n    {setup}").start()
    assert (ended(client, queue), app.process.poll()) == ((2, 0), None)


def test_what_lapsed_while_the_process_was_frozen_is_not_run(app, client, queue):
    client.configure(queue, lease=1, max_attempts=1)
    client.publish_many(queue, ["freeze", "lapse", "lapse"])
    app.write("""
        import signal

        @worker.handler(Q, prefetch=3)
        def handle(message):
            say(message.body.decode())
            if message.body == b"freeze":
                signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
    """).start()
    assert ended(client, queue) == (0, 3)
    app.process.send_signal(signal.SIGCONT)
    client.publish(queue, "fresh")
    assert (ended(client, queue), app.said()) == ((1, 3), ["freeze", "fresh"])


# Timeouts

WATCHED = """
    span = contextvars.ContextVar("span")

    @worker.around_message
    def around(message):
        token = span.set(message.body.decode())
        try:
            yield
        except Exception as error:
            seen = span.get()
            span.reset(token)
            say(seen, type(error).__name__)
            raise

    def hang_here():
        time.sleep(60)

    def plain(message):
        assert span.get() == message.body.decode()
        if message.body == b"hang":
            hang_here()

    async def obedient(message):
        async def hang_here():
            await asyncio.sleep(60)

        if message.body == b"hang":
            await hang_here()

    async def stubborn(message):
        while message.body == b"hang":
            try:
                await obedient(message)
            except asyncio.CancelledError:
                pass

    def decorated(message):
        return obedient(message)
"""


@pytest.mark.parametrize(
    "function", ["plain", "obedient", "decorated", pytest.param("stubborn", marks=pytest.mark.slow)]
)
def test_a_message_that_hangs_holds_up_no_other(app, client, queue, function):
    client.configure(queue, max_attempts=3, backoff=0)
    client.publish(queue, "hang")
    app.write(f"{WATCHED}\n    worker.handler(Q, concurrency=2, timeout=0.3)({function})").start()
    assert ended(client, queue) == (0, 1)
    client.publish(queue, "fine")
    assert ended(client, queue) == (1, 1)
    assert app.said() == ["hang TimeoutError"] * 3
    failures = [each for each in app.records() if each["event"] == "handler failed"]
    assert ["in hang_here" in each["exception"] for each in failures] == [True] * 3
    assert "in hang_here" in notes(client, queue, "traceback")[0]


def test_a_worker_with_too_many_stuck_threads_says_so_and_fails(app, either_way, client, queue):
    client.configure(queue, max_attempts=0, backoff=0)
    client.publish_many(queue, ["hang"] * 8)
    app.write(f"{WATCHED}\n    worker.handler(Q, concurrency=8, timeout=0.05)(plain)").start()
    assert app.process.wait(30) == 1
    assert "are still running past their timeout" in app.log()


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("time.sleep(60)", "has blocked the event loop"),
        ("await asyncio.to_thread(time.sleep, 60)", "every thread of asyncio's default executor"),
    ],
)
def test_a_worker_whose_loop_cannot_serve_says_so_and_fails(app, client, queue, line, complaint):
    client.configure(queue, max_attempts=0, backoff=0)
    client.publish(queue, "x")
    source = f"""
        @worker.handler(Q, timeout=0.05)
        async def handle(message):
            {line}
    """
    assert app.write(source, drain_timeout=3600).start().process.wait(40) == 1
    assert complaint in app.log()
    assert line in app.log()


# Crashes


@pytest.mark.parametrize(
    ("kind", "max_attempts", "where"),
    [("def", 1, "broker"), ("async def", 3, "broker"), ("def", 2, "cluster")],
)
def test_a_crash_dead_letters_no_message_of_another_queue(
    request, app, queue, kind, max_attempts, where
):
    found = request.getfixturevalue(where)
    broker = found.brokers[0] if where == "cluster" else found
    poisoned, healthy = queue_on(0, queue), queue_on(1, queue)
    app.url = broker.url
    pause = "await asyncio.sleep" if kind == "async def" else "time.sleep"
    app.write(f"""
        @worker.handler({poisoned!r})
        {kind} crash(message):
            {pause}(0.3)
            os._exit(1)

        @worker.handler({healthy!r})
        {kind} slow(message):
            {pause}(1)
    """)
    with broker.connect() as client:
        for name in (poisoned, healthy):
            client.configure(name, max_attempts=max_attempts, backoff=0)
            client.publish(name, name)

        def is_done():
            return not (client.stats(poisoned).depth or client.stats(healthy).depth)

        for _ in range(max_attempts + 2):
            app.start()
            eventually(lambda: app.process.poll() or is_done())
        assert (ended(client, poisoned), ended(client, healthy)) == ((0, 1), (1, 0))
        assert notes(client, poisoned, "attempts") == [str(max_attempts)]


def test_a_suspect_runs_alone_and_then_every_queue_is_served_again(app, client, queue):
    other = queue + "-other"
    client.configure(queue, max_attempts=1)
    client.publish(other, "long")
    app.write(f"""
        @worker.handler(Q, concurrency=5)
        @worker.handler({other!r}, concurrency=5)
        def handle(message):
            say(message.body.decode())
            while message.body == b"long" and not os.path.exists("go"):
                time.sleep(0.01)
            say("end")
    """)
    client.publish_many(queue, ["a", "b"])
    with client.subscribe(queue) as lost:
        assert bodies([lost.get(10), lost.get(10)]) == [b"a", b"b"]
        eventually(app.start().said)
    eventually(lambda: not client.consumers(other))
    client.publish(other, "later")
    app.touch("go")
    assert (ended(client, queue), ended(client, other)) == ((2, 0), (2, 0))
    assert app.said()[:4] == ["long", "end", "a", "end"]
    assert app.said()[4:] == ["b", "end", "later", "end"]


# Green threads

PATCH = "from gevent import monkey; monkey.patch_all()\n"


def test_a_worker_refuses_green_threads_at_its_start(app, either_way):
    app.write("worker.handler(Q)(print)", first=PATCH).start()
    assert app.process.wait(20) == 1
    assert "cannot run under green threads" in app.log()


@pytest.mark.parametrize("first", [PATCH, "import headrace\n" + PATCH], ids=["early", "late"])
def test_the_client_works_under_green_threads(app, client, queue, first):
    app.command = [sys.executable, "app.py"]
    source = """
        import gevent

        def consume(subscription):
            for _ in range(100):
                subscription.get(20).ack()

        async def own_loop():
            async with headrace.connect_async(worker.url) as client:
                await client.publish(Q + "-async", "async")
                async with client.subscribe(Q + "-async") as subscription:
                    say((await subscription.get(20)).body.decode())

        with headrace.connect(worker.url) as client, client.subscribe(Q) as subscription:
            consumers = [gevent.spawn(consume, subscription) for _ in range(3)]
            gevent.sleep(0.05)
            producers = [gevent.spawn(client.publish, Q, "x") for _ in range(300)]
            gevent.joinall(consumers + producers, raise_error=True)
            asyncio.run(own_loop())
            if not (child := os.fork()):
                gevent.sleep(0.3)
                say(len(client.consumers(Q)), "consumer")
                os._exit(0)
            os.waitpid(child, 0)
            threading.Timer(0.1, client.publish, [Q, "last"]).start()
            next(subscription).ack()
        sys.exit()
    """
    assert app.write(source, first=first).start().process.wait(30) == 0, app.log()
    assert (app.said(), client.stats(queue).acked) == (["async", "1 consumer"], 301)
    assert "Traceback" not in app.log()


# Logging

LOGGING = """
    @worker.handler(Q)
    def handle(message):
        logging.getLogger("app").info("from the app")
        logging.getLogger("django.request").warning("from django")
"""


def logged_by(app, client, queue, setup):
    client.publish(queue, "x")
    app.write(textwrap.dedent(LOGGING) + setup).start()
    assert (ended(client, queue), app.stop()) == ((1, 0), 0)
    return app.log().splitlines()


@pytest.mark.parametrize("when", ["{}", "worker.on_startup(lambda: {})"])
def test_the_command_keeps_the_applications_logging(app, client, queue, when):
    setup = when.format("logging.basicConfig(level='WARNING', format='APP %(message)s')")
    assert logged_by(app, client, queue, setup) == ["APP from django"]


def test_the_command_logs_djangos_lines_once(app, client, queue):
    setup = "import django.conf; django.conf.settings.configure(DEBUG=True); django.setup()"
    *ours, djangos = logged_by(app, client, queue, setup)
    assert [json.loads(line)["event"] for line in ours] == ["working", "from the app"]
    assert djangos == "from django"


def test_the_command_logs_for_an_application_that_sets_up_nothing(app, client, queue):
    setup = (
        "logging.getLogger('app').info('importing')\n"
        "import structlog; worker.on_shutdown(lambda: structlog.get_logger().info('structured'))"
    )
    events = [json.loads(line)["event"] for line in logged_by(app, client, queue, setup)]
    assert events == ["importing", "working", "from the app", "from django", "structured"]
