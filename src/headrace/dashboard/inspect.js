// One message in full.

import { bytesOf, present } from "./body.js";
import { openDialog } from "./dialogs.js";
import { h } from "./dom.js";
import { ago, size } from "./format.js";
import { button, text } from "./widgets.js";

// What the broker adds to a dead letter.
const NOTES = {
  "headrace-queue": "From",
  "headrace-reason": "Reason",
  "headrace-error": "Last error",
  "headrace-attempts": "Attempts",
  "headrace-traceback": "Traceback",
};

/** `actions` are buttons. Any of them closes the dialog. */
export function inspect(message, actions = []) {
  const { kind, shown, isCut } = present(message);
  const bytes = bytesOf(message);
  const headers = Object.entries(message.headers);
  const notes = Object.entries(NOTES).map(([name, label]) => [label, message.headers[name]]);
  const own = headers.filter(([name]) => !Object.hasOwn(NOTES, name));
  const dialog = openDialog(
    `Message ${message.id}`,
    facts([
      ...notes,
      ["Published", `${local(message.published_at)} (${ago(message.published_at)})`],
      ["Due", local(message.due_at)],
      ["Expires", local(message.expires_at)],
      ["Key", message.key],
      ["Priority", message.priority],
      ["Deliveries", message.deliveries],
      ["Redrives", message.redrives],
    ]),
    own.length > 0 && [h("h3", "Headers"), facts(own, true)],
    h("h3", "Body ", h("span.faint", `${kind}, ${size(bytes.length)}`, isCut && ", shown in part")),
    h(`pre.${kind}`, { tabindex: 0 }, shown),
    h(
      "footer",
      button("Download", () => download(bytes, message.id)),
      h(
        "div.controls",
        { onclick: () => dialog.close() },
        actions,
        button("Close", null, { autofocus: true }),
      ),
    ),
  );
  dialog.classList.add("roomy");
}

function facts(pairs, keepBlanks = false) {
  const fact = ([name, value]) => [h("dt", text(name)), h("dd", text(value))];
  return h("dl.facts", pairs.filter(([, value]) => value || keepBlanks).map(fact));
}

function local(instant) {
  return instant && new Date(instant).toLocaleString();
}

function download(bytes, name) {
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  h("a", { href, download: `${name}.bin` }).click();
  URL.revokeObjectURL(href);
}
