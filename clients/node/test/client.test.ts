import assert from "node:assert/strict";
import { test } from "node:test";

import { type Message, PartlyPublished, createOrderEvent } from "../src/index.js";
import { Broker, type Json, eventually, gate } from "./support.js";

const numbered = (length: number) => Array.from({ length }, (_, index) => `${index}`);

test("a message arrives as it was published, and returning acks it", async (t) => {
  const broker = await new Broker(t).start();
  const client = broker.connect();
  const order = createOrderEvent({ country: "日本" });
  const large = Buffer.alloc(6 * 2 ** 20, 0xff);
  const id = await client.publish("q", JSON.stringify(order), { headers: { trace: "é" } });
  await client.publish("q", large);
  await client.publish("q", "");

  const got: Message[] = [];
  await client.subscribe("q", (message) => got.push(message));
  await eventually(async () => (await broker.stats("q")).acked === 3);
  const [first, second, third] = got as [Message, Message, Message];
  assert.deepEqual(
    [first.id, first.attempt, first.headers, first.json()],
    [id, 1, { trace: "é" }, order],
  );
  assert(Math.abs(Date.now() - first.publishedAt.getTime()) < 120_000);
  assert(second.body.equals(large));
  assert.throws(() => second.text(), TypeError);
  assert.equal(third.text(), "");
});

test("concurrent publishes give their ids in the order of the bodies", async (t) => {
  const client = (await new Broker(t).start()).connect();
  const ids = await client.publishMany("q", numbered(300));
  const bodies = new Map<string, string>();
  await client.subscribe("q", (message) => bodies.set(message.id, message.text()));
  await eventually(() => bodies.size === 300);
  assert.deepEqual(
    ids.map((id) => bodies.get(id)),
    numbered(300),
  );
});

test("a refusal has the broker's code, and says which were published", async (t) => {
  const broker = await new Broker(t).start({ max_body: 100 });
  const client = broker.connect();
  await broker.rest("PATCH", "q/settings", { max_depth: 5 });
  await assert.rejects(client.publishMany("q", numbered(50), { concurrency: 4 }), (error) => {
    assert(error instanceof PartlyPublished);
    assert.deepEqual(
      [error.code, error.ids.length, error.ids.filter(Boolean).length],
      ["queue_full", 50, 5],
    );
    return true;
  });
  for (const size of [101, 2 ** 20]) {
    await assert.rejects(client.publish("other", Buffer.alloc(size)), { code: "too_large" });
  }
  await assert.rejects(client.publish("other", {} as string), /not object; encode it first/);
  await assert.rejects(client.subscribe("", String), { code: "invalid_argument" });
  await assert.rejects(client.subscribe("q", String, { prefetch: 0 }), /prefetch must be/);
});

test("a handler that throws is retried after the backoff, and its error is kept", async (t) => {
  const broker = await new Broker(t).start();
  const client = broker.connect();
  await broker.rest("PATCH", "q/settings", { max_attempts: 2, backoff: "1h" });
  await broker.rest("PATCH", "once/settings", { max_attempts: 1 });
  for (const queue of ["q", "once"]) {
    await client.publish(queue, "x");
    await client.subscribe(queue, () => Promise.reject(new RangeError("no \ud83d stock")));
  }
  await eventually(
    async () => (await broker.stats("q")).delayed && (await broker.stats("once")).dead,
  );
  const { groups } = await broker.rest<{ groups: Json[] }>("GET", "once/dead-letters");
  assert.equal(groups[0]?.error, "RangeError: no \ufffd stock");
  assert.deepEqual(
    [broker.logged[0]?.component, broker.logged[0]?.event],
    ["consumer", "a handler failed"],
  );
});

test("no more than the prefetch is in hand, and closing spends nobody's attempt", async (t) => {
  const broker = await new Broker(t).start({ default_max_attempts: 1 });
  const client = broker.connect();
  await client.publishMany("q", numbered(200));
  const { opened, open } = gate();
  let begun = 0;
  const subscription = await client.subscribe("q", () => (begun++, opened), { prefetch: 3 });
  await eventually(() => begun === 3);
  assert.equal((await broker.stats("q")).leased, 3);
  open();
  await eventually(() => begun > 10);
  await subscription.close();
  const { acked, ready, retried, dead } = await broker.stats("q");
  assert.deepEqual([acked, ready, retried, dead], [begun, 200 - begun, 0, 0]);
});

test("closing the client waits for its handlers, which may still publish", async (t) => {
  const broker = await new Broker(t).start();
  const client = broker.connect();
  const { opened, open } = gate();
  let begun = false;
  await client.publish("q", "x");
  await client.subscribe(
    "q",
    async () => ((begun = true), await opened, client.publish("next", "y")),
  );
  await eventually(() => begun);
  const closing = client.close();
  open();
  await closing;
  assert.deepEqual([(await broker.stats("q")).acked, (await broker.stats("next")).ready], [1, 1]);
  await assert.rejects(client.publish("q", "x"), /this client is closed/);
});

for (const signal of ["SIGKILL", "SIGTERM"] as const) {
  test(`publishes and subscriptions ride through a restart by ${signal}`, async (t) => {
    const broker = await new Broker(t).start({ shutdown_timeout: "100ms" });
    const client = broker.connect();
    const { opened, open } = gate();
    const got: string[] = [];
    const subscription = await client.subscribe(
      "q",
      (message) => (got.push(message.text()), opened),
    );
    await client.publish("q", "before");
    await eventually(() => got.length);
    await broker.stop(signal);
    await eventually(() => !subscription.connected);
    open(); // Its ack has nowhere to go.
    await Promise.all([client.publish("q", "during"), broker.start()]);
    await eventually(async () => (await broker.stats("q")).acked === 2);
    assert.deepEqual(got, ["before", "before", "during"]);
  });
}

test("a publish that was sent and not answered is in doubt, and one never sent is not", async (t) => {
  const broker = await new Broker(t).start();
  const client = broker.connect({ retryForMs: 0 });
  await client.publish("q", "x");
  void broker.stop("SIGSTOP");
  const inDoubt = assert.rejects(client.publish("q", "y"), { code: "outcome_unknown" });
  await broker.stop("SIGKILL");
  await inDoubt;
  const stranger = broker.connect({ retryForMs: 0 });
  await assert.rejects(stranger.publish("q", "z"), {
    code: "unavailable",
    message: /ECONNREFUSED/,
  });
});

test("a handler may close its own client, and throw anything", async (t) => {
  const broker = await new Broker(t).start();
  const client = broker.connect();
  await client.publishMany("q", numbered(3));
  const closeAndThrow = async () => {
    await client.close();
    throw Object.create(null);
  };
  await (
    await client.subscribe("q", closeAndThrow, { prefetch: 1 })
  ).done;
  const { retried, leased } = await broker.stats("q");
  assert.deepEqual([retried, leased], [1, 0]);
});

test("handlers that outlast their leases still count towards the prefetch", async (t) => {
  const broker = await new Broker(t).start({ default_lease: "50ms", default_max_attempts: 0 });
  const client = broker.connect();
  const { opened, open } = gate();
  let begun = 0;
  await client.publish("q", "x");
  await client.subscribe("q", () => (begun++, opened), { prefetch: 1 });
  await eventually(async () => (await broker.stats("q")).retried! > 3);
  assert.equal(begun, 1);
  open();
  await eventually(async () => (await broker.stats("q")).acked);
});
