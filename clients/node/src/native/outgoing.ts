// The words in which a command carries messages.

import { invalid } from "../errors.js";
import { type Body, toBytes } from "../message.js";
import {
  type Duration,
  checkCount,
  checkName,
  checkOptions,
  checkText,
  isPlainObject,
  toMilliseconds,
} from "../options.js";
import type { Word } from "./resp.js";

export interface MessageOptions {
  headers?: Record<string, string>;
  /** The text by which a queue keeps order, fairness and rates. */
  key?: string;
  /** From 0, the default, to 9, which goes first. */
  priority?: number;
  /** It is delivered no sooner than this long after it is stored. */
  delay?: Duration;
  /** It is delivered no sooner than this. A past time means now. */
  at?: Date;
  /** It is dropped if it is still waiting after this long. */
  ttl?: Duration;
  /** A repeat within the queue's dedup window stores nothing. */
  dedupId?: string;
  /** Nothing is stored while a message with this value waits for its first delivery. */
  unique?: string;
  /** A name to track or cancel it by. A repeat stores nothing while it or its result is kept. */
  jobId?: string;
}

/** A message that has options of its own. */
export interface Outgoing extends MessageOptions {
  body: Body;
}

export interface Published {
  /** The earlier message's, if this one was a duplicate. */
  id: string;
  /** Whether `dedupId`, `unique` or `jobId` made it a repeat that stored nothing. */
  duplicate: boolean;
}

const KEYWORDS = { key: "KEY", dedupId: "DEDUP_ID", unique: "UNIQUE", jobId: "JOB_ID" };
const TEXTS = Object.keys(KEYWORDS) as (keyof typeof KEYWORDS)[];
const OPTIONS = ["headers", "priority", "delay", "at", "ttl", ...TEXTS];

export function durationOption(name: string, duration: Duration | undefined): Word[] {
  return duration === undefined ? [] : [name.toUpperCase(), `${toMilliseconds(name, duration)}ms`];
}

/** `others` are the names of the caller's own options, which stand in the same object. */
export function optionWords(options: MessageOptions, ...others: string[]): Word[] {
  checkOptions(options, [...others, ...OPTIONS]);
  const { headers = {}, priority, at } = options;
  const words = [...durationOption("delay", options.delay), ...durationOption("ttl", options.ttl)];
  if (!isPlainObject(headers)) throw invalid("headers must be a plain object");
  for (const [name, value] of Object.entries(headers)) {
    words.push("HEADER", name, checkText(`the header ${JSON.stringify(name)}`, value));
  }
  for (const name of TEXTS) {
    if (options[name] !== undefined) words.push(KEYWORDS[name], checkName(name, options[name]));
  }
  if (priority !== undefined) words.push("PRIORITY", checkCount("priority", priority, 0, 9));
  if (at !== undefined) {
    if (!(at instanceof Date) || isNaN(at.getTime())) throw invalid("at must be a valid Date");
    words.push("AT", at.toISOString());
  }
  return words;
}

/** `shared` are options for all of the messages. */
export function batchWords(messages: readonly (Body | Outgoing)[], shared: MessageOptions): Word[] {
  if (!Array.isArray(messages)) throw invalid("a batch is an array; use publish for one message");
  const bodies: Word[] = [messages.length];
  const options = optionWords(shared);
  if (messages.length > 1 && (shared.dedupId ?? shared.unique ?? shared.jobId)) {
    throw invalid(
      "a dedupId, unique or jobId for a whole batch would keep only its first message; give each its own, as in { body, dedupId }",
    );
  }
  for (const each of messages as readonly (Body | Outgoing)[]) {
    const hasOptions = typeof each === "object" && each !== null && "body" in each;
    const own = hasOptions ? optionWords(each, "body") : [];
    if (own.length) options.push("FOR", bodies.length - 1, ...own);
    bodies.push(bodyWord(hasOptions ? each.body : each));
  }
  return bodies.concat(options);
}

/** Text is encoded straight into the request. */
export function bodyWord(body: Body): Word {
  return typeof body === "string" ? body : toBytes(body);
}
