import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { Client } from "../src/index.js";
import { Broker } from "./support.js";

test("a key is sent, and a subscription ends when its key is revoked", async (t) => {
  const broker = new Broker(t);
  const key = broker.python("headrace", "keys", "add", "shop", "--publish", "q", "--consume", "q");
  await broker.start();
  await assert.rejects(broker.connect().publish("q", "x"), { code: "unauthenticated" });
  await assert.rejects(broker.connect({ key: "wrong" }).subscribe("q", String), {
    code: "unauthenticated",
  });
  const client = broker.connect({ key });
  await assert.rejects(client.subscribe("other", String), { code: "permission_denied" });
  assert(await client.publish("q", "x"));

  const subscription = await client.subscribe("q", String);
  broker.python("headrace", "keys", "remove", "shop");
  await assert.rejects(subscription.done, { code: "unauthenticated" });
  assert(!JSON.stringify(broker.logged).includes(key.trim()));
});

test("a key that cannot be sent is refused without being repeated", () => {
  assert.throws(
    () => new Client({ key: "sécret" }),
    (error: Error) => !error.message.includes("cret"),
  );
});

test("TLS checks the broker's certificate, and can show one of the client's", async (t) => {
  const broker = new Broker(t);
  broker.python("trustme", "--quiet"); // Its client.pem is the authority's certificate.
  const files = { tls_cert: "server.pem", tls_key: "server.key", tls_client_ca: "client.pem" };
  await broker.start(files);
  const [cert, certKey, ca] = Object.values(files).map((name) =>
    readFileSync(join(broker.folder, name)),
  );
  const address = broker.address.replace("127.0.0.1", "localhost");

  assert(await broker.connect({ address, tls: { ca, cert, certKey } }).publish("q", "x"));
  const untrusting = broker.connect({ address, tls: true, retryForMs: 0 });
  await assert.rejects(untrusting.publish("q", "x"), {
    code: "unavailable",
    message: /certificate/,
  });
  for (const tls of [false, { ca }]) {
    await assert.rejects(broker.connect({ address, tls, retryForMs: 0 }).publish("q", "x"), {
      code: "unavailable",
    });
  }
});
