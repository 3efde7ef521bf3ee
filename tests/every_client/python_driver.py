"""The Python client behind the protocol in `drivers`."""

import asyncio
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import headrace
from headrace.client.values import instant


def milliseconds(moment):
    return moment and round(moment.timestamp() * 1000)


def view(message):
    names = "id receipt queue key headers priority attempt deliveries deferrals redrives"
    times = "published_at", "due_at", "expires_at"
    return {
        **{name: getattr(message, name) for name in names.split()},
        **{f"{name}_ms": milliseconds(getattr(message, name)) for name in times},
        "body": message.body.hex(),
    }


def in_seconds(options):
    """`delay_ms` becomes `delay`, and so on."""
    return {
        name.removesuffix("_ms"): value / 1000 if name.endswith("_ms") else value
        for name, value in options.items()
    }


def parts(body, at_ms=None, **options):
    return {"body": bytes.fromhex(body), "at": at_ms and instant(at_ms), **in_seconds(options)}


def published(id):
    return {"id": id, "duplicate": id.duplicate}


class Driver:
    client = worker = None

    def connect(self, url, **options):
        if self.worker:
            self.let_go()
            self.worker.stop()
            self.working.exception()
        if self.client:
            self.client.close()
        self.url, self.options, self.held = url, in_seconds(options), {}
        self.worker, self.log, self.gate = None, [], threading.Event()
        self.client = headrace.connect(url, **self.options)

    def publish(self, queue, message):
        return published(self.client.publish(queue, **parts(**message)))

    def publish_many(self, queue, messages):
        batch = [headrace.Outgoing(**parts(**each)) for each in messages]
        return list(map(published, self.client.publish_many(queue, batch)))

    def publish_at_once(self, queue, threads, each):
        def send(thread):
            return [self.client.publish(queue, f"{thread}-{n}") for n in range(each)]

        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(send, range(threads)))

    def failures_at_once(self, queue, count):
        async def send_all():
            async with headrace.AsyncClient(self.url, **self.options) as client:
                calls = [client.publish(queue, "x") for _ in range(count)]
                return await asyncio.gather(*calls, return_exceptions=True)

        failures = [each for each in asyncio.run(send_all()) if isinstance(each, Exception)]
        return [f"{each.code}: {each}" for each in failures]

    def publish_topic(self, routing_key, message):
        return self.client.publish_topic(routing_key, **parts(**message))

    def receive(self, queue, max=1, **options):
        return list(map(self._hold, self.client.receive(queue, max, **in_seconds(options))))

    def take(self, queue, id):
        return self._hold(self.client.take(queue, id))

    def settle(self, how, receipts, **options):
        messages = [self.held[each] for each in receipts]
        if len(messages) == 1:
            getattr(messages[0], how)(**in_seconds(options))
        else:
            getattr(self.client, how)(messages, **in_seconds(options))

    def complete(self, receipt, result, publish):
        pairs = [(queue, headrace.Outgoing(**parts(**message))) for queue, message in publish]
        self.held[receipt].ack(result=bytes.fromhex(result), publish=pairs)

    def progress(self, receipt, text):
        self.held[receipt].progress(text)

    def track(self, queue, id, wait_ms=0):
        found = self.client.track(queue, id, wait_ms / 1000)
        names = "id", "state", "attempt", "progress", "reason"
        result = None if found.result is None else found.result.hex()
        return {name: getattr(found, name) for name in names} | {"result": result}

    def cancel(self, queue, id):
        return self.client.cancel(queue, id)

    def schedule(self, queue, name, message, **times):
        content = {name: value for name, value in parts(**message).items() if name != "at"}
        self.client.schedule(queue, name, **content, **in_seconds(times))

    def schedules(self, queue):
        return [
            [each.name, each.cron, each.timezone, each.every and round(each.every * 1000)]
            for each in self.client.schedules(queue)
        ]

    def unschedule(self, queue, name):
        return self.client.unschedule(queue, name)

    def configure(self, queue, **changes):
        self.client.configure(queue, **in_seconds(changes))

    def stats(self, queue):
        found = self.client.stats(queue)
        return [found.ready, found.leased, found.delayed, found.dead, found.published, found.acked]

    def bind(self, queue, pattern):
        self.client.bind(queue, pattern)

    def unbind(self, queue, pattern):
        return self.client.unbind(queue, pattern)

    def purge(self, queue):
        return self.client.purge(queue)

    def work(self, queue, **options):
        self.worker = headrace.Worker(self.url, drain_timeout=5)
        self.worker.handler(queue, **in_seconds(options))(self._handle)
        self.working = ThreadPoolExecutor().submit(self.worker.run)

    def runs(self):
        return self.log[:]

    def let_go(self):
        self.gate.set()

    def stop(self):
        self.worker.stop()

    def join(self):
        self.working.result()

    def _hold(self, message):
        self.held[message.receipt] = message
        return view(message)

    def _handle(self, message):
        self.log.append([message.body[:20].decode(), message.attempt])
        match message.headers.get("do"):
            case "fail":
                raise RuntimeError("no stock")
            case "reject":
                message.reject("never")
            case "stop":
                self.worker.stop()
            case "hold":
                self.gate.wait(120)
            case "chain":
                message.ack(publish=[(message.body.decode(), "next")])
            case "try_chain":
                with suppress(headrace.HeadraceError):
                    message.ack(publish=[(message.body.decode(), "next")])


if __name__ == "__main__":
    driver = Driver()
    for line in sys.stdin:
        arguments = json.loads(line)
        try:
            reply = {"result": getattr(driver, arguments.pop("do"))(**arguments)}
        except headrace.HeadraceError as error:
            reply = {"code": error.code, "message": str(error), "ids": getattr(error, "ids", [])}
        print(json.dumps(reply), flush=True)
