// Messages as users see them, which are views of their batch, and the commands that settle them.

import { inspect } from "node:util";

import { LeaseLost, describe, hasCode, invalid } from "../errors.js";
import { type Body, Message } from "../message.js";
import { type Duration, checkOptions, checkText } from "../options.js";
import { type Outgoing, bodyWord, durationOption, optionWords } from "./outgoing.js";
import { PackedBatch, type Span } from "./packed-batch.js";
import type { Command } from "./pool.js";
import { type Receipt, formatReceipts, namedIn } from "./receipts.js";
import type { Reply, Word } from "./resp.js";
import { toLease } from "./routing.js";

export interface Requeue {
  /** By default a nack waits out the queue's backoff, and a release does not wait. */
  delay?: Duration;
  /** Whether it goes to the back of the queue, and does not keep its place. */
  back?: boolean;
}

export interface NackOptions extends Requeue {
  /** It is kept with the dead letter, and so is an Error's stack. */
  error?: unknown;
}

/** What happens together with an ack: all of it, once, or none of it. */
export interface Completion {
  /** What `track` then gives, if the queue has `keepResults`. */
  result?: Body;
  publish?: readonly (Outgoing & { queue: string })[];
}

/** Runs a command, with retries. */
export type Run = (command: Command) => Promise<Reply>;

const MAX_ERROR_CHARACTERS = 4096; // The broker keeps no more.

/** What only this package knows of a message. */
export const STATE = Symbol("state");

interface State extends Receipt {
  readonly batch: PackedBatch;
  readonly span: Span;
  readonly index: number;
  run: Run;
  isSettled: boolean;
  /** The latest call to settle it, unless that is a plain ack. */
  settlement?: Promise<void>;
}

/** Each method resolves once its effect is on disk, and rejects with `LeaseLost` if it is late. */
export class LeasedMessage extends Message {
  readonly [STATE]: State;

  constructor(batch: PackedBatch, span: Span, offset: number, run: Run) {
    super();
    const [index, position] = [span.index + offset, span.position + offset];
    this[STATE] = { batch, span, index, lease: batch.lease, position, run, isSettled: false };
  }

  get id(): string {
    const { span, index } = this[STATE];
    const halves = [span.serial + index - span.index, span.bootId];
    return halves.map((half) => half.toString(16).padStart(12, "0")).join("-");
  }

  get queue(): string {
    return this[STATE].batch.queue;
  }

  /** It shares its batch's memory, so copy it if you keep it for long. */
  get body(): Buffer {
    return this[STATE].batch.bodies.bytes(this[STATE].index);
  }

  get headers(): Record<string, string> {
    return this[STATE].batch.headers(this[STATE].index);
  }

  get key(): string | undefined {
    return this[STATE].batch.keys.text(this[STATE].index) || undefined;
  }

  get priority(): number {
    return this[STATE].batch.priority(this[STATE].index);
  }

  get attempt(): number {
    return this[STATE].batch.count("attemptsSpent", this[STATE].index) + 1;
  }

  /** How often it has been leased, this time included. */
  get deliveries(): number {
    return this[STATE].batch.count("deliveries", this[STATE].index);
  }

  /** How often it has been released with a delay. */
  get deferrals(): number {
    return this[STATE].batch.count("deferrals", this[STATE].index);
  }

  /** How often it has been moved back from a dead-letter queue. */
  get redrives(): number {
    return this[STATE].span.redrives;
  }

  get publishedAt(): Date {
    return new Date(this[STATE].span.publishedAtMs);
  }

  /** When it became ready, if it was delayed. */
  get dueAt(): Date | undefined {
    return this[STATE].batch.time("dueAt", this[STATE].index);
  }

  get expiresAt(): Date | undefined {
    return this[STATE].batch.time("expiresAt", this[STATE].index);
  }

  /** The text by which another process or protocol can settle this delivery. */
  get receipt(): string {
    return `${this[STATE].lease}.${this[STATE].position}`;
  }

  /** The work is done. A full queue or disk leaves the message leased; a handler waits for room. */
  async ack(completion?: Completion): Promise<void> {
    if (completion === undefined) return settle(this[STATE].run, "HR.ACK", [this]);
    await settle(this[STATE].run, "HR.COMPLETE", [this], () => completionWords(completion));
  }

  /** The attempt failed. It is retried, or else dead-lettered. */
  async nack(options: NackOptions = {}): Promise<void> {
    await settle(this[STATE].run, "HR.NACK", [this], () => nackWords(options));
  }

  /** Gives it back without spending an attempt. */
  async release(options: Requeue = {}): Promise<void> {
    await settle(this[STATE].run, "HR.RELEASE", [this], () => requeueWords(options));
  }

