// Browsing a queue's messages. A page stays as it was fetched, so that it can be read.

import { get, queuePath } from "./api.js";
import { preview } from "./body.js";
import { refresh } from "./dialogs.js";
import { h } from "./dom.js";
import { ago, count } from "./format.js";
import { inspect } from "./inspect.js";
import { STATES, button, capitalized, card, empty, pager, table, tally } from "./widgets.js";

const PAGE = 25;

const COLUMNS = [
  ["Id", (message) => button(message.id, () => inspect(message), { tone: "link" })],
  ["Body", (message) => h("bdi.preview", preview(message)), "wide"],
  ["Priority", (message) => tally(message.priority), "number minor"],
  ["Attempt", (message) => count(message.attempt), "number minor"],
  ["Published", (message) => ago(message.published_at), "number"],
];

export function messagesTab(name) {
  let state = "ready";
  let cursors = ["0"]; // Of every page up to this one.
  let stats, page, fetchedFor;

  function go(toState, toCursors) {
    [state, cursors] = [toState, toCursors];
    refresh();
  }

  const choice = (each) =>
    button(`${capitalized(each)} ${count(stats[each])}`, () => go(each, ["0"]), {
      "aria-pressed": `${each === state}`,
      title: STATES[each],
    });

  return {
    async load(current) {
      const isOutgrown = page && page.messages.length < PAGE && current[state] !== stats[state];
      const [wanted, wasEmptied] = [cursors, !current[state] && page?.messages.length];
      stats = current;
      if (wanted === fetchedFor && !isOutgrown && !wasEmptied) return;
      const query = { state, cursor: wanted.at(-1), limit: PAGE };
      const found = await get(queuePath(name, "messages"), query);
      if (wanted === cursors) [page, fetchedFor] = [found, wanted];
    },
    view: () =>
      card(
        "In order of delivery",
        [
          h(
            "div.segments",
            { role: "group", "aria-label": "State" },
            Object.keys(STATES).map(choice),
          ),
          button("Reload", () => go(state, [...cursors])),
        ],
        page.messages.length
          ? table(COLUMNS, page.messages, (message) => message.id)
          : empty(`No ${cursors.length > 1 ? "more " : ""}${state} messages`),
        pager(
          `Page ${cursors.length}`,
          cursors.length > 1 && (() => go(state, cursors.slice(0, -1))),
          page.cursor && (() => go(state, [...cursors, page.cursor])),
        ),
      ),
  };
}
