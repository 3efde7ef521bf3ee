import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { get } from "node:http";
import { type TestContext, test } from "node:test";
import { fileURLToPath } from "node:url";

import { Broker, type Json, awaitReady, eventually } from "./support.js";

const MAIN = fileURLToPath(new URL("../src/gateway/main.js", import.meta.url));

async function startGateway(t: TestContext) {
  const broker = await new Broker(t).start();
  const child = spawn(process.execPath, [MAIN, "--port", "0", "--broker", broker.address]);
  t.after(() => child.kill("SIGKILL"));
  const logged: Json[] = [];
  const url = `http://127.0.0.1:${(await awaitReady(child, logged)).port as number}`;

  async function ask(path: string, body?: Json | string, headers = {}): Promise<[number, Json]> {
    const text = typeof body === "string" ? body : JSON.stringify(body);
    const reply = await fetch(url + path, { method: body ? "POST" : "GET", body: text, headers });
    return [reply.status, (await reply.json()) as Json];
  }
  return { broker, child, logged, url, ask };
}

test("orders are published, and consumed until the consumer is stopped", async (t) => {
  const { broker, ask } = await startGateway(t);
  assert.deepEqual(await ask("/health"), [200, { status: "ok" }]);
  const [status, { ids }] = await ask("/publish", { count: 1000 });
  assert.deepEqual([status, new Set(ids as string[]).size], [201, 1000]);

  const starts = await Promise.all(
    [1, 2].map(() => ask("/consumer/start", { id: "a", prefetch: 50 })),
  );
  assert.deepEqual(starts.map(([each]) => each).sort(), [201, 409]);
  await eventually(async () => (await broker.stats("orders")).acked === 1000);
  const plan = { id: "a", queue: "orders", prefetch: 50, delayMs: 0, outcome: "ack" };
  const report = { ...plan, connected: true, acked: 1000, nacked: 0, error: null };
  assert.deepEqual(await ask("/status"), [
    200,
    { broker: broker.address, published: 1000, consumers: [report] },
  ]);

  assert.deepEqual(await ask("/consumer/stop", { id: "a" }), [
    200,
    { ...report, connected: false },
  ]);
  assert.equal((await broker.stats("orders")).consumers, 0);
  assert.equal((await ask("/consumer/stop", { id: "a" }))[0], 404);

  await ask("/publish", {});
  await ask("/consumer/start", { id: "a", outcome: "nack" });
  await eventually(async () => (await broker.stats("orders")).retried);
});

test("a bad request is told why, and changes nothing", async (t) => {
  const { broker, url, ask } = await startGateway(t);
  const refusals: [string, Json | string, number, RegExp][] = [
    ["/publish", { count: 0 }, 400, /count must be a whole number from 1 to 1000/],
    ["/publish", { count: 1001 }, 400, /count must be/],
    ["/publish", { count: "5" }, 400, /count must be/],
    ["/publish", { cuont: 5 }, 400, /unknown field .*cuont/],
    ["/publish", "{", 400, /in the body/],
    ["/publish", "[]", 400, /JSON object/],
    ["/consumer/start", {}, 400, /id must be/],
    ["/consumer/start", { id: "a", outcome: "maybe" }, 400, /outcome must be/],
    ["/consumer/start", { id: "a", queue: "\n" }, 400, /control character/],
    ["/nowhere", {}, 404, /no route POST \/nowhere/],
  ];
  for (const [path, body, expected, cause] of refusals) {
    const [status, { error }] = await ask(path, body);
    assert.equal(status, expected, JSON.stringify(body));
    assert.match((error as Error).message, cause);
  }
  assert.equal((await ask("/publish", {}, { origin: "https://example.invalid" }))[0], 403);
  const renamed = get(`${url}/status`, { headers: { host: "example.invalid" } });
  assert.equal(((await once(renamed, "response"))[0] as Json).statusCode, 403);
  assert.deepEqual((await ask("/status"))[1], {
    broker: broker.address,
    published: 0,
    consumers: [],
  });

  await broker.stop("SIGKILL");
  await eventually(async () => (await ask("/health"))[0] === 503);
  assert.equal((await ask("/publish", {}))[0], 503);
});

for (const signal of ["SIGINT", "SIGTERM"] as const) {
  test(`${signal} ends its streams and closes it`, async (t) => {
    const { broker, child, logged, ask } = await startGateway(t);
    await ask("/publish", { count: 30 });
    await ask("/consumer/start", { id: "slow", prefetch: 20, delayMs: 60_000 });
    await eventually(async () => (await broker.stats("orders")).leased === 20);
    child.kill(signal);
    assert.deepEqual(await once(child, "close"), [0, null]);
    const { consumers, leased, acked = 0, ready = 0, retried } = await broker.stats("orders");
    assert.deepEqual([consumers, leased, acked + ready, retried], [0, 0, 30, 0]);
    assert.deepEqual(
      logged.map(({ component, event }) => [component, event]),
      ["ready", "started a consumer", "stopped"].map((event) => ["gateway", event]),
    );
  });
}
