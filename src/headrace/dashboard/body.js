// Showing a message's body: JSON indented, text as it is, and anything else as hex.

const MAX_SHOWN = 64 * 1024;
const PREVIEW_CHARACTERS = 200;
const ROW_BYTES = 16;
const MAX_INDENT = 40;
const CONTROL = /[^\P{Cc}\t\n\r]/u;
const JSON_TOKEN = /"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:]+/g;

export function bytesOf({ body, body_base64 }) {
  if (body !== undefined) return new TextEncoder().encode(body);
  return Uint8Array.from(atob(body_base64), (character) => character.charCodeAt(0));
}

export function preview(message) {
  if (isText(message)) return message.body.slice(0, PREVIEW_CHARACTERS) || "(empty)";
  const head = { body: message.body?.slice(0, 32), body_base64: message.body_base64?.slice(0, 44) };
  return hex(bytesOf(head).subarray(0, 32));
}

/** `isCut` says that only the beginning is shown. */
export function present(message) {
  if (!isText(message)) {
    const bytes = bytesOf(message);
    return {
      kind: "binary",
      shown: dump(bytes.subarray(0, MAX_SHOWN)),
      isCut: bytes.length > MAX_SHOWN,
    };
  }
  const head = message.body.slice(0, MAX_SHOWN);
  const isCut = head.length < message.body.length;
  if (isJson(message.body)) return { kind: "JSON", shown: indent(head), isCut };
  return { kind: "text", shown: head, isCut };
}

function isText({ body }) {
  return body !== undefined && !CONTROL.test(body.slice(0, MAX_SHOWN));
}

function isJson(body) {
  try {
    return typeof JSON.parse(body) === "object";
  } catch {
    return false;
  }
}

// Token by token, since parsing would round long numbers and drop repeated keys.
function indent(json) {
  let depth = 0;
  const newline = (step) => "\n" + "  ".repeat(Math.min(MAX_INDENT, Math.max(0, (depth += step))));
  const lay = (token) => {
    if (token === "{" || token === "[") return token + newline(1);
    if (token === "}" || token === "]") return newline(-1) + token;
    if (token === ",") return token + newline(0);
    return token === ":" ? ": " : token;
  };
  return json.match(JSON_TOKEN)?.map(lay).join("") ?? "";
}

function dump(bytes) {
  const rows = [];
  for (let at = 0; at < bytes.length; at += ROW_BYTES) {
    const row = bytes.subarray(at, at + ROW_BYTES);
    const ascii = String.fromCharCode(...row).replace(/[^ -~]/g, ".");
    rows.push(`${at.toString(16).padStart(6, "0")}  ${hex(row).padEnd(3 * ROW_BYTES)} ${ascii}`);
  }
  return rows.join("\n");
}

function hex(bytes) {
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join(" ");
}
