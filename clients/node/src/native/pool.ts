// Runs commands, a limited number at a time, and retries each as needed.

import { randomBytes } from "node:crypto";

import { HeadraceError, hasCode, invalid, isPassing } from "../errors.js";
import type { Connection } from "./connection.js";
import { Attempts, type Endpoint } from "./endpoint.js";
import { type Reply, type Word, encode } from "./resp.js";
import type { Route } from "./routing.js";
import type { Address } from "./url.js";

export interface Command {
  words: Word[];
  route: Route;
  /** Repeating it would repeat its effect, so the broker must remember it. */
  once?: boolean;
  /** It waits for news until then, by `performance.now()`. */
  pollUntil?: number;
}

const MAX_CALLS = 64; // In flight at once, long polls aside. The rest wait their turn.
const LONGEST_POLL_MS = 10_000; // A longer wait is several polls, so that a dead link is noticed.

export function isLongPoll({ pollUntil = 0 }: Command): boolean {
  return pollUntil > performance.now();
}

/** What one command borrows: a producer's numbering, and a connection to each broker used. */
class Slot {
  readonly producer = randomBytes(12).toString("base64url");
  readonly connections = new Map<Address, Connection>();
  sequence = 0;

  close(): void {
    for (const connection of this.connections.values()) connection.close();
  }
}

/** Each waiter knows the next, since shifting a long array takes long. */
interface Waiter {
  admit: () => void;
  next?: Waiter;
}

export class Pool {
  readonly #idle: Slot[] = [];
  readonly #polling = new Set<Slot>();
  #calls = 0;
  #firstWaiter: Waiter | undefined;
  #lastWaiter: Waiter | undefined;
  #gaveUpAt = -Infinity; // When a command last ran out of retries.
  #isClosed = false;

  constructor(readonly endpoint: Endpoint) {}

  /** The reply. A refusal is thrown. */
  async run(command: Command, retries = true): Promise<Reply> {
    const calledAt = performance.now();
    const isLimited = !isLongPoll(command);
    if (isLimited && this.#calls++ >= MAX_CALLS) await this.#turn();
    const slot = this.#idle.pop() ?? new Slot();
    if (!isLimited) this.#polling.add(slot);
    try {
      const attempts = new Attempts(this.endpoint);
      if (this.#gaveUpAt > calledAt) attempts.countWait(calledAt);
      const reply = await this.#runOn(slot, command, attempts, retries);
      if (reply instanceof HeadraceError) throw reply;
      return reply;
    } catch (error) {
      if (isPassing(error) || hasCode(error, "outcome_unknown")) this.#gaveUpAt = performance.now();
      throw error;
    } finally {
      this.#polling.delete(slot);
      if (this.#isClosed || this.#idle.length >= MAX_CALLS) slot.close();
      else this.#idle.push(slot);
      if (isLimited) this.#passTurn();
    }
  }

  checkOpen(): void {
    if (this.#isClosed) throw invalid("this client is closed");
  }

  close(): void {
    this.#isClosed = true;
    for (const slot of [...this.#idle.splice(0), ...this.#polling]) slot.close();
  }

  #turn(): Promise<void> {
    return new Promise((admit) => {
      const waiter = { admit };
      if (this.#firstWaiter) this.#lastWaiter!.next = waiter;
      else this.#firstWaiter = waiter;
      this.#lastWaiter = waiter;
    });
  }

  #passTurn(): void {
    this.#calls--;
    this.#firstWaiter?.admit();
    this.#firstWaiter = this.#firstWaiter?.next;
  }

  async #runOn(slot: Slot, command: Command, attempts: Attempts, retries: boolean): Promise<Reply> {
    const sequence = ++slot.sequence;
    for (;;) {
      this.checkOpen();
      let connection: Connection | undefined;
      try {
        connection = await this.endpoint.reach(command.route, slot.connections);
        const now = performance.now();
        const waitMs = Math.ceil(
          Math.min(
            (command.pollUntil ?? 0) - now,
            LONGEST_POLL_MS,
            this.endpoint.routing.longestPollMs,
          ),
        );
        const ageMs = Math.ceil(now - (attempts.firstSentAt ?? now));
        const head: Word[] = command.once ? ["HR.ONCE", slot.producer, sequence, ageMs] : [];
        const request = encode(
          head.concat(command.words, waitMs > 0 ? ["WAIT", `${waitMs}ms`] : []),
        );
        if (request.length > connection.maxRequest) throw tooLarge(request, connection);
        if (command.once) attempts.firstSentAt ??= now;
        const reply = await connection.send(request, Math.max(waitMs, 0));
        if (!isPassing(reply)) return reply;
        throw reply as HeadraceError;
      } catch (failure) {
        const isOutage = isPassing(failure) || !(failure instanceof HeadraceError);
        if (connection && isOutage) this.endpoint.routing.markDown(connection.address);
        this.checkOpen();
        if (!retries) throw this.endpoint.explain(failure);
        await attempts.pauseAfter(failure);
      }
    }
  }
}

function tooLarge({ length }: Buffer, { maxRequest }: Connection): HeadraceError {
  return new HeadraceError(
    "too_large",
    `a request of ${length} bytes is over the broker's limit of ${maxRequest} (max_request); ` +
      "send fewer or smaller messages at a time",
  );
}
