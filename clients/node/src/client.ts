import { Connection, type Tls } from "./connection.js";
import { HeadraceError, PartlyPublished, checkCount, invalid } from "./errors.js";
import { type Logger, createLogger } from "./log.js";
import { type Body, toBytes } from "./message.js";
import { type Handler, type SubscribeOptions, Subscription, handling } from "./subscription.js";

export interface ClientOptions {
  /** The broker's gRPC port. By default `HEADRACE_GRPC_ADDR`, or else `127.0.0.1:50051`. */
  address?: string;
  /** By default `HEADRACE_KEY`. */
  key?: string;
  tls?: Tls | boolean;
  /** For one publish to be confirmed. 10 seconds by default. */
  timeoutMs?: number;
  /** How long a call waits for a broker that is away. 30 seconds by default. */
  retryForMs?: number;
  logger?: Logger;
}

export interface PublishOptions {
  headers?: Record<string, string>;
}

const LONGEST_TIMER_MS = 2 ** 31 - 1;

/** Connects on first use, and again whenever it must. One is enough for a process. */
export class Client {
  readonly address: string;
  readonly #connection: Connection;
  readonly #log: Logger;
  readonly #subscriptions = new Set<Subscription>();
  readonly #calls = new Set<Promise<unknown>>();

  constructor(options: ClientOptions = {}) {
    this.address = options.address || process.env.HEADRACE_GRPC_ADDR || "127.0.0.1:50051";
    if (this.address.includes("://")) {
      throw invalid("the address is a host and a gRPC port, not a URL");
    }
    this.#log = options.logger ?? createLogger("client");
    this.#connection = new Connection({
      address: this.address,
      key: (options.key ?? process.env.HEADRACE_KEY)?.trim(),
      tls: options.tls ?? false,
      timeoutMs: checkCount("timeoutMs", options.timeoutMs ?? 10_000, 1, LONGEST_TIMER_MS),
      retryForMs: checkCount("retryForMs", options.retryForMs ?? 30_000, 0, LONGEST_TIMER_MS),
    });
  }

  /** Resolves to the message's id once it is on disk. */
  async publish(queue: string, body: Body, options: PublishOptions = {}): Promise<string> {
    const headers = Object.entries(options.headers ?? {}).map(([key, value]) => ({ key, value }));
    if (headers.some(({ value }) => typeof value !== "string")) throw invalid("headers are text");
    return this.#track(this.#connection.publish({ queue, payload: toBytes(body), headers }));
  }

  /**
   * Publishes `concurrency` at a time (64 by default), so they share syncs and may be reordered.
   * After a failure it begins no more, and rejects with `PartlyPublished`.
   */
  async publishMany(
    queue: string,
    bodies: readonly Body[],
    options: PublishOptions & { concurrency?: number } = {},
  ): Promise<string[]> {
    const concurrency = checkCount("concurrency", options.concurrency ?? 64, 1, 1000);
    const waiting = bodies.map(toBytes).entries();
    const ids = new Array<string>(bodies.length);
    let failure: HeadraceError | undefined;
    const lane = async () => {
      for (const [index, body] of waiting) {
        if (failure) return;
        ids[index] = await this.publish(queue, body, options);
      }
    };
    const stopAll = (error: HeadraceError) => void (failure ??= error);
    await this.#track(
      Promise.all(Array.from({ length: concurrency }, () => lane().catch(stopAll))),
    );
    if (failure) throw new PartlyPublished(failure, ids);
    return ids;
  }

  /** Resolves once the broker has accepted it. From then on it reconnects for as long as it takes. */
  async subscribe(
    queue: string,
    handler: Handler,
    options: SubscribeOptions = {},
  ): Promise<Subscription> {
    if (typeof handler !== "function") throw invalid("subscribe takes a queue and then a handler");
    const prefetch = checkCount("prefetch", options.prefetch ?? 10, 1, 100_000);
    const log = this.#log.child("consumer");
    const subscription = new Subscription(this.#connection, queue, prefetch, handler, log);
    const forget = () => this.#subscriptions.delete(subscription);
    const remember = () => {
      this.#subscriptions.add(subscription);
      subscription.done.then(forget, forget);
    };
    await this.#track(Subscription.start(subscription).then(remember));
    return subscription;
  }

  /** Resolves if the broker can be reached now. */
  ping(): Promise<void> {
    return this.#connection.checkHealth();
  }

  /** Waits for the calls and handlers that are under way. */
  async close(): Promise<void> {
    if (this.#subscriptions.has(handling.getStore()!))
      return void handling.exit(() => this.close());
    while (this.#subscriptions.size || this.#calls.size) {
      const closing = [...this.#subscriptions].map((each) => each.close());
      await Promise.allSettled([...closing, ...this.#calls]);
    }
    this.#connection.close();
  }

  async #track<T>(call: Promise<T>): Promise<T> {
    this.#calls.add(call);
    try {
      return await call;
    } finally {
      this.#calls.delete(call);
    }
  }
}
