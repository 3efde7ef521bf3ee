// What all of a client's connections share: where the brokers are, and how long to wait.

import { hostname } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { type SecureContext, createSecureContext } from "node:tls";

import { backoffMs } from "../backoff.js";
import { HeadraceError, hasCode, invalid, isPassing } from "../errors.js";
import { type ConnectOptions, type Tls, checkText, settingsOf } from "../options.js";
import { Connection, Silence, notABroker } from "./connection.js";
import { type Word, encode, textOf } from "./resp.js";
import { type Route, RoutingTable, toQueue } from "./routing.js";
import { type Address, parseUrl } from "./url.js";

const SHORT_CONNECT_MS = 2000; // For when there is another broker to try.
const ASKING_MS = 1000;

export class Endpoint {
  /** Without the key, so it is safe to show. */
  readonly url: string;
  readonly timeoutMs: number;
  readonly retryForMs: number;
  readonly routing: RoutingTable;
  readonly #seeds: Address[];
  readonly #tls: SecureContext | undefined;
  readonly #greeting: Buffer;

  constructor(url: string | undefined, options: ConnectOptions) {
    const parsed = parseUrl(checkText("the URL", url || process.env.HEADRACE_URL || ""));
    const settings = settingsOf({ ...options, key: options.key ?? parsed.key });
    const tls = settings.tls || parsed.tls;
    this.url = `headrace${tls ? "s" : ""}://${parsed.addresses.join(",")}`;
    this.timeoutMs = settings.timeoutMs;
    this.retryForMs = settings.retryForMs;
    this.routing = new RoutingTable(parsed.addresses);
    this.#seeds = parsed.addresses;
    this.#tls = tls ? secureContext({ ...parsed.tls, ...(tls === true ? {} : tls) }) : undefined;
    const label = checkText("label", options.label ?? `${hostname()}:${process.pid}`);
    const signIn: Word[] = settings.key ? ["AUTH", "default", settings.key] : [];
    this.#greeting = encode(["HELLO", 3, ...signIn, "SETNAME", label]);
  }

