import { invalid } from "../errors.js";
import { type Logger, createLogger } from "../log.js";
import type { Body } from "../message.js";
import {
  type ConnectOptions,
  type Duration,
  checkCount,
  checkOptions,
  checkText,
  toMilliseconds,
} from "../options.js";
import { OpenWork, type Subscription } from "../subscription.js";
import { Endpoint } from "./endpoint.js";
import {
  type LeasedMessage,
  type NackOptions,
  type Requeue,
  type Run,
  nackWords,
  rejectWords,
  requeueWords,
  settle,
  unpack,
} from "./message.js";
import {
  type MessageOptions,
  type Outgoing,
  type Published,
  batchWords,
  bodyWord,
  durationOption,
  optionWords,
} from "./outgoing.js";
import { type Command, Pool, isLongPoll } from "./pool.js";
import { type Fields, type Reply, type Word, bytesOf, textOf } from "./resp.js";
import { anywhere, toQueue } from "./routing.js";
import { type HandlerOptions, type MessageHandler, NativeSubscription } from "./subscription.js";
import {
  type Schedule,
  type ScheduleOptions,
  type SettingChanges,
  type Stats,
  type Tracked,
  settingWords,
  toSchedule,
  toStats,
  toTracked,
} from "./values.js";

export interface ReceiveOptions {
  /** 1 by default. */
  maxMessages?: number;
  /** How long to wait for a first message. 0 by default. */
  wait?: Duration;
  /** How long the caller has to settle the messages. By default the queue's. */
  lease?: Duration;
  /** A key's turn gives as many of its messages as fit. They take one slot of its concurrency. */
  consecutive?: boolean;
}

const OPTIONS = ["key", "tls", "timeoutMs", "retryForMs", "label", "logger"];
const SCHEDULES_PER_PAGE = 1000;
const ONCE = { once: true };

/**
 * Connects to a URL like `headrace://KEY@host:7379`, or else `HEADRACE_URL`, or else the default
 * address. It rejects at once if no broker answers.
 */
export async function connect(url?: string, options: ConnectOptions = {}): Promise<NativeClient> {
  const client = new NativeClient(url, options);
  await client.ping();
  return client;
}

/**
 * A client of one broker or of a cluster. One is enough for a process.
 *
 * Each call resolves once its effect is on disk. One that meets an outage is retried, and takes
 * effect once, except that the messages of a lost reply stay leased until their leases run out.
 * Calls that are under way together may take effect in any order.
 */
