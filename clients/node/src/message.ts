import { invalid } from "./errors.js";
import type { Delivery } from "./wire.js";

/** Text is sent as UTF-8. */
export type Body = string | Uint8Array;

export class Message {
  readonly id: string;
  readonly queue: string;
  readonly body: Buffer;
  readonly headers: Record<string, string>;
  /** 1 at first. */
  readonly attempt: number;
  readonly publishedAt: Date;

  constructor(delivery: Delivery) {
    this.id = delivery.id;
    this.queue = delivery.queue;
    this.body = delivery.payload;
    this.headers = Object.fromEntries(delivery.headers.map(({ key, value }) => [key, value]));
    this.attempt = delivery.attempt || delivery.retryCount + 1;
    this.publishedAt = new Date(Number(BigInt(delivery.enqueueTimeUnix) / 1_000_000n));
  }

  /** Throws if the body is not UTF-8. A byte-order mark is dropped. */
  text(): string {
    return new TextDecoder("utf-8", { fatal: true }).decode(this.body);
  }

  json<T = unknown>(): T {
    return JSON.parse(this.text()) as T;
  }
}

export function toBytes(body: Body): Uint8Array {
  if (typeof body === "string") return Buffer.from(body);
  if (body instanceof Uint8Array) return body;
  const advice = "encode it first, as with JSON.stringify";
  throw invalid(`a body is text or bytes, not ${typeof body}; ${advice}`);
}
