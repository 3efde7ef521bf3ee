// Queue names, and the pages that they lead to.

import { DEAD_LETTER_SUFFIX as SUFFIX } from "./declarations.js";

export const isDeadLetterQueue = (name) => name.endsWith(SUFFIX);
export const sourceOf = (name) => (isDeadLetterQueue(name) ? name.slice(0, -SUFFIX.length) : name);
export const deadLettersOf = (name) => sourceOf(name) + SUFFIX;

export function linkTo(name, tab = "") {
  return `#/queues/${encodeURIComponent(name)}${tab && "/"}${tab}`;
}
