import { invalid } from "../errors.js";
import type { Subscription } from "../subscription.js";
import type { NativeClient } from "./client.js";
import { type HandlerOptions, type MessageHandler, handlerSettings } from "./subscription.js";

const SIGNALS = ["SIGINT", "SIGTERM"] as const;

/** The main loop of a process that handles some queues, and ends cleanly on SIGTERM or SIGINT. */
export class Worker {
  readonly #client: NativeClient;
  readonly #declared: Parameters<NativeClient["subscribe"]>[] = [];
  readonly #stopped: Promise<void>;
  #stop!: () => void;

  /** The client stays open after the worker has ended. */
  constructor(client: NativeClient) {
    this.#client = client;
    this.#stopped = new Promise((resolve) => (this.#stop = resolve));
  }

  /** A wrong option throws here, before any other queue has been worked on. */
  handler(queue: string, handler: MessageHandler, options: HandlerOptions = {}): this {
    handlerSettings(handler, options);
    this.#declared.push([queue, handler, options]);
    return this;
  }

  /**
   * Works until it is stopped, and then lets the running handlers finish. A second signal ends the
   * process at once. It rejects if a subscription is refused or ends for good.
   */
  async run(): Promise<void> {
    if (!this.#declared.length) throw invalid("the worker has no handler");
    const subscriptions: Subscription[] = [];
    for (const signal of SIGNALS) process.once(signal, this.#stop);
    try {
      for (const each of this.#declared) subscriptions.push(await this.#client.subscribe(...each));
      await Promise.race([this.#stopped, ...subscriptions.map((each) => each.done)]);
    } finally {
      for (const signal of SIGNALS) process.off(signal, this.#stop);
      await Promise.all(subscriptions.map((each) => each.close()));
    }
  }

  /** Makes `run` end. It returns at once, so a handler may call it. */
  stop(): void {
    this.#stop();
  }
}