  /** Dead-letters it now, because no retry can help. */
  async reject(reason = ""): Promise<void> {
    await settle(this[STATE].run, "HR.REJECT", [this], () => rejectWords(reason));
  }

  /** Makes its lease end this long from now. */
  async extend(lease: Duration): Promise<void> {
    await settle(this[STATE].run, "HR.EXTEND", [this], () => durationOption("lease", lease));
  }

  /** Says how far the work has come, for `track` to show. */
  async progress(text: string): Promise<void> {
    await settle(this[STATE].run, "HR.PROGRESS", [this], () => [checkText("progress", text)]);
  }

  /** Its properties are getters, which `JSON.stringify` and `console.log` would pass over. */
  toJSON(): object {
    const { id, queue, key, headers, priority, attempt, publishedAt, body } = this;
    return { id, queue, key, headers, priority, attempt, publishedAt, body };
  }

  [inspect.custom](): object {
    return this.toJSON();
  }
}

export function unpack(packed: Buffer, run: Run): LeasedMessage[] {
  const batch = new PackedBatch(packed);
  const messages = [];
  for (const span of batch.spans) {
    for (let offset = 0; offset < span.length; offset++) {
      messages.push(new LeasedMessage(batch, span, offset, run));
    }
  }
  return messages;
}

/** Any command that names leased messages. All but two of them end those leases. */
export async function settle(
  run: Run,
  name: string,
  messages: readonly LeasedMessage[],
  options: () => Word[] = () => [],
): Promise<void> {
  const receipts = receiptWords(messages);
  const isFinal = name !== "HR.EXTEND" && name !== "HR.PROGRESS";
  // The options are read within the call, so that a worker also learns of a wrong one.
  const call = (async () => send(run, [name, ...receipts, ...options()], messages, isFinal))();
  if (isFinal) {
    for (const each of messages) each[STATE].settlement = name === "HR.ACK" ? undefined : call;
  }
  await call;
}

async function send(
  run: Run,
  words: Word[],
  messages: readonly LeasedMessage[],
  isFinal: boolean,
): Promise<void> {
  if (!messages.length) return;
  const route = toLease(messages[0]![STATE].lease);
  // A handler may return without waiting for this, and must not then be acked a second time.
  const unsettled = isFinal ? messages.filter((each) => !each[STATE].isSettled) : [];
  for (const each of unsettled) each[STATE].isSettled = true;
  try {
    await run({ words, route, once: isFinal });
  } catch (error) {
    if (hasCode(error, "lease_lost"))
      throw new LeaseLost(lost(error, messages).map(({ id }) => id));
    for (const each of unsettled) each[STATE].isSettled = false;
    throw error;
  }
}

export function receiptWords(messages: readonly LeasedMessage[]): string[] {
  if (!Array.isArray(messages) || !messages.every((each) => each instanceof LeasedMessage)) {
    throw invalid("only an array of messages that were received can be settled");
  }
  return formatReceipts(messages.map((each) => each[STATE]));
}

/** Those of the messages that a `lease_lost` refusal names. */
export function lost(refusal: Error, messages: readonly LeasedMessage[]): LeasedMessage[] {
  const stale = namedIn(refusal.message);
  return messages.filter((each) => stale.has(each.receipt));
}

export function requeueWords(options: Requeue, ...others: string[]): Word[] {
  checkOptions(options, [...others, "delay", "back"]);
  return [...durationOption("delay", options.delay), ...(options.back ? ["BACK"] : [])];
}

/** A stack comes after a line that holds only a form feed. */
export function nackWords(options: NackOptions): Word[] {
  const requeue = requeueWords(options, "error");
  const error = "error" in options ? options.error : "";
  const text = describe(error).slice(0, MAX_ERROR_CHARACTERS).replaceAll("\f", " ");
  const stack = error instanceof Error ? `${error.stack}`.slice(0, MAX_ERROR_CHARACTERS) : "";
  return ["ERROR", stack ? `${text}\n\f\n${stack}` : text, ...requeue];
}

export function rejectWords(reason: string): Word[] {
  return ["REASON", describe(reason).slice(0, MAX_ERROR_CHARACTERS)];
}

function completionWords(completion: Completion): Word[] {
  checkOptions(completion, ["result", "publish"]);
  const { result, publish = [] } = completion;
  if (!Array.isArray(publish)) throw invalid("publish takes an array, like [{ queue, body }]");
  const publishes = (completion.publish ?? []).flatMap((each) => {
    const options = optionWords(each, "queue", "body");
    return ["PUBLISH", checkText("queue", each.queue), bodyWord(each.body), ...options];
  });
  return result === undefined ? publishes : ["RESULT", bodyWord(result), ...publishes];
}