export class NativeClient {
  readonly #pool: Pool;
  readonly #log: Logger;
  readonly #work = new OpenWork();
  readonly #run: Run = (command) => {
    const call = this.#pool.run(command);
    return isLongPoll(command) ? call : this.#work.track(call);
  };

  /** Like `connect`, but it connects at its first use, so the broker need not be up yet. */
  constructor(url?: string, options: ConnectOptions = {}) {
    checkOptions(options, OPTIONS);
    this.#pool = new Pool(new Endpoint(url, options));
    this.#log = options.logger ?? createLogger("client");
  }

  /** Without the key. */
  get url(): string {
    return this.#pool.endpoint.url;
  }

  // Publishing

  /** Resolves to the message's id, or to the earlier message's if it is a duplicate. */
  async publish(queue: string, body: Body, options: MessageOptions = {}): Promise<string> {
    const words = [bodyWord(body), ...optionWords(options)];
    return textOf(await this.#onQueue("HR.PUBLISH", queue, words, ONCE));
  }

  /** Stores all of these messages in their order, or none. The options are for all of them. */
  async publishMany(
    queue: string,
    messages: readonly (Body | Outgoing)[],
    options: MessageOptions = {},
  ): Promise<string[]> {
    const ids = await this.#onQueue("HR.PUBLISH_MANY", queue, batchWords(messages, options), ONCE);
    return (ids as Reply[]).map(textOf);
  }

  /** Like `publishMany`, but it also says which messages were duplicates. */
  async publishAndReport(
    queue: string,
    messages: readonly (Body | Outgoing)[],
    options: MessageOptions = {},
  ): Promise<Published[]> {
    const words = batchWords(messages, options).concat("REPORT");
    const report = (await this.#onQueue("HR.PUBLISH_MANY", queue, words, ONCE)) as Fields;
    const duplicates = new Set(report.get("duplicates") as number[] | null);
    const ids = report.get("ids") as Reply[];
    return ids.map((id, index) => ({ id: textOf(id), duplicate: duplicates.has(index) }));
  }

  /** Stores a copy in each queue that is bound to the routing key, and gives its id in each. */
  async publishTopic(
    routingKey: string,
    body: Body,
    options: MessageOptions = {},
  ): Promise<Record<string, string>> {
    const key = checkText("the routing key", routingKey);
    const words = ["HR.PUBLISH_TOPIC", key, bodyWord(body), ...optionWords(options)];
    const ids = (await this.#run({ words, route: anywhere, once: true })) as Fields;
    return Object.fromEntries([...ids].map(([queue, id]) => [queue, textOf(id)]));
  }

  // Consuming

  /** Leases some messages. It resolves as soon as there are any, or after the wait. */
  async receive(queue: string, options: ReceiveOptions = {}): Promise<LeasedMessage[]> {
    checkOptions(options, ["maxMessages", "wait", "lease", "consecutive"]);
    const count = checkCount("maxMessages", options.maxMessages ?? 1, 1, 2 ** 31);
    const words = ["MAX", count, "PACKED", ...durationOption("lease", options.lease)];
    if (options.consecutive) words.push("CONSECUTIVE");
    const packed = await this.#poll("HR.RECEIVE", queue, words, options.wait, Boolean);
    return packed ? unpack(bytesOf(packed), this.#run) : [];
  }

  /** Leases one waiting message, out of turn. The code is `not_found` if there is none. */
  async take(queue: string, id: string): Promise<LeasedMessage> {
    const packed = await this.#onQueue("HR.TAKE", queue, [checkText("id", id), "PACKED"]);
    return unpack(bytesOf(packed), this.#run)[0]!;
  }

  /** Resolves once the broker has accepted it. It then renews its leases, and reconnects. */
  async subscribe(
    queue: string,
    handler: MessageHandler,
    options: HandlerOptions = {},
  ): Promise<Subscription> {
    this.#pool.checkOpen();
    const subscription = new NativeSubscription(checkText("queue", queue), handler, options, {
      endpoint: this.#pool.endpoint,
      run: this.#run,
      log: this.#log.child("consumer"),
    });
    return this.#work.open(subscription, subscription.start());
  }

  // These do for many messages, in one request, what a message's own methods do.

  async ack(messages: readonly LeasedMessage[]): Promise<void> {
    await settle(this.#run, "HR.ACK", messages);
  }

  async nack(messages: readonly LeasedMessage[], options: NackOptions = {}): Promise<void> {
    await settle(this.#run, "HR.NACK", messages, () => nackWords(options));
  }

  async release(messages: readonly LeasedMessage[], options: Requeue = {}): Promise<void> {
    await settle(this.#run, "HR.RELEASE", messages, () => requeueWords(options));
  }

  async reject(messages: readonly LeasedMessage[], reason = ""): Promise<void> {
    await settle(this.#run, "HR.REJECT", messages, () => rejectWords(reason));
  }

  async extend(messages: readonly LeasedMessage[], lease: Duration): Promise<void> {
    await settle(this.#run, "HR.EXTEND", messages, () => durationOption("lease", lease));
  }

  // Following a message

  /** Where a message is, by its id or its job id. It waits while that is waiting or running. */
  async track(queue: string, id: string, options: { wait?: Duration } = {}): Promise<Tracked> {
    checkOptions(options, ["wait"]);
    const hasEnded = (reply: Reply) => !["waiting", "running"].includes(toTracked(reply).state);
    const words = [checkText("id", id)];
    return toTracked(await this.#poll("HR.TRACK", queue, words, options.wait, hasEnded));
  }

  /** Drops a message if it is still waiting, and says whether it was. */
  async cancel(queue: string, id: string): Promise<boolean> {
    return Boolean(await this.#onQueue("HR.CANCEL", queue, [checkText("id", id)], ONCE));
  }

  // Schedules

  /** Publishes a message again and again. It replaces the queue's schedule of that name. */
  async schedule(
    queue: string,
    name: string,
    body: Body,
    options: ScheduleOptions,
  ): Promise<Schedule> {
    const words = [checkText("name", name), bodyWord(body)];
    words.push(...optionWords(options, "cron", "timezone", "every"));
    const { cron, timezone, every } = options;
    if ((cron === undefined) === (every === undefined)) {
      throw invalid('a schedule takes either cron: "0 2 * * *" or every: "5m"');
    }
    words.push(...durationOption("every", every));
    if (cron !== undefined) words.push("CRON", checkText("cron", cron));
    if (timezone !== undefined) words.push("TIMEZONE", checkText("timezone", timezone));
    return toSchedule(await this.#onQueue("HR.SCHEDULE", queue, words));
  }

  /** The queue's schedules, by name. */
  async schedules(queue: string): Promise<Schedule[]> {
    const found: Schedule[] = [];
    for (;;) {
      const words = ["AFTER", found.at(-1)?.name ?? "", "LIMIT", SCHEDULES_PER_PAGE];
      const page = (await this.#onQueue("HR.SCHEDULES", queue, words)) as Reply[];
      found.push(...page.map(toSchedule));
      if (page.length < SCHEDULES_PER_PAGE) return found;
    }
  }

  /** Removes a schedule, and says whether it was there. What it has published stays. */
  async unschedule(queue: string, name: string): Promise<boolean> {
    return Boolean(await this.#onQueue("HR.UNSCHEDULE", queue, [checkText("name", name)], ONCE));
  }

  // Queues

  /** Changes the settings that are named, and leaves the others. */
  async configure(queue: string, changes: SettingChanges): Promise<void> {
    await this.#onQueue("HR.CONFIGURE", queue, settingWords(changes));
  }

  /** A queue that does not exist yet counts as empty. */
  async stats(queue: string): Promise<Stats> {
    return toStats(await this.#onQueue("HR.STATS", queue, []));
  }

  /** Copies matching topic messages to the queue. A `*` is one word, and a `#` any number. */
  async bind(queue: string, pattern: string): Promise<void> {
    await this.#onQueue("HR.BIND", queue, [checkText("pattern", pattern)]);
  }

  /** Undoes `bind`, and says whether it was bound. */
  async unbind(queue: string, pattern: string): Promise<boolean> {
    return Boolean(await this.#onQueue("HR.UNBIND", queue, [checkText("pattern", pattern)], ONCE));
  }

  /** Drops every message that Spark has not claimed, and says how many there were. */
  async purge(queue: string): Promise<number> {
    return (await this.#onQueue("HR.PURGE", queue, [], ONCE)) as number;
  }

  /** Resolves if a broker can be reached now. It is not retried. */
  async ping(): Promise<void> {
    await this.#work.track(this.#pool.run({ words: ["PING"], route: anywhere }, false));
  }

  /** Waits for the calls and handlers that are under way. One that waits for news is rejected. */
  close(): Promise<void> {
    return this.#work.finish(() => this.#pool.close());
  }

  #onQueue(name: string, queue: string, words: Word[], how: Partial<Command> = {}): Promise<Reply> {
    const head: Word[] = [name, checkText("queue", queue)];
    return this.#run({ words: head.concat(words), route: toQueue(queue), ...how });
  }

  async #poll(
    name: string,
    queue: string,
    words: Word[],
    wait: Duration | undefined,
    isNews: (reply: Reply) => boolean,
  ): Promise<Reply> {
    const pollUntil = performance.now() + toMilliseconds("wait", wait ?? 0);
    for (;;) {
      const reply = await this.#onQueue(name, queue, words, { pollUntil });
      if (isNews(reply) || performance.now() >= pollUntil) return reply;
    }
  }
}
