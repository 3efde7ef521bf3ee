// Queue names, and the pages that they lead to.

const SUFFIX = ".dlq";

export const isDeadLetterQueue = (name) => name.endsWith(SUFFIX);
export const sourceOf = (name) => (isDeadLetterQueue(name) ? name.slice(0, -SUFFIX.length) : name);
export const deadLettersOf = (name) => sourceOf(name) + SUFFIX;

export function linkTo(name, tab = "") {
  return `#/queues/${encodeURIComponent(name)}${tab && "/"}${tab}`;
}
