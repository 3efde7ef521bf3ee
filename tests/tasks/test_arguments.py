"""Typed arguments and results, and what may be declared a task."""

import enum
import math
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import pydantic
import pytest

import headrace


@dataclass
class Line:
    sku: str
    quantity: int = 1
    label: bytes = b""


class Customer(pydantic.BaseModel):
    name: str = pydantic.Field(alias="fullName")
    since: date


class Company(pydantic.BaseModel):
    number: int


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Person(pydantic.BaseModel):
    number: int


class Branch(Company):
    town: str


class Aliased(pydantic.BaseModel):
    user_id: int = pydantic.Field(0, validation_alias="userId")


@dataclass(eq=False)
class Reading:
    values: Sequence[float]


class Colour(enum.Enum):
    RED = "red"


CUSTOMER = Customer(fullName="Åsa", since=date(2020, 2, 29))
VALUES = [
    (int, 2**70),
    (float, math.inf),
    (str, "a\x00📦"),
    (bytes, b"\xff\x00"),
    (bool, False),
    (int | None, None),
    (Decimal, Decimal("0.10")),
    (UUID, UUID(int=7)),
    (Path, Path("a/b")),
    (datetime, datetime(2030, 1, 1, tzinfo=UTC)),
    (timedelta, timedelta(days=1, microseconds=1)),
    (Colour, Colour.RED),
    (tuple[int, str], (1, "a")),
    (set[int], {1, 2}),
    (dict[int, list[Line]], {1: [Line("a", 2, b"\xff")]}),
    (Line, Line("a", label=b"\xfe")),
    (Customer, CUSTOMER),
    (Customer | Company, Company(number=7)),
]


def echo_task(app, kind):
    def echo(value):
        return value

    if kind is not None:
        echo.__annotations__ = {"value": kind, "return": kind}
    return app.task(echo)


@pytest.mark.parametrize(("kind", "value"), VALUES, ids=str)
def test_a_value_arrives_and_returns_as_it_was_given(app, enter, kind, value):
    echo = echo_task(app, kind)
    jobs = enter(app)
    job = echo.enqueue(value)
    [arrived] = [each.arguments["value"] for each in jobs.waiting()]
    jobs.drain()
    assert (arrived, type(arrived)) == (job.result(), type(job.result())) == (value, type(value))


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        (int, "7", "value: Input should be a valid integer, not str"),
        (int, None, "not NoneType"),
        (str, b"7", "not bytes"),
        (Literal["a"], "b", "should be 'a'"),
        (Annotated[int, pydantic.Field(gt=0)], 0, "greater than 0"),
        (list[int], [1, "2"], r"value\.1"),
        (Line, {"sku": "a"}, "instance of Line"),
        (Line, Line("a", "two"), "quantity"),
        (None, date(2030, 1, 1), "no annotation takes only what JSON has, not date"),
        (None, {"a": Line("a")}, "not Line"),
        (Login, Login(password="x"), "value.password would arrive with another value"),
        (Company | Person, Person(number=1), "is a Person, but would arrive as a Company"),
        (Company, Branch(number=1, town="a"), "is a Branch, but would arrive as a Company"),
        (Aliased, Aliased(userId=5), "user_id"),
        (dict[str, Any], {"at": date(2030, 1, 1)}, "value.at is a date, but would arrive as a str"),
        (dict, {1: 2}, "value would arrive with another value"),
    ],
    ids=str,
)
def test_a_wrong_value_fails_at_the_enqueue(app, enter, kind, value, cause):
    echo = echo_task(app, kind)
    jobs = enter(app)
    with pytest.raises(headrace.InvalidArgument, match=f"task 'echo'.*{cause}"):
        echo.enqueue(value)
    assert jobs.waiting() == []


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((), {}, "missing a required argument: 'value'"),
        ((1, 2), {}, "too many positional"),
        ((1,), {"other": 2}, "unexpected keyword argument 'other'"),
    ],
)
def test_a_wrong_call_is_a_type_error(app, args, kwargs, cause):
    with pytest.raises(TypeError, match=cause):
        echo_task(app, int).enqueue(*args, **kwargs)


def test_a_keyword_only_argument_cannot_be_given_by_position(app):
    @app.task
    def resize(width: int, *, height: int) -> None: ...

    with pytest.raises(TypeError, match="too many positional"):
        resize.enqueue(1, 2)


def test_a_value_that_is_merely_unequal_has_not_changed(app, enter):
    echo = echo_task(app, Reading)
    jobs = enter(app)
    echo.enqueue(Reading((1.0, math.nan)))
    assert str(jobs.waiting()[0].arguments["value"].values) == "[1.0, nan]"


def test_the_message_is_a_json_object_of_the_arguments_that_were_given(app, enter):
    @app.task(queue="emails")
    def welcome(self: int, to: Customer, *, json: str = "default") -> None: ...

    enter(app)
    job = welcome.using(headers={"tenant": "a"}).enqueue(7, to=CUSTOMER)
    [message] = app.client.receive("emails")
    assert message.json() == {"self": 7, "to": {"fullName": "Åsa", "since": "2020-02-29"}}
    assert message.headers == {"headrace-task": "welcome", "headrace-job": job.id, "tenant": "a"}


