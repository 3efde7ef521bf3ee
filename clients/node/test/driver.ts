// The Node client behind the protocol in tests/every_client/drivers.py.

import { createInterface } from "node:readline";

import {
  HeadraceError,
  LeaseLost,
  type LeasedMessage,
  type NativeClient,
  type Outgoing,
  Worker,
  connect,
} from "../src/index.js";
import { type Json, gate, view } from "./support.js";

interface Request extends Json {
  queue: string;
  id: string;
  name: string;
  pattern: string;
  receipt: string;
  message: Json;
}

let client: NativeClient;
let worker: Worker;
let working: Promise<void>;
let holding = gate();
let runs: [string, number][] = [];
const held = new Map<string, LeasedMessage>();

/** `dedup_id` becomes `dedupId`, and `delay_ms` becomes `delay`. */
function options(given: Json): Json {
  const renamed = (name: string) =>
    name.replace(/_ms$/, "").replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
  return Object.fromEntries(Object.entries(given).map(([name, value]) => [renamed(name), value]));
}

function outgoing({ body, at_ms, ...rest }: Json): Outgoing {
  const at = at_ms === undefined ? undefined : new Date(at_ms as number);
  return { body: Buffer.from(body as string, "hex"), at, ...options(rest) };
}

function hold(message: LeasedMessage): Json {
  held.set(message.receipt, message);
  return view(message);
}

async function handle(message: LeasedMessage): Promise<void> {
  runs.push([message.text().slice(0, 20), message.attempt]);
  const action = message.headers.do;
  if (action === "fail") throw new RangeError("no stock");
  if (action === "reject") await message.reject("never");
  if (action === "stop") worker.stop();
  if (action === "hold") await holding.opened;
  const chain = () => message.ack({ publish: [{ queue: message.text(), body: "next" }] });
  if (action === "chain") await chain();
  if (action === "try_chain") await chain().catch(() => undefined);
}

const ACTIONS: Record<string, (request: Request) => unknown> = {
  async connect({ url, timeout_ms, retry_for_ms }) {
    holding.open();
    await client?.close();
    [holding, runs] = [gate(), []];
    held.clear();
    const settings = { timeoutMs: timeout_ms as number, retryForMs: retry_for_ms as number };
    client = await connect(url as string, settings);
  },
  async publish({ queue, message }) {
    const { body, ...rest } = outgoing(message);
    if (rest.dedupId ?? rest.unique ?? rest.jobId) {
      return (await client.publishAndReport(queue, [body], rest))[0];
    }
    return { id: await client.publish(queue, body, rest), duplicate: false };
  },
  async publish_many({ queue, messages }) {
    const batch = (messages as Json[]).map(outgoing);
    if (batch.some((each) => each.dedupId ?? each.unique ?? each.jobId)) {
      return client.publishAndReport(queue, batch);
    }
    return (await client.publishMany(queue, batch)).map((id) => ({ id, duplicate: false }));
  },
  publish_at_once({ queue, threads, each }) {
    const send = async (_: unknown, lane: number) => {
      const ids = [];
      for (let n = 0; n < Number(each); n++) ids.push(await client.publish(queue, `${lane}-${n}`));
      return ids;
    };
    return Promise.all(Array.from({ length: threads as number }, send));
  },
  async failures_at_once({ queue, count }) {
    const failures: string[] = [];
    const note = ({ code, message }: HeadraceError) => failures.push(`${code}: ${message}`);
    const send = () => client.publish(queue, "x").catch(note);
    await Promise.all(Array.from({ length: count as number }, send));
    return failures;
  },
  publish_topic({ routing_key, message }) {
    const { body, ...rest } = outgoing(message);
    return client.publishTopic(routing_key as string, body, rest);
  },
  async receive({ queue, max, ...rest }) {
    return (await client.receive(queue, { maxMessages: max as number, ...options(rest) })).map(
      hold,
    );
  },
  take: async ({ queue, id }) => hold(await client.take(queue, id)),
  settle({ how, receipts, reason, lease_ms, ...rest }) {
    const messages = (receipts as string[]).map((each) => held.get(each)!);
    const [name, argument] = [how as "nack", (reason ?? lease_ms ?? options(rest)) as Json];
    return messages.length === 1 ? messages[0]![name](argument) : client[name](messages, argument);
  },
  complete({ receipt, result, publish }) {
    const steps = (publish as [string, Json][]).map(([queue, each]) => ({
      queue,
      ...outgoing(each),
    }));
    return held.get(receipt)!.ack({ result: Buffer.from(result as string, "hex"), publish: steps });
  },
  progress: ({ receipt, text }) => held.get(receipt)!.progress(text as string),
  async track({ queue, id, ...rest }) {
    const found = await client.track(queue, id, options(rest));
    const { state, attempt, progress = null, reason = null } = found;
    const result = found.result?.toString("hex") ?? null;
    return { id: found.id, state, attempt, progress, reason, result };
  },
  cancel: ({ queue, id }) => client.cancel(queue, id),
  async schedule({ queue, name, message, ...times }) {
    const { body, ...rest } = outgoing(message);
    await client.schedule(queue, name, body, { ...rest, ...options(times) });
  },
  async schedules({ queue }) {
    const found = await client.schedules(queue);
    return found.map(({ name, cron, timezone, everyMs }) => [name, cron, timezone, everyMs]);
  },
  unschedule: ({ queue, name }) => client.unschedule(queue, name),
  configure: ({ queue, ...changes }) => client.configure(queue, options(changes)),
  async stats({ queue }) {
    const { ready, leased, delayed, dead, published, acked } = await client.stats(queue);
    return [ready, leased, delayed, dead, published, acked];
  },
  bind: ({ queue, pattern }) => client.bind(queue, pattern),
  unbind: ({ queue, pattern }) => client.unbind(queue, pattern),
  purge: ({ queue }) => client.purge(queue),
  work({ queue, ...rest }) {
    worker = new Worker(client).handler(queue, handle, options(rest));
    (working = worker.run()).catch(() => undefined);
  },
  runs: () => runs,
  let_go: () => holding.open(),
  stop: () => worker.stop(),
  join: () => working,
};

for await (const line of createInterface(process.stdin)) {
  const { do: action, ...request } = JSON.parse(line) as Request;
  try {
    console.log(JSON.stringify({ result: await ACTIONS[action as string]!(request) }));
  } catch (error) {
    if (!(error instanceof HeadraceError)) throw error;
    const ids = error instanceof LeaseLost ? error.ids : [];
    console.log(JSON.stringify({ code: error.code, message: error.message, ids }));
  }
}
process.exit();
