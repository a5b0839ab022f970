// What a document is called on the page.

import { getDocument } from "./api.js";

const MADE_UP_ID = /^[\da-f-]{32,}$/i; // a hash or a UUID
const OPENING_LENGTH = 60;
const names = new Map();

function isWholeFile({ id, source }) {
  return Boolean(source) && id.endsWith(source.split(/[\\/]/).at(-1));
}

function openingOf(text) {
  const start = text.trimStart().slice(0, 4 * OPENING_LENGTH);
  const characters = Array.from(start.replace(/^#+ /, "").replace(/\s+/g, " ").trim());
  if (characters.length <= OPENING_LENGTH) return characters.join("");
  return `${characters.slice(0, OPENING_LENGTH).join("")}…`;
}

// A file goes by its name, and any other document by its title or its first words. `detail` may tell more.
function naming(entry, text) {
  const { id, title, source } = entry;
  if (isWholeFile(entry)) return { name: id, detail: title ?? "" };
  if (title) return { name: title, detail: source ?? "" };
  const name = openingOf(text) || id;
  if (source) return { name, detail: source };
  return { name, detail: MADE_UP_ID.test(id) ? "" : id };
}

// For an entry of the list, or a whole document. The list has no texts, so one is fetched where it is needed.
export async function learnName(entry) {
  const version = JSON.stringify([entry.title, entry.source, entry.tokens]);
  if (entry.text === undefined && names.get(entry.id)?.version === version) return;
  let whole = entry;
  if (entry.text === undefined && !entry.title && !isWholeFile(entry)) whole = await getDocument(entry.id);
  names.set(entry.id, { version, ...naming(entry, whole?.text ?? "") });
}

export function nameOf(id) {
  return names.get(id)?.name ?? id;
}

export function detailOf(id) {
  return names.get(id)?.detail ?? "";
}

export function forgetNames() {
  names.clear();
}
