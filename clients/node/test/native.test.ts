// What is particular to JavaScript. The scenarios in tests/every_client have the rest.

import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";

import { type LeasedMessage, NativeClient, type Subscription, Worker } from "../src/index.js";
import { Broker, eventually, gate } from "./support.js";

const wrong = (value: unknown) => value as never;

test("an unknown or mistyped option throws, in either client, and sends nothing", async (t) => {
  const broker = await new Broker(t).start();
  const [client, released] = [broker.connectNative(), broker.connect()];
  const refusals: [() => Promise<unknown>, RegExp][] = [
    [() => client.publish("q", "x", wrong({ dedupID: "1" })), /unknown option "dedupID".*dedupId/],
    [() => client.publish("q", "x", { delay: "30" }), /delay must be milliseconds, or text/],
    [() => client.publish("q", "x", { key: wrong(7) }), /key must be text, not 7/],
    [() => client.publish("q", "x", { at: new Date(NaN) }), /valid Date/],
    [() => client.publish("q", "x", { headers: wrong(new Map()) }), /plain object/],
    [() => client.publish("q", wrong({ n: 1 })), /JSON.stringify/],
    [() => client.publish("q", wrong(new ArrayBuffer(1))), /Buffer.from/],
    [() => client.publish("q", "x", wrong(new Map([["delay", 1]]))), /a plain object.*not \[Map/],
    [() => client.publish("q", "x", wrong(Promise.resolve({}))), /a plain object/],
    [() => client.nack([], wrong(new Error("why"))), /a plain object with any of error/],
    [() => client.publishMany("q", ["x", wrong({ body: "y", delai: 1 })]), /"delai"/],
    [() => client.publishMany("q", wrong("xy")), /a batch is an array/],
    [() => client.publishMany("q", ["x", "y"], { dedupId: "1" }), /give each its own/],
    [() => client.receive("q", wrong(10)), /options are a plain object/],
    [() => client.subscribe("q", String, wrong({ leaseMs: 1 })), /"leaseMs"/],
    [() => client.subscribe("q", String, { concurrency: 5, prefetch: 2 }), /from 1 to 2/],
    [() => client.ack(wrong(["id"])), /messages that were received/],
    [() => client.configure("q", wrong({ max_depth: 1 })), /"max_depth".*maxDepth/],
    [() => released.publish("q", "x", wrong({ delay: 5000 })), /"delay".*use connect\(\)/],
    [() => released.publishMany("q", ["x"], wrong({ dedupId: "1" })), /"dedupId"/],
    [() => released.subscribe("q", String, wrong({ lease: 1 })), /"lease"/],
  ];
  for (const [call, message] of refusals) {
    await assert.rejects(call, { code: "invalid_argument", message });
  }
  assert.throws(() => new NativeClient(broker.url, wrong({ timeout: 1 })), /"timeout"/);
  assert.throws(() => new Worker(client).handler("q", String, wrong({ leese: 1 })), /"leese"/);
  assert.equal((await client.stats("q")).published, 0);

  await client.configure("q", { lease: "1h30m", maxDepth: 5 });
  await client.configure("q", { maxDepth: null, copyTo: null });
  const { lease, max_depth } = await broker.rest("GET", "q/settings");
  assert.deepEqual([lease, max_depth], [5400, null]);
});

test("a buffer may be used again as soon as a publish has been called", async (t) => {
  const broker = await new Broker(t).start();
  const [client, released] = [broker.connectNative(), broker.connect()];
  const buffer = Buffer.alloc(1);
  const calls = [
    client.publish("q", buffer.fill("a")),
    client.publishMany("q", [buffer.fill("b")]),
    released.publish("q", buffer.fill("c")),
    released.publishMany("q", [buffer.fill("d")]),
  ];
  buffer.fill("z");
  await Promise.all(calls);
  const messages = await client.receive("q", { maxMessages: 10 });
  assert.deepEqual(messages.map((each) => each.text()).sort(), ["a", "b", "c", "d"]);
});

test("handlers may close, settle without waiting, heed their signal and block", async (t) => {
  const broker = await new Broker(t).start({ default_max_attempts: 1 });
  const client = broker.connectNative();

  await client.publishMany("closing", ["a", "b"]);
  const closing: Subscription = await client.subscribe("closing", () => closing.close(), {
    concurrency: 1,
    prefetch: 2,
  });
  await closing.done;
  const { acked, ready, dead } = await client.stats("closing");
  assert.deepEqual([acked, ready, dead], [1, 1, 0]);

  await client.publish("hasty", "x");
  await client.subscribe("hasty", (message) => void message.reject("never"));
  await eventually(async () => (await client.stats("hasty")).dead);

  await client.publishMany("careless", ["unawaited", "misspelt"]);
  await client.subscribe("careless", (message) => {
    const isMisspelt = message.text() === "misspelt";
    const completion = isMisspelt ? wrong({ publsh: [] }) : { publish: [{ queue: "", body: "y" }] };
    message.ack(completion).catch(() => undefined);
  });
  await eventually(async () => (await client.stats("careless")).dead === 2);

  let reason: unknown;
  const waitForAbort = async (_: LeasedMessage, signal: AbortSignal) => {
    await once(signal, "abort");
    reason = signal.reason;
  };
  await client.publish("hung", "x");
  await client.subscribe("hung", waitForAbort, { timeout: 20 });
  await eventually(() => reason);
  assert.match(String(reason), /timed out after 20 ms/);

  // Together they take longer than the lease, and none ever gives the event loop a turn.
  const block = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 100);
  await client.publishMany("busy", Array<string>(20).fill("x"));
  await client.subscribe("busy", block, { prefetch: 20, lease: 1500 });
  await eventually(async () => !(await client.stats("busy")).leased);
  assert.equal((await client.stats("busy")).acked, 20);
});