  /** The best connection for a route: one of those known, or else a new one among them. */
  async reach(route: Route, known: Map<Address, Connection>): Promise<Connection> {
    const failures = new Map<Address, unknown>();
    const reached = new Set<Address>();
    // Each greeting may tell of a better broker.
    for (let address; (address = this.routing.best(route, failures));) {
      let connection = known.get(address);
      if (reached.has(address)) return connection!;
      reached.add(address);
      try {
        if (connection?.isUsable && !this.routing.isStale) continue;
        if (!connection?.isUsable) known.set(address, (connection = this.#dial(address)));
        await this.#greet(connection);
      } catch (error) {
        connection?.close();
        if (error instanceof HeadraceError && this.#seeds.includes(address)) throw error;
        failures.set(address, error);
        this.routing.markDown(address);
      }
    }
    throw failures.get(this.#seeds[0]!);
  }

  /** A connection for a subscription, to the queue's owner if that can be reached. */
  async openTo(queue: string): Promise<Connection> {
    const known = new Map<Address, Connection>();
    let connection: Connection | undefined;
    try {
      connection = await this.reach(toQueue(queue), known);
      if (this.routing.isCluster) {
        // This is answered once the queue has an owner, which may then be another broker.
        await connection.ask("HR.SETTINGS", queue);
        await this.#greet(connection);
        connection = await this.reach(toQueue(queue), known);
      }
      known.delete(connection.address);
      return connection;
    } catch (error) {
      if (connection) this.blame(connection, error);
      throw error;
    } finally {
      for (const other of known.values()) other.close();
    }
  }

  /** A broker that only hangs up may have handed a queue over, and be well. */
  blame(connection: Connection, failure: unknown): void {
    if (failure instanceof Silence || isPassing(failure)) this.routing.markDown(connection.address);
  }

  /** A failure of the network, in the words of a refusal. */
  explain(failure: unknown): HeadraceError {
    if (failure instanceof HeadraceError) return failure;
    const { code, message } = failure as NodeJS.ErrnoException;
    let advice = "start one with `headrace serve`, or check the URL";
    if (failure instanceof Silence) {
      advice = "it may be frozen or cut off, so check it, the network and the URL";
    } else if (code !== "ECONNREFUSED" && code !== "ENOTFOUND") {
      advice = this.#tls
        ? "check that it uses TLS, and the URL's ca, cert and cert_key"
        : "if it uses TLS, begin the URL with headraces://";
    }
    const problem = `cannot reach a broker at ${this.url} (${message.trim() || code}); ${advice}`;
    return new HeadraceError("unavailable", problem, { cause: failure });
  }

  #dial(address: Address): Connection {
    const connectMs = Math.min(
      this.timeoutMs,
      this.routing.hasChoice ? SHORT_CONNECT_MS : Infinity,
    );
    const connection = new Connection(address, this.#tls, this.timeoutMs, connectMs);
    this.#watchIfWorthIt(connection);
    return connection;
  }

  #watchIfWorthIt(connection: Connection): void {
    if (this.routing.hasChoice) connection.hasLeft ??= () => this.#hasLeft(connection);
  }

  /** Greets another broker, which knows whether this one has been evicted. */
  async #hasLeft(silent: Connection): Promise<boolean> {
    const other = this.routing.whomToAskAbout(silent.address);
    if (other) {
      const asking = new Connection(other, this.#tls, ASKING_MS, ASKING_MS);
      // If that broker fails too, the next question goes to a third.
      await this.#greet(asking).catch(() => this.routing.markDown(other));
      asking.close();
    }
    return this.routing.hasLeft(silent.address, silent.brokerId);
  }

  async #greet(connection: Connection): Promise<void> {
    const greeting = await connection.send(this.#greeting);
    if (greeting instanceof HeadraceError && greeting.code !== "err") throw greeting;
    if (!(greeting instanceof Map) || greeting.get("server") !== "headrace") {
      throw notABroker(connection.address);
    }
    this.routing.learn(connection.address, greeting);
    connection.maxRequest = greeting.get("max_request") as number;
    connection.brokerId = textOf(greeting.get("broker") ?? "");
    this.#watchIfWorthIt(connection);
  }
}

/** The tries at one request, and when to give up. */
export class Attempts {
  /** Of a try that may have taken effect, which only a request under HR.ONCE has. */
  firstSentAt: number | undefined;
  #giveUpAt: number | undefined;
  #failures = 0;

  constructor(readonly endpoint: Endpoint) {}

  /**
   * For a request that waited its turn behind others which then gave up. Otherwise each batch of
   * waiting requests would sit out a `retryForMs` of its own.
   */
  countWait(calledAt: number): void {
    const { url, retryForMs, timeoutMs } = this.endpoint;
    this.#giveUpAt = calledAt + retryForMs;
    if (performance.now() > this.#giveUpAt + timeoutMs) {
      const problem = `the broker at ${url} did not serve the calls ahead`;
      throw new HeadraceError("unavailable", `${problem}, so this one was never sent`);
    }
  }

  /** Waits until the next try is due, or throws if there is to be none. */
  async pauseAfter(failure: unknown): Promise<void> {
    // The broker looked, and no earlier try had taken effect.
    if (hasCode(failure, "shutting_down")) this.firstSentAt = undefined;
    const isInDoubt = this.firstSentAt !== undefined;
    const error = this.endpoint.explain(failure);
    this.#giveUpAt ??= performance.now() + this.endpoint.retryForMs;
    const leftMs = this.#giveUpAt - performance.now();
    if ((isInDoubt || isPassing(error)) && leftMs > 0) {
      return sleep(Math.min(backoffMs(this.#failures++), leftMs));
    }
    if (!isInDoubt) throw error;
    // Even if a retry was turned away at the door, the first try got in.
    const problem = `the broker at ${this.endpoint.url} did not answer (${(failure as Error).message})`;
    const doubt = "the request may or may not have taken effect";
    throw new HeadraceError("outcome_unknown", `${problem}; ${doubt}`, { cause: failure });
  }
}

function secureContext({ ca, cert, certKey }: Tls): SecureContext {
  try {
    return createSecureContext({ ca, cert, key: certKey ?? cert });
  } catch (error) {
    throw invalid(`cannot use the certificates for TLS: ${(error as Error).message}`);
  }
}
