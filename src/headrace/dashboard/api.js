// The REST API. Paths are relative, so the dashboard works under a proxy's prefix too.

const KEY = "headrace-key";
const PATIENCE_MS = 10_000;

export class ApiError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }

  get isOutage() {
    return this.code === "unavailable" || this.code === "shutting_down";
  }
}

/** The key lasts as long as the tab. It is no cookie, so no other site can have it sent. */
export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (secret) => sessionStorage.setItem(KEY, secret),
  forget: () => sessionStorage.removeItem(KEY),
};

export const get = (path, query = {}) => call("GET", `${path}?${new URLSearchParams(query)}`);

export async function call(method, path, body, secret = key.get()) {
  let response, reply;
  try {
    response = await fetch(`v1/${path}`, {
      method,
      headers: secret ? { authorization: `Bearer ${secret}` } : {},
      body: JSON.stringify(body),
      cache: "no-store",
      // A change may rightly take long, and giving up on it would not undo it.
      signal: method === "GET" ? AbortSignal.timeout(PATIENCE_MS) : null,
    });
    reply = response.status === 204 ? null : await response.json();
  } catch {
    const doubt = method === "GET" ? "" : ", so this may or may not have taken effect";
    throw new ApiError("unavailable", `the broker did not answer${doubt}`);
  }
  if (response.ok) return reply;
  const { code = "unavailable", message = `HTTP status ${response.status}` } = reply?.error ?? {};
  throw new ApiError(code, message);
}

export function queuePath(name, ...rest) {
  // A reader named ".." would otherwise turn its release into the deletion of its queue.
  if ([name, ...rest].some((each) => each === "." || each === "..")) {
    const advice = "use the headrace command";
    throw new ApiError("invalid_argument", `a browser cannot put this name in a URL; ${advice}`);
  }
  return ["queues", ...[name, ...rest].map(encodeURIComponent)].join("/");
}
