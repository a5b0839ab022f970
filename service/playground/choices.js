// What the user has chosen for a collection. The browser keeps it over a reload.

import { session } from "./api.js";

export const choices = {
  unticked: new Set(),
  search: null, // until it is chosen, a collection is searched if it does not fit in a prompt
};

// A browser may refuse a page all storage. Choices then last until a reload.
function read(name) {
  try {
    return JSON.parse(localStorage.getItem(`kvblend:${name}`));
  } catch {
    return null;
  }
}

function write(name, value) {
  try {
    localStorage.setItem(`kvblend:${name}`, JSON.stringify(value));
  } catch (error) {
    console.warn(error);
  }
}

export function loadChoices() {
  const kept = read(`choices:${session.collection}`);
  choices.unticked = new Set(kept?.unticked);
  choices.search = kept?.search ?? null;
}

export function saveChoices() {
  write(`choices:${session.collection}`, { unticked: [...choices.unticked], search: choices.search });
}

export function lastCollection() {
  return read("collection");
}

export function saveCollection(name) {
  write("collection", name);
}
