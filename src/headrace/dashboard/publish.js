// Publishing a test message.

import { call, queuePath } from "./api.js";
import { attempt, openDialog } from "./dialogs.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";
import { button, field } from "./widgets.js";

export function openPublisher(name) {
  const problem = h("p.problem", { role: "alert" });

  async function onsubmit(event) {
    event.preventDefault();
    event.submitter.disabled = true;
    try {
      const message = outgoing(Object.fromEntries(new FormData(event.target)));
      const { ids } = await call("POST", queuePath(name, "batch"), { messages: [message] });
      dialog.close();
      attempt(() => `Published ${ids[0]}.`);
    } catch (error) {
      problem.textContent = sentence(error.message); // The form stays, with what was typed.
      event.submitter.disabled = false;
    }
  }

  const dialog = openDialog(
    "Publish a message",
    h(
      "form",
      { onsubmit },
      field("Body", h("textarea", { name: "body", rows: 6, spellcheck: "false" })),
      field("Headers", h("textarea", { name: "headers", rows: 2, placeholder: "name=value" })),
      h(
        "div.fields",
        field("Key", h("input", { name: "key" })),
        field(
          "Priority",
          h("input", { name: "priority", type: "number", min: 0, max: 9, value: 0 }),
        ),
        field("Delay", h("input", { name: "delay", placeholder: "30s" })),
      ),
      problem,
      h(
        "footer",
        button("Cancel", () => dialog.close()),
        h("button.primary", "Publish"),
      ),
    ),
  );
}

function outgoing({ body, headers, key, priority, delay }) {
  const header = (line) => {
    const at = line.indexOf("=");
    if (at < 1) throw new Error("write each header on a line of its own, like name=value");
    return [line.slice(0, at).trim(), line.slice(at + 1).trim()];
  };
  const pairs = headers
    .split("\n")
    .filter((line) => line.trim())
    .map(header);
  const options = { key: key || null, priority: Number(priority), delay: delay.trim() || 0 };
  return { body, headers: Object.fromEntries(pairs), ...options };
}
