// Messages pushed to a handler, across reconnects.

import { setImmediate as nextTurn, setTimeout as sleep } from "node:timers/promises";

import { backoffMs } from "../backoff.js";
import { HeadraceError, describe, hasCode, invalid, isPassing } from "../errors.js";
import type { Logger } from "../log.js";
import {
  type Duration,
  LONGEST_TIMER_MS,
  checkCount,
  checkOptions,
  toMilliseconds,
} from "../options.js";
import { type Subscription, handling } from "../subscription.js";
import { Attempt } from "./attempt.js";
import { Attempts, type Endpoint } from "./endpoint.js";
import { Leases } from "./leases.js";
import type { LeasedMessage, Run } from "./message.js";

/**
 * Returning acks the message, and throwing nacks it, unless the handler has settled it itself.
 * The signal is aborted at the subscription's `timeout` or `drainTimeout`.
 */
export type MessageHandler = (message: LeasedMessage, signal: AbortSignal) => unknown;

export interface HandlerOptions {
  /** How many messages it holds, running or waiting. By default the concurrency, or else 10. */
  prefetch?: number;
  /** How many handlers run at once. By default the prefetch. */
  concurrency?: number;
  /** How long the broker waits for a process that has frozen. By default the queue's. */
  lease?: Duration;
  /** The message of a handler that takes longer is nacked. By default, 30 minutes. */
  timeout?: Duration;
  /** How long a close waits for the running handlers: 30 seconds by default. The rest are nacked. */
  drainTimeout?: Duration;
}

const MAX_PREFETCH = 100_000;

/** The options with their defaults. It throws if one is unknown or wrong. */
export function handlerSettings(handler: MessageHandler, options: HandlerOptions) {
  if (typeof handler !== "function") throw invalid("give a queue and then a handler");
  checkOptions(options, ["prefetch", "concurrency", "lease", "timeout", "drainTimeout"]);
  const { concurrency = options.prefetch ?? 10, prefetch = concurrency } = options;
  const given = options.prefetch === undefined ? "concurrency" : "prefetch";
  return {
    prefetch: checkCount(given, prefetch, 1, MAX_PREFETCH),
    concurrency: checkCount("concurrency, within the prefetch,", concurrency, 1, prefetch),
    drainMs: timerMs("drainTimeout", options.drainTimeout ?? "30s"),
    leaseMs: options.lease === undefined ? undefined : timerMs("lease", options.lease),
    timeoutMs: timerMs("timeout", options.timeout ?? "30m"),
  };
}

export class NativeSubscription implements Subscription {
  readonly prefetch: number;
  readonly #settings: ReturnType<typeof handlerSettings>;
  readonly #attempts = new Map<string, Attempt>(); // Those not yet settled, by id.
  readonly #closing = new AbortController();
  #running = 0; // A handler that has timed out counts until it really ends.
  #onDrained: (() => void) | undefined;
  #waiting: [Leases, LeasedMessage][] = [];
  #leases: Leases | undefined;
  #done = Promise.resolve();
  #closed: Promise<void> | undefined;

  constructor(
    readonly queue: string,
    private readonly handler: MessageHandler,
    options: HandlerOptions,
    private readonly client: { endpoint: Endpoint; run: Run; log: Logger },
  ) {
    this.#settings = handlerSettings(handler, options);
    this.prefetch = this.#settings.prefetch;
  }

  get connected(): boolean {
    return this.#leases?.isSubscribed ?? false;
  }

  get done(): Promise<void> {
    return this.#done;
  }

  /** The first subscribe gives up as any call does. Later ones never do. */
  async start(): Promise<void> {
    for (const attempts = new Attempts(this.client.endpoint); !this.#leases;) {
      await this.#open().catch((failure) => attempts.pauseAfter(failure));
    }
    this.#done = this.#keepOpen().finally(() => (this.#closed ??= this.#close()));
    this.#done.catch((error) => this.client.log.error("gave up", this.#about(error)));
    this.#beginWaiting();
  }

  close(): Promise<void> {
    this.#closed ??= this.#close();
    return handling.getStore() ? Promise.resolve() : this.#done.catch(() => undefined);
  }

