import { invalid } from "./errors.js";

/** Text is sent as UTF-8. */
export type Body = string | Uint8Array;

export abstract class Message {
  abstract readonly id: string;
  abstract readonly queue: string;
  abstract readonly body: Buffer;
  abstract readonly headers: Record<string, string>;
  /** 1 at first, and one more after each nack, expired lease or lost consumer. */
  abstract readonly attempt: number;
  abstract readonly publishedAt: Date;

  /** Throws if the body is not UTF-8. A byte-order mark is dropped. */
  text(): string {
    return new TextDecoder("utf-8", { fatal: true }).decode(this.body);
  }

  json<T = unknown>(): T {
    return JSON.parse(this.text()) as T;
  }
}

/** It is a copy, since the caller may use its buffer again before the request is sent. */
export function toBytes(body: Body): Uint8Array {
  if (typeof body === "string" || body instanceof Uint8Array) return Buffer.from(body);
  const advice = "encode it first, as with JSON.stringify or Buffer.from";
  throw invalid(`a body is text or bytes, not ${body === null ? "null" : typeof body}; ${advice}`);
}
