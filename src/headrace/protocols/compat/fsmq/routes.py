"""FSMQ's routes. Each checks the method, then the token, then its other fields."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from urllib.parse import quote

from headrace.broker.access import Right
from headrace.broker.soon import Soon, outcome
from headrace.errors import HeadraceError, InvalidArgument, NotFound
from headrace.protocols.compat.fsmq.ledger import Ledger
from headrace.protocols.compat.fsmq.pool import LOCKED
from headrace.protocols.compat.fsmq.webhooks import Webhooks
from headrace.protocols.hosts import AnySession
from headrace.protocols.http import forms
from headrace.protocols.http.exchange import BINARY, Exchange, Response
from headrace.protocols.http.routing import ANY_METHOD, Entry, Route, refuse_in_text
from headrace.protocols.messages import unpack

_FORM_TYPE = b"application/x-www-form-urlencoded"
_SMALL_FORM_BYTES = 2**16
_IDS_PER_PAGE = 10_000
_OK = Response(200, b"OK\n")
_END_OF_QUEUE = Response(404, b"EOQ")


class _Form(dict[str, bytes]):
    def required(self, name: str) -> bytes:
        if not self.get(name):
            raise InvalidArgument(f"the field {name} is missing or empty")
        return self[name]

    def text(self, name: str) -> str:
        return forms.text(self.required(name), f"the field {name}")


_Action = Callable[[AnySession, _Form], Awaitable[Response]]
_Change = Callable[[str, str], Soon[None]]


class Fsmq:
    def __init__(self, ledger: Ledger, webhooks: Webhooks) -> None:
        self._ledger = ledger
        self._webhooks = webhooks

    def routes(self, prefix: str) -> list[Route]:
        prefix = quote(f"/{prefix.strip('/')}").rstrip("/")
        actions: dict[str, _Action] = {
            "/token/get": self._get_token,
            "/queue/put-job": self._put_job,
            "/queue/get-job": self._get_job,
            "/queue/get-batch": self._get_batch,
            "/queue/get-job-payload": self._get_payload,
            "/queue/lock-job": partial(self._change, lambda session: session.lock),
            "/queue/unlock-job": partial(self._change, lambda session: session.unlock),
            "/queue/ack-job": partial(self._change, lambda session: session.ack_id),
            "/queue/discard-all-jobs": self._discard,
        }
        checks = [
            Route("GET", f"{start}/healthcheck", _healthcheck, entry=Entry.OPEN)
            for start in {prefix, ""}
        ]
        return checks + [
            Route(ANY_METHOD, prefix + path, partial(self._serve, action), _refuse, Entry.TOKEN)
            for path, action in actions.items()
        ]

    async def _serve(self, action: _Action, exchange: Exchange) -> Response:
        if exchange.method != "POST":
            return Response(503, b"this route takes POST\n")
        form = await _read_form(exchange, with_payload=action == self._put_job)
        if action != self._get_token:
            await outcome(exchange.session.sign_in_by_token(form.get("token", b"")))
        return await action(exchange.session, form)

    async def _get_token(self, session: AnySession, form: _Form) -> Response:
        session.sign_in(form.get("token", b""))
        return Response(200, await outcome(session.issue_token()) + b"\n")

    async def _put_job(self, session: AnySession, form: _Form) -> Response:
        session.grants().require_somewhere(Right.PUBLISH)
        queue = form.text("queue")
        id = await session.publish_one(queue, form.required("payload"))
        self._webhooks.notify(queue)
        return Response(200, id.encode())

    async def _get_job(self, session: AnySession, form: _Form) -> Response:
        ids, _ = await self._offered(session, form.text("queue"), 0, 1)
        return Response(200, ids[0].encode()) if ids else _END_OF_QUEUE

    async def _get_batch(self, session: AnySession, form: _Form) -> Response:
        async def pages(ids: list[str], cursor: int) -> AsyncGenerator[bytes, None]:
            yield _lines(ids)
            while cursor:
                ids, cursor = await self._offered(session, queue, cursor, _IDS_PER_PAGE)
                yield _lines(ids)

        queue = form.text("queue")
        ids, cursor = await self._offered(session, queue, 0, _IDS_PER_PAGE)
        return (
            Response(200, pages(ids, cursor) if cursor else _lines(ids)) if ids else _END_OF_QUEUE
        )

    async def _get_payload(self, session: AnySession, form: _Form) -> Response:
        try:
            [message] = unpack(await session.peek(*await self._job(form)))
        except NotFound:
            await session.synced()
            return Response(404, b"No such job\n")
        return Response(200, message.body, BINARY)

    async def _change(
        self, method_of: Callable[[AnySession], _Change], session: AnySession, form: _Form
    ) -> Response:
        await session.durable(method_of(session)(*await self._job(form)))
        return _OK

    async def _discard(self, session: AnySession, form: _Form) -> Response:
        await session.durable(session.purge(form.text("queue")))
        return _OK

    async def _offered(
        self, session: AnySession, queue: str, cursor: int, limit: int
    ) -> tuple[list[str], int]:
        ids, cursor = await session.durable(session.offered_ids(queue, cursor, limit))
        return await self._ledger.known_ids(ids), cursor

    async def _job(self, form: _Form) -> tuple[str, str]:
        queue = form.text("queue")
        return queue, await self._ledger.own_id(queue, form.text("job").removesuffix(LOCKED))


async def _read_form(exchange: Exchange, with_payload: bool) -> _Form:
    """The first value of each field, and the body's before the query's."""
    limits, fields = exchange.session.limits, forms.fields(exchange.query)
    if exchange.headers.get(b"content-type", _FORM_TYPE).lower().startswith(_FORM_TYPE):
        escaped_bytes = 3 * limits.max_body if with_payload else 0
        body = await exchange.read(min(escaped_bytes + _SMALL_FORM_BYTES, limits.max_request))
        fields = forms.fields(body) + fields
    elif not fields:
        raise InvalidArgument(f"send the fields as {_FORM_TYPE.decode()}")
    return _Form(reversed(fields))


def _lines(ids: list[str]) -> bytes:
    return "".join([f"{id}\n" for id in ids]).encode()


def _refuse(error: HeadraceError) -> Response:
    refusal = refuse_in_text(error)
    return refusal._replace(status={401: 403, 404: 503}.get(refusal.status, refusal.status))


async def _healthcheck(_: Exchange) -> Response:
    return Response(200, b"Ok\n")
