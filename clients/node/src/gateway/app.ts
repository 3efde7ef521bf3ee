// The gateway's routes. It holds a key, so whoever can reach it can do what that key can.

import { isIP } from "node:net";

import express, { type ErrorRequestHandler, type Express, type RequestHandler } from "express";

import type { Client } from "../client.js";
import { HeadraceError, PartlyPublished, checkCount, describe, invalid } from "../errors.js";
import type { Logger } from "../log.js";
import { createOrderEvent } from "../orders.js";
import type { Consumers } from "./consumers.js";

const DEFAULT_QUEUE = "orders";
const STATUSES = new Map([
  ["invalid_argument", 400],
  ["unauthenticated", 401],
  ["permission_denied", 403],
  ["not_found", 404],
  ["conflict", 409],
  ["queue_full", 429],
  ["limit_reached", 429],
  ["outcome_unknown", 502],
  ["unavailable", 503],
  ["shutting_down", 503],
  ["disk_full", 507],
]);

export function createApp(client: Client, consumers: Consumers, log: Logger): Express {
  const app = express().disable("x-powered-by");
  let published = 0;

  // Whatever the Content-Type, since `curl -d` calls everything a form.
  app.use(refuseOtherSites, express.json({ type: () => true }));

  app.get("/health", async (_, response) => {
    await client.ping();
    response.json({ status: "ok" });
  });

  app.get("/status", (_, response) => {
    response.json({ broker: client.address, published, consumers: consumers.reports() });
  });

  app.post("/publish", async (request, response) => {
    const { queue, count } = read(request.body, { queue: DEFAULT_QUEUE, count: 1 });
    const length = checkCount("count", count, 1, 1000);
    const orders = Array.from({ length }, () => JSON.stringify(createOrderEvent()));
    try {
      const ids = await client.publishMany(checkText("queue", queue), orders);
      published += ids.length;
      response.status(201).json({ ids });
    } catch (error) {
      if (error instanceof PartlyPublished) published += error.ids.filter(Boolean).length;
      throw error;
    }
  });

  app.post("/consumer/start", async (request, response) => {
    const defaults = {
      id: undefined,
      queue: DEFAULT_QUEUE,
      prefetch: 10,
      delayMs: 0,
      outcome: "ack",
    };
    const { id, queue, prefetch, delayMs, outcome } = read(request.body, defaults);
    if (outcome !== "ack" && outcome !== "nack") throw invalid('outcome must be "ack" or "nack"');
    const report = await consumers.start({
      id: checkText("id", id),
      queue: checkText("queue", queue),
      prefetch: checkCount("prefetch", prefetch, 1, 1000),
      delayMs: checkCount("delayMs", delayMs, 0, 60_000),
      outcome,
    });
    log.info("started a consumer", { id, queue });
    response.status(201).json(report);
  });

  app.post("/consumer/stop", async (request, response) => {
    const { id } = read(request.body, { id: undefined });
    response.json(await consumers.stop(checkText("id", id)));
    log.info("stopped a consumer", { id });
  });

  app.use((request) => {
    throw new HeadraceError("not_found", `there is no route ${request.method} ${request.path}`);
  });
  return app.use(refuse(log));
}

/** A page names its origin when it posts. One that points its own name here shows in Host. */
const refuseOtherSites: RequestHandler = (request, _, next) => {
  const host = (request.hostname ?? "localhost").replace(/^\[|\]$/g, "");
  const isLoopback = /^(127\.|::1$|::ffff:127\.)/.test(request.socket.localAddress ?? "");
  if (request.headers.origin !== undefined || (isLoopback && host !== "localhost" && !isIP(host))) {
    throw new HeadraceError("permission_denied", "the gateway does not serve pages in a browser");
  }
  next();
};

function refuse(log: Logger): ErrorRequestHandler {
  return (thrown: unknown, _, response, next) => {
    if (response.headersSent) return next(thrown);
    const isBadBody = thrown instanceof Error && "expose" in thrown && thrown.expose === true;
    let error = isBadBody ? invalid(`in the body: ${thrown.message}`) : thrown;
    if (!(error instanceof HeadraceError)) {
      log.error("a request failed", { cause: describe(error) });
      error = new HeadraceError("internal", "the request failed inside the gateway; see its log");
    }
    const { code, message } = error as HeadraceError;
    response.status(STATUSES.get(code) ?? 500).json({ error: { code, message } });
  };
}

function read<K extends string>(body: unknown, defaults: Record<K, unknown>): Record<K, unknown> {
  if (Array.isArray(body)) throw invalid("the body must be a JSON object");
  const unknown = Object.keys(body ?? {}).find((name) => !Object.hasOwn(defaults, name));
  if (unknown !== undefined) {
    throw invalid(
      `unknown field ${JSON.stringify(unknown)}; use ${Object.keys(defaults).join(", ")}`,
    );
  }
  return { ...defaults, ...(body as object | undefined) };
}

function checkText(name: string, value: unknown): string {
  if (typeof value === "string" && value.length >= 1 && value.length <= 204) return value;
  throw invalid(`${name} must be a short text, and not empty`);
}
