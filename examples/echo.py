"""Request and reply through two queues, with the async client.

A request's `reply-to` header names the caller's own queue. Its `correlation-id` comes back on the
reply, so replies may arrive in any order. Both are conventions: the broker only carries headers.
"""

import asyncio
import uuid

import headrace
from headrace.testing import Broker

WORDS = ["waterwheel", "sluice", "mill"]


def echo_worker(client):
    worker = headrace.Worker(client.url)

    @worker.handler("echo", concurrency=10)
    async def echo(request):
        await asyncio.sleep(0.03 * len(request.body))  # So short requests overtake long ones.
        headers = {"correlation-id": request.headers["correlation-id"]}
        # The TTL clears away a reply whose caller has gone.
        await client.publish(request.headers["reply-to"], request.body, headers, ttl=60)

    return worker


async def call(client, words):
    reply_queue = f"replies.{uuid.uuid4()}"
    pending = {str(uuid.uuid4()): word for word in words}
    for correlation_id, word in pending.items():
        headers = {"reply-to": reply_queue, "correlation-id": correlation_id}
        await client.publish("echo", word, headers)
        print(f"  {correlation_id[:8]} asks {word}")

    answers = {}
    async with client.subscribe(reply_queue) as replies:
        while pending:
            reply = await asyncio.wait_for(replies.get(), timeout=60)
            await reply.ack()
            correlation_id = reply.headers["correlation-id"]
            if correlation_id in pending:  # A request that is delivered twice is answered twice.
                answers[pending.pop(correlation_id)] = reply.body.decode()
                print(f"  {correlation_id[:8]} is answered")
    await client.delete(reply_queue)
    return answers


async def main(url):
    async with headrace.connect_async(url) as client:
        print("A caller sends all of its requests at once, to a worker that echoes them.")
        worker = echo_worker(client)
        working = asyncio.create_task(worker.run_async())
        answers = await call(client, WORDS)
        worker.stop()
        await working

        stats = await client.stats("echo")
        print()
        for word in WORDS:
            print(f"Reply to {word}:", answers[word])
        print("Requests acked:", stats.acked)


with Broker() as broker:
    asyncio.run(main(broker.url))
