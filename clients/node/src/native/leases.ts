// One subscribed connection, and the leases that it holds. They all end with it.
//
// A heartbeat renews every lease, even of messages that are still on their way. It never waits for
// the last one's reply, because on a slow link replies queue behind pushes.

import { setTimeout as sleep } from "node:timers/promises";

import { hasCode } from "../errors.js";
import type { Logger } from "../log.js";
import type { Connection } from "./connection.js";
import {
  type LeasedMessage,
  type Run,
  STATE,
  lost,
  nackWords,
  receiptWords,
  unpack,
} from "./message.js";
import { type Word, encode } from "./resp.js";
import { numberIn } from "./values.js";

const PARTING_MS = 5000;

export class Leases {
  readonly #held = new Map<LeasedMessage, number>(); // With when each lease ends, unless renewed.
  #unsentAcks: LeasedMessage[] = [];
  #heartbeats: NodeJS.Timeout | undefined;
  #heartbeatAt = 0;
  #leaseMs = 0;
  #pushCount = 0;
  #isSubscribed = false;

  constructor(
    readonly connection: Connection,
    readonly queue: string,
    readonly deliver: (messages: LeasedMessage[]) => void,
    readonly run: Run,
    readonly log: Logger,
  ) {
    connection.onPush = (packed) => this.#accept(packed);
    void connection.ended.then(() => {
      this.#isSubscribed = false;
      clearInterval(this.#heartbeats);
      this.#held.clear();
    });
  }

  get isSubscribed(): boolean {
    return this.#isSubscribed;
  }

  async subscribe(prefetch: number, leaseMs: number | undefined): Promise<void> {
    const { connection, queue } = this;
    await connection.ask("HR.HEARTBEAT", `${2 * connection.timeoutMs}ms`);
    // The first push may take longer to arrive than the lease that it would tell of.
    this.#pace(leaseMs ?? numberIn(await connection.ask("HR.SETTINGS", queue), "lease_ms")!);
    this.#heartbeat();
    const lease = leaseMs === undefined ? [] : ["LEASE", `${leaseMs}ms`];
    await connection.ask("HR.SUBSCRIBE", queue, "PREFETCH", prefetch, "PACKED", ...lease);
    this.#isSubscribed = connection.isUsable;
  }

  /** It is false too if this process was blocked for so long that the lease may have ended. */
  holds(message: LeasedMessage): boolean {
    return (this.#held.get(message) ?? 0) > performance.now();
  }

  /** No timer runs between handlers that never await, so each gives the heartbeat a chance. */
  renewIfDue(): void {
    if (performance.now() > this.#heartbeatAt + this.#intervalMs) this.#heartbeat();
  }

  /** Acks that are made in one turn of the event loop travel together. */
  ack(message: LeasedMessage): void {
    if (this.#forget(message) && this.#unsentAcks.push(message) === 1) {
      setImmediate(() => this.#sendAcks());
    }
  }

  nack(message: LeasedMessage, error: unknown): void {
    if (this.#forget(message)) void this.#send("HR.NACK", [message], nackWords({ error }));
  }

  release(messages: LeasedMessage[]): void {
    void this.#send(
      "HR.RELEASE",
      messages.filter((each) => this.#held.delete(each)),
    );
  }

  /** Resolves once no more messages can arrive. Those that are held stay leased. */
  async unsubscribe(): Promise<void> {
    this.#isSubscribed = false;
    await this.#last("HR.UNSUBSCRIBE", this.queue);
  }

  /** Whatever is still held goes back with no attempt spent. */
  async close(): Promise<void> {
    this.#sendAcks();
    await this.#last("RESET");
    this.connection.close();
  }

  /** A parting command, which a slow or lost link must not hold up for long. */
  async #last(...words: Word[]): Promise<void> {
    const reply = this.connection.send(encode(words)).catch(() => undefined);
    await Promise.race([reply, sleep(PARTING_MS, undefined, { ref: false })]);
  }

  #accept(packed: Buffer): void {
    const messages = unpack(packed, this.run);
    this.#pace(messages[0]![STATE].batch.leaseMs);
    const endsAt = performance.now() + this.#leaseMs;
    for (const message of messages) this.#held.set(message, endsAt);
    this.#pushCount++;
    this.deliver(messages);
  }

  /** The timer also keeps the process running. */
  #pace(leaseMs: number): void {
    if (leaseMs === this.#leaseMs || !this.connection.isUsable) return;
    this.#leaseMs = leaseMs;
    clearInterval(this.#heartbeats);
    this.#heartbeats = setInterval(() => this.#heartbeat(), this.#intervalMs);
  }

  get #intervalMs(): number {
    return Math.min(this.#leaseMs, this.connection.timeoutMs) / 3;
  }

  #heartbeat(): void {
    // A broker too old to know this command refuses it, which shows just as well that it lives.
    this.connection.send(encode(["HR.RENEW", this.#pushCount])).catch(() => undefined);
    this.#sendAcks();
    const now = (this.#heartbeatAt = performance.now());
    for (const [message, endsAt] of this.#held) {
      if (endsAt > now) this.#held.set(message, now + this.#leaseMs);
    }
    void this.#send("HR.EXTEND", [...this.#held.keys()], ["LEASE", `${this.#leaseMs}ms`]).then(
      (stale) => stale.forEach((each) => this.#held.delete(each)),
    );
  }

  /** Returns whether the message is still to be settled. */
  #forget(message: LeasedMessage): boolean {
    const wasHeld = this.#held.delete(message);
    if (message[STATE].isSettled) return false;
    if (!wasHeld) this.#warnOfLoss(message);
    return wasHeld;
  }

  #warnOfLoss({ id, queue }: LeasedMessage): void {
    this.log.warn("a message lost its lease while it ran, and may run again", { id, queue });
  }

  #sendAcks(): void {
    const messages = this.#unsentAcks;
    this.#unsentAcks = [];
    void this.#send("HR.ACK", messages).then((stale) =>
      stale.forEach((each) => this.#warnOfLoss(each)),
    );
  }

  /** Gives the messages that were no longer leased. Any other refusal ends the connection. */
  async #send(
    name: string,
    messages: LeasedMessage[],
    options: Word[] = [],
  ): Promise<LeasedMessage[]> {
    try {
      if (messages.length) await this.connection.ask(name, ...receiptWords(messages), ...options);
    } catch (error) {
      if (hasCode(error, "lease_lost")) return lost(error, messages);
      this.connection.close(error as Error);
    }
    return [];
  }
}
