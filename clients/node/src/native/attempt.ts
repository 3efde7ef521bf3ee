// One run of a handler. It settles its message exactly once.

import { setTimeout as sleep } from "node:timers/promises";

import { backoffMs } from "../backoff.js";
import { describe, isFull } from "../errors.js";
import type { Leases } from "./leases.js";
import { type LeasedMessage, STATE } from "./message.js";
import type { Command } from "./pool.js";
import type { Reply } from "./resp.js";

export class Attempt {
  readonly #givingUp = new AbortController();
  #timer: NodeJS.Timeout | undefined;
  #hasEnded = false;

  /** `onEnd` is called once the message is settled, although the handler may still be running. */
  constructor(
    private readonly leases: Leases,
    private readonly message: LeasedMessage,
    private readonly timeoutMs: number,
    private readonly onEnd: () => void,
  ) {}

  async run(handle: (signal: AbortSignal) => unknown): Promise<void> {
    const { leases, message } = this;
    if (this.#hasEnded || !leases.holds(message)) return this.giveBack();
    const state = message[STATE];
    state.run = (command) => this.#runOnceThereIsRoom(command);
    leases.renewIfDue();
    this.#startTimeout();
    try {
      await handle(this.#givingUp.signal);
      // An ack in place of a call that failed would lose what the handler meant to publish.
      await state.settlement?.catch((error) => {
        if (!state.isSettled) throw error;
      });
      this.#end(() => leases.ack(message));
    } catch (error) {
      this.#end(() => this.#fail(error));
    }
  }

  /** Spends no attempt. */
  giveBack(): void {
    this.#end(() => this.leases.release([this.message]));
  }

  /** Nacks the message, and aborts the handler's signal. */
  giveUp(why: string): void {
    if (!this.#timer) return this.giveBack(); // It has not begun.
    const error = new Error(why);
    this.#end(() => this.#fail(error));
    this.#givingUp.abort(error);
  }

  #startTimeout(): void {
    clearTimeout(this.#timer);
    if (this.#hasEnded) return;
    const why = `the handler timed out after ${this.timeoutMs} ms`;
    this.#timer = setTimeout(() => this.giveUp(why), this.timeoutMs);
  }

  /** An ack's publishes may not fit. The work is done, so the timeout stops while it waits. */
  async #runOnceThereIsRoom(command: Command): Promise<Reply> {
    const { leases } = this;
    let failures = 0;
    try {
      for (;;) {
        try {
          return await leases.run(command);
        } catch (error) {
          if (!isFull(error) || !leases.isSubscribed || this.#hasEnded) throw error;
          if (!failures) leases.log.warn("an ack waits for room", this.#about(error));
        }
        clearTimeout(this.#timer);
        await sleep(backoffMs(failures++));
      }
    } finally {
      if (failures) this.#startTimeout();
    }
  }

  #end(settle: () => void): void {
    if (this.#hasEnded) return;
    this.#hasEnded = true;
    clearTimeout(this.#timer);
    settle();
    this.onEnd();
  }

  #fail(error: unknown): void {
    const { leases, message } = this;
    // Its wait for room was cut short.
    if (isFull(error) && !leases.isSubscribed) return leases.release([message]);
    leases.nack(message, error);
    leases.log.warn("a handler failed", this.#about(error));
  }

  #about(error: unknown): Record<string, string> {
    return { queue: this.leases.queue, cause: describe(error), id: this.message.id };
  }
}