test("closing outlasts no hung handler, other subscription or long wait", async (t) => {
  const broker = await new Broker(t).start({ default_max_attempts: 1 });
  const [client, watcher] = [broker.connectNative(), broker.connectNative()];
  const errorOf = async (queue: string) =>
    (await watcher.receive(`${queue}.dlq`, { wait: "30s" }))[0]?.headers["headrace-error"];
  const { opened, open } = gate();
  let begun = 0;
  const closeBoth = async () => {
    if (++begun === 2) open();
    await opened;
    await Promise.all(pair.map((each) => each.close()));
  };
  const pair: Subscription[] = await Promise.all(
    ["a", "b"].map((queue) => client.subscribe(queue, closeBoth)),
  );
  await Promise.all(
    ["a", "b", "late", "stuck", "fetch"].map((queue) => client.publish(queue, "x")),
  );
  await Promise.all(pair.map((each) => each.done));

  await client.subscribe("fetch", () =>
    Promise.reject(new TypeError("fetch failed", { cause: new Error("ECONNREFUSED") })),
  );
  assert.equal(await errorOf("fetch"), "TypeError: fetch failed (Error: ECONNREFUSED)");

  const other = broker.connectNative();
  const idle = await other.subscribe("idle", String);
  await client.subscribe("other", () => other.close());
  await client.publish("other", "x");
  await idle.done;

  const hang = () => (begun++, new Promise(() => undefined));
  await client.subscribe("late", hang, { timeout: 20, drainTimeout: "1h" });
  await client.subscribe("stuck", hang, { drainTimeout: 20 });
  await eventually(() => begun === 4);
  const waiting = assert.rejects(client.receive("idle", { wait: "1h" }), /client is closed/);
  await client.close();
  await waiting;
  assert.match((await errorOf("late"))!, /timed out/);
  assert.match((await errorOf("stuck"))!, /had not ended when its worker stopped/);
});
