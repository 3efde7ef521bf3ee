// Checking what callers pass, since JavaScript will not.

import { inspect } from "node:util";

import { invalid } from "./errors.js";
import type { Logger } from "./log.js";

/** Milliseconds, or text like `"30s"` or `"1h30m"`. */
export type Duration = number | string;

/** PEM text, not paths. Without `ca`, Node's own authorities are trusted. */
export interface Tls {
  ca?: string | Buffer;
  cert?: string | Buffer;
  certKey?: string | Buffer;
}

export interface ConnectOptions {
  /** By default `HEADRACE_KEY`. */
  key?: string;
  tls?: Tls | boolean;
  /** How long the broker may take to answer. 10 seconds by default. */
  timeoutMs?: number;
  /** How long a call waits for a broker that is away. 30 seconds by default. */
  retryForMs?: number;
  /** The client's name in the broker's list of consumers. */
  label?: string;
  logger?: Logger;
}

export const LONGEST_TIMER_MS = 2 ** 31 - 1;

const UNITS_MS: Record<string, number> = { ms: 1, s: 1000, m: 60_000, h: 3_600_000, d: 86_400_000 };
const DURATION_PART = /(\d+(?:\.\d+)?) ?(ms|[smhd]) ?/g;

/** With their defaults. */
export function settingsOf(options: ConnectOptions) {
  if (typeof options.tls === "object" && options.tls) {
    checkOptions(options.tls, ["ca", "cert", "certKey"]);
  }
  if (options.logger && typeof options.logger.child !== "function") {
    throw invalid("a logger needs info, warn, error and child; createLogger makes one");
  }
  return {
    key: (options.key ?? process.env.HEADRACE_KEY)?.trim(),
    tls: options.tls ?? false,
    timeoutMs: checkCount("timeoutMs", options.timeoutMs ?? 10_000, 1, LONGEST_TIMER_MS),
    retryForMs: checkCount("retryForMs", options.retryForMs ?? 30_000, 0, LONGEST_TIMER_MS),
  };
}

export function checkOptions(options: unknown, known: readonly string[], advice = ""): void {
  if (!isPlainObject(options)) {
    const wanted = `a plain object with any of ${known.join(", ")}`;
    throw invalid(`options are ${wanted}; not ${shown(options)}`);
  }
  for (const [name, value] of Object.entries(options)) {
    if (value !== undefined && !known.includes(name)) {
      const problem = `unknown option ${JSON.stringify(name)}; use ${known.join(", ")}`;
      throw invalid(advice ? `${problem}. ${advice}` : problem);
    }
  }
}

/** A Map, an Error or a promise has no entries, and so would pass for an empty object. */
export function isPlainObject(value: unknown): value is object {
  const kind = Object.prototype.toString.call(value);
  return kind === "[object Object]" && !(Symbol.iterator in (value as object));
}

export function checkCount(name: string, value: unknown, min: number, max: number): number {
  if (typeof value === "number" && Number.isInteger(value) && value >= min && value <= max) {
    return value;
  }
  const wanted = `a whole number from ${min} to ${max}`;
  throw invalid(`${name} must be ${wanted}, not ${JSON.stringify(value)}`);
}

export function checkText(name: string, value: unknown): string {
  if (typeof value === "string") return value;
  throw invalid(`${name} must be text, not ${shown(value)}`);
}

/** For text that tells messages apart. UTF-8 would give all halves of characters one spelling. */
export function checkName(name: string, value: unknown): string {
  const text = checkText(name, value);
  if (/\p{Surrogate}/u.test(text)) throw invalid(`${name} has half of a surrogate pair`);
  return text;
}

/** Text needs its unit, since the broker would take a bare number for seconds. */
export function toMilliseconds(name: string, duration: Duration): number {
  if (typeof duration === "number" && duration >= 0 && duration < Infinity) {
    return Math.ceil(duration);
  }
  const text = typeof duration === "string" ? duration.trim().toLowerCase() : "";
  if (text && !text.replace(DURATION_PART, "")) {
    const parts = [...text.matchAll(DURATION_PART)];
    return Math.ceil(parts.reduce((sum, [, n, unit]) => sum + Number(n) * UNITS_MS[unit!]!, 0));
  }
  throw invalid(`${name} must be milliseconds, or text like "30s"; not ${inspect(duration)}`);
}

/** Text may be a key in the wrong place, so it is not repeated. */
function shown(value: unknown): string {
  return typeof value === "string" ? "text" : inspect(value, { depth: -1 }).slice(0, 60);
}
