// The Node client's part of bench/clients.py.

import assert from "node:assert/strict";
import { createInterface } from "node:readline";

import { connect } from "../src/index.js";

type Numbers = [number, number, number, number, number];
const [passes, count, turn, batch, size] = process.argv.slice(3).map(Number) as Numbers;
const bodies = Array.from({ length: count }, (_, number) =>
  Buffer.from(`${number}`.padStart(12, "0").padEnd(size, "x")),
);
const client = await connect(process.argv[2]);
const lines = createInterface(process.stdin)[Symbol.asyncIterator]();

async function timeTurn(work: () => Promise<void>): Promise<number> {
  assert(!(await lines.next()).done, "the benchmark has ended");
  const began = performance.now();
  await work();
  return (performance.now() - began) / 1000;
}

async function publish(first: number): Promise<void> {
  for (let start = first; start < first + turn; start += batch) {
    await client.publishMany("q", bodies.slice(start, start + batch));
  }
}

async function receive(received: Buffer[]): Promise<void> {
  for (const wanted = received.length + turn; received.length < wanted;) {
    const messages = await client.receive("q", { maxMessages: batch });
    for (const message of messages) received.push(message.body);
    await client.ack(messages);
  }
}

console.log("ready");
for (let pass = 0; pass < passes; pass++) {
  for (let first = 0; first < count; first += turn) {
    console.log(await timeTurn(() => publish(first)));
  }
  const received: Buffer[] = [];
  while (received.length < count) {
    const seconds = await timeTurn(() => receive(received));
    assert(received.length < count || received.every((body, at) => body.equals(bodies[at]!)));
    console.log(seconds);
  }
}
await client.close();