def test_any_client_can_enqueue_a_task(app, enter):
    @app.task
    def total(lines: list[Line], extra: int = 1) -> list[object]:
        return [headrace.current_job().id, sum(each.quantity for each in lines) + extra]

    jobs = enter(app)
    id = app.client.publish("default", '{"lines": [{"sku": "a"}]}', {"headrace-task": "total"})
    jobs.drain()
    assert total.job(id).result() == [id, 2]


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        ('{"value": "seven"}', None, "value: Input should be a valid integer"),
        ('{"value": 1, "more": 2}', None, "more: Extra inputs"),
        ("{}", None, "value: Field required"),
        ("[1]", None, "should be an object"),
        (b"\xff", None, "Invalid JSON"),
        ('{"value": 1}', {}, "has no header headrace-task"),
    ],
)
def test_what_cannot_be_decoded_is_dead_lettered_at_once(app, enter, body, headers, cause):
    echo_task(app, int)
    jobs = enter(app)
    app.client.publish("default", body, {"headrace-task": "echo"} if headers is None else headers)
    jobs.drain()
    [dead] = app.client.receive("default.dlq")
    assert cause in dead.headers["headrace-reason"]
    assert dead.headers["headrace-attempts"] == "1"


@pytest.mark.parametrize("value", ["seven", object()])
def test_a_wrong_result_is_not_worked_out_again(app, enter, value):
    @app.task
    def count() -> int:
        return value

    jobs = enter(app)
    job = count.enqueue()
    jobs.drain(raises=False)
    with pytest.raises(headrace.JobFailed, match="task 'count' gave a wrong result"):
        job.result()
    assert job.track().attempt == 1


def test_a_task_is_still_its_function(app):
    @app.task(name="math.double", queue="sums")
    def double(n: int) -> int:
        """Twice."""
        return 2 * n

    assert (double(2), double.__doc__, double.name, double.queue) == (
        (4, "Twice.", "math.double", "sums")
    )


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (lambda *rest: None, {}, "variadic positional parameter 'rest'"),
        (lambda **rest: None, {}, "variadic keyword parameter 'rest'"),
        (lambda: (yield), {}, "must not yield"),
        (lambda day: None, {"cron": "@daily"}, "'day' needs a default"),
        (lambda: None, {"timezone": "UTC"}, "either cron="),
        (lambda: None, {"max_attempts": 0}, "at least 1"),
        (lambda: None, {"backoff": "soon"}, "backoff"),
        (lambda: None, {"retry_on": [OSError]}, "a tuple of them"),
        (lambda: None, {"queue": "a.dlq"}, "dead-letter queue"),
        (lambda: None, {"queue": ""}, "a queue name"),
        (lambda: None, {"name": "first"}, "already has a task named 'first'"),
        (lambda: None, {"concurrency": 3}, "another on 'default' has 2"),
    ],
)
def test_a_wrong_declaration_says_why(app, function, options, cause):
    app.task(name="first", concurrency=2)(lambda: None)
    with pytest.raises(headrace.InvalidArgument, match=cause):
        app.task(**options)(function)


@pytest.mark.parametrize(
    ("kind", "cause"), [("Missing", "name 'Missing' is not"), (subprocess.Popen, "no form in JSON")]
)
def test_an_annotation_that_cannot_work_stops_the_worker_at_its_start(worker, kind, cause):
    echo_task(worker, kind)
    with pytest.raises(headrace.InvalidArgument, match=cause):
        worker.run()


def test_a_queue_has_a_handler_or_tasks(app):
    app.handler("default")(print)
    echo_task(app, int)
    with pytest.raises(headrace.InvalidArgument, match="both a handler and tasks"):
        app.run()


def test_using_refuses_what_it_does_not_know(app):
    with pytest.raises(headrace.InvalidArgument, match="no option 'countdown'; it takes delay"):
        (echo := echo_task(app, int)).using(countdown=5)
    with pytest.raises(headrace.InvalidArgument, match="job_id must be text, not UUID"):
        echo.using(job_id=UUID(int=7))


def test_a_field_is_no_default(app):
    field = pydantic.Field(3)
    with pytest.raises(headrace.InvalidArgument, match="'n' is a Field"):
        app.task(name="a")(lambda n=field: n).enqueue()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"key_concurency": 1}, "did you mean key_concurrency"), ({"rate": "fast"}, "5/s")],
)
def test_a_wrong_setting_fails_where_it_is_declared(app, changes, cause):
    with pytest.raises(headrace.InvalidArgument, match=cause):
        app.configure("default", **changes)


CHECKED = """
import headrace

worker = headrace.Worker()

@worker.task(queue="a")
def plain(user_id: int) -> str: ...

@worker.task
async def later(user_id: int) -> bytes: ...

@worker.task
def after(group: headrace.Group, album: str) -> None: ...

async def main() -> None:
    reveal_type(plain.using(delay=1).enqueue(user_id=7).result())
    reveal_type(await (await later.aenqueue(7)).aresult())
    reveal_type(later.job("id").result())
    reveal_type(await later(7))
    headrace.group([plain.enqueue(1)], then=after, album="a")
    plain.enqueue(user_id="7")  # wrong
    later.enqueue()  # wrong
    plain.using(dealy=1)  # wrong
    headrace.group([], then=after, album=1)  # wrong
"""


@pytest.mark.slow
def test_mypy_checks_an_enqueue(tmp_path):
    command = [sys.executable, "-m", "mypy", "--disable-error-code=empty-body", "-c", CHECKED]
    lines = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path
    ).stdout.splitlines()
    revealed = [
        line.split('"')[1].removeprefix("builtins.") for line in lines if "Revealed" in line
    ]
    assert revealed == ["str", "bytes", "bytes", "bytes"]
    wrong = {n for n, line in enumerate(CHECKED.splitlines(), 1) if line.endswith("# wrong")}
    assert {int(line.split(":")[1]) for line in lines if ": error:" in line} == wrong
