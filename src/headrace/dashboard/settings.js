// A queue's settings. Only those that were edited are sent, so the rest go on following defaults.

import { call, get, queuePath } from "./api.js";
import { attempt } from "./dialogs.js";
import { h } from "./dom.js";
import { duration } from "./format.js";
import { card, field, text } from "./widgets.js";

const TIME = { show: duration, read: String };
const SIZE = { show: String, read: String };
const COUNT = {
  show: String,
  read: (typed) => Number(typed.replaceAll(",", "")),
  pattern: "[0-9,]*",
};

const FIELDS = [
  ["lease", "Lease", TIME, "How long a consumer has to settle a message."],
  ["max_attempts", "Max attempts", COUNT, "Then it is dead-lettered. 0 is unlimited."],
  ["backoff", "Backoff", TIME, "The wait before the first retry. It then doubles."],
  ["max_backoff", "Max backoff", TIME, "The longest wait between retries."],
  ["ttl", "TTL", TIME, "New messages expire after this long."],
  ["dedup_window", "Dedup window", TIME, "How long a dedup id is remembered."],
  ["max_depth", "Max depth", COUNT, "Beyond this many messages, publishes are refused."],
  ["max_bytes", "Max bytes", SIZE, "The same by size, like 500MiB."],
];

export function settingsTab(name) {
  let settings;

  function onsubmit(event) {
    event.preventDefault();
    const changes = changesIn(event.target.elements);
    attempt(async () => {
      if (!Object.keys(changes).length) return "Nothing was changed.";
      await call("PATCH", queuePath(name, "settings"), changes);
      event.target.reset(); // So that it shows the values as the broker has read them.
      return "The settings were saved.";
    });
  }

  function input([setting, label, { show, pattern }, hint]) {
    const value = settings[setting] === null ? "" : show(settings[setting]);
    return field(label, h("input", { name: setting, value, pattern, placeholder: "none" }), hint);
  }

  return {
    async load() {
      settings = await get(queuePath(name, "settings"));
    },
    view: () =>
      card(
        "Settings",
        "Write times like 500ms, 30s or 1h. A blank removes a limit, or restores the default.",
        h(
          "form.padded",
          { onsubmit },
          h("div.fields", FIELDS.map(input)),
          field(
            "Copy to",
            h("textarea", { name: "copy_to", rows: 2 }, settings.copy_to.join("\n")),
            "Queues that get a copy of each new message, one a line.",
          ),
          settings.patterns.length > 0 &&
            h(
              "p",
              "Bound to ",
              settings.patterns.map((each) => [h("code", text(each)), " "]),
            ),
          h("footer", h("button.primary", "Save")),
        ),
      ),
  };
}

function changesIn(inputs) {
  const isEdited = (setting) => inputs[setting].value !== inputs[setting].defaultValue;
  const changes = {};
  for (const [setting, , { read }] of FIELDS.filter(([each]) => isEdited(each))) {
    const typed = inputs[setting].value.trim();
    changes[setting] = typed ? read(typed) : null;
  }
  if (isEdited("copy_to")) changes.copy_to = inputs.copy_to.value.split("\n").filter(Boolean);
  return changes;
}
