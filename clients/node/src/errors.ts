import { inspect } from "node:util";

import { type ServiceError, status } from "@grpc/grpc-js";

const PASSING = new Set(["unavailable", "shutting_down"]);
// What gRPC itself can refuse, before the broker's code sees the call.
const CODES = new Map([
  [status.RESOURCE_EXHAUSTED, "too_large"],
  [status.UNIMPLEMENTED, "invalid_argument"],
]);

/** `code` is one of the broker's stable codes, such as `queue_full`. */
export class HeadraceError extends Error {
  override name = "HeadraceError";

  constructor(
    readonly code: string,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

/** `ids` lines up with the bodies, and has a hole for each that was not confirmed. */
export class PartlyPublished extends HeadraceError {
  override name = "PartlyPublished";

  constructor(
    cause: HeadraceError,
    readonly ids: readonly (string | undefined)[],
  ) {
    const count = ids.filter(Boolean).length;
    super(cause.code, `${cause.message} (${count} of ${ids.length} were published)`, { cause });
  }
}

/** A failure that the broker did not word gets the code `otherwise`. A stream's may be Node's own. */
export function fromGrpc(error: ServiceError, otherwise: string): HeadraceError {
  const code = error.metadata?.get("headrace-code")[0]?.toString() ?? CODES.get(error.code);
  return new HeadraceError(code ?? otherwise, error.details ?? error.message, { cause: error });
}

/** Whether nothing happened, and the same call may succeed later. */
export function isPassing(error: unknown): boolean {
  return error instanceof HeadraceError && PASSING.has(error.code);
}

export function describe(error: unknown): string {
  if (error instanceof Error) return `${error.name}: ${error.message}`;
  return typeof error === "string" ? error : inspect(error);
}

export function checkCount(name: string, value: unknown, min: number, max: number): number {
  if (typeof value === "number" && Number.isInteger(value) && value >= min && value <= max) {
    return value;
  }
  const wanted = `a whole number from ${min} to ${max}`;
  throw invalid(`${name} must be ${wanted}, not ${JSON.stringify(value)}`);
}

export function invalid(message: string): HeadraceError {
  return new HeadraceError("invalid_argument", message);
}