  async #close(): Promise<void> {
    this.#closing.abort();
    const leases = this.#leases!;
    const giveUp = () => {
      const why = "the handler had not ended when its worker stopped";
      for (const attempt of this.#attempts.values()) attempt.giveUp(why);
    };
    const impatience = setTimeout(giveUp, this.#settings.drainMs);
    await leases.unsubscribe();
    leases.release(this.#waiting.splice(0).map(([, message]) => message));
    if (this.#attempts.size) await new Promise<void>((resolve) => (this.#onDrained = resolve));
    clearTimeout(impatience);
    await leases.close();
  }

  async #keepOpen(): Promise<void> {
    const { signal } = this.#closing;
    for (;;) {
      const { connection } = this.#leases!;
      const cause = await connection.ended;
      this.#waiting = []; // Their leases have ended with the connection.
      if (signal.aborted) return;
      this.client.endpoint.blame(connection, cause);
      checkMayPass(cause);
      this.client.log.warn("resubscribing", this.#about(cause));
      for (let failures = 0; this.#leases!.connection === connection; failures++) {
        await sleep(backoffMs(failures), undefined, { signal }).catch(() => undefined);
        if (signal.aborted) return;
        await this.#open().catch(checkMayPass);
      }
      this.#beginWaiting();
    }
  }

  async #open(): Promise<void> {
    const { endpoint, run, log } = this.client;
    const connection = await endpoint.openTo(this.queue);
    const deliver = (messages: LeasedMessage[]) => this.#accept(leases, messages);
    const leases: Leases = new Leases(connection, this.queue, deliver, run, log);
    try {
      await leases.subscribe(this.prefetch, this.#settings.leaseMs);
    } catch (error) {
      connection.close();
      endpoint.blame(connection, error);
      throw error;
    }
    if (this.#closing.signal.aborted) await leases.close();
    else this.#leases = leases;
  }

  #accept(leases: Leases, messages: LeasedMessage[]): void {
    for (const message of messages) this.#waiting.push([leases, message]);
    // With more than the prefetch, some have lost their leases.
    if (this.#waiting.length > this.prefetch) this.#waiting = this.#waiting.filter(isStillHeld);
    if (leases === this.#leases) this.#beginWaiting();
  }

  /** A handler begins in a later turn, when its caller has the subscription to close. */
  #beginWaiting(): void {
    while (this.#running < this.#settings.concurrency && !this.#closing.signal.aborted) {
      // A message comes again if its lease is lost, although its handler may still be at work.
      const place = this.#waiting.findIndex(([, { id }]) => !this.#attempts.has(id));
      if (place < 0) return;
      const [leases, message] = this.#waiting.splice(place, 1)[0]!;
      this.#begin(leases, message);
    }
  }

  #begin(leases: Leases, message: LeasedMessage): void {
    const { id } = message;
    const attempt = new Attempt(leases, message, this.#settings.timeoutMs, () => {
      this.#attempts.delete(id);
      if (!this.#attempts.size) this.#onDrained?.();
      this.#beginWaiting();
    });
    this.#attempts.set(id, attempt);
    this.#running++;
    void nextTurn().then(async () => {
      if (this.#closing.signal.aborted) attempt.giveBack();
      await attempt.run((signal) => handling.run(this, this.handler, message, signal));
      this.#running--;
      this.#beginWaiting();
    });
  }

  #about(error: unknown): Record<string, string> {
    return { queue: this.queue, cause: describe(error) };
  }
}

function isStillHeld([leases, message]: [Leases, LeasedMessage]): boolean {
  if (leases.holds(message)) return true;
  leases.release([message]); // The broker may think otherwise.
  return false;
}

function checkMayPass(cause: unknown): void {
  const mayPass = isPassing(cause) || hasCode(cause, "limit_reached", "outcome_unknown", "stalled");
  if (!mayPass && cause instanceof HeadraceError) throw cause;
}

function timerMs(name: string, duration: Duration): number {
  return checkCount(`${name} in milliseconds`, toMilliseconds(name, duration), 1, LONGEST_TIMER_MS);
}
