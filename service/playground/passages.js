// The passages that an answer's prompt had: what they are, whether they are still stored, and how they are shown.

import { getDocument } from "./api.js";
import { learnName, nameOf } from "./names.js";
import { element } from "./page.js";

// From an answer's last chunk. `stored` is the part of the text that stands in the document.
export function passagesOf({ blend, sources = [] }) {
  const unmatched = [...sources].reverse(); // the prompt has the best last
  return blend.segments.map((segment) => {
    const index = unmatched.findIndex((hit) => hit.document_id === segment.document_id);
    const [hit] = index < 0 ? [] : unmatched.splice(index, 1);
    const { heading, start, end } = hit ?? {};
    return { ...segment, id: segment.document_id, heading, start, end, stored: hit?.text ?? segment.text };
  });
}

export function areSamePassages(one, other) {
  const texts = (passages) => JSON.stringify(passages.map(({ text }) => text));
  return texts(one) === texts(other);
}

function withoutSpace(text) {
  return text.replace(/\s+/g, "");
}

// Sets `lost` to "deleted" or "changed" on those that the store no longer has. It also learns their documents' names.
export async function markLost(passages) {
  const open = passages.filter(({ id, lost }) => id !== null && !lost);
  const ids = new Set(open.map(({ id }) => id));
  const check = async (id) => {
    const found = await getDocument(id);
    if (found) await learnName(found);
    const body = found && withoutSpace(`${found.title ?? ""}${found.text}`);
    for (const passage of open.filter((one) => one.id === id)) {
      if (!found) passage.lost = "deleted";
      else if (!body.includes(withoutSpace(passage.stored))) passage.lost = "changed";
      else if (passage.documentTokens && passage.documentTokens !== found.tokens) passage.lost = "changed";
    }
  };
  await Promise.all([...ids].map(check));
}

export function captionOf({ id, heading, page }) {
  const name = id === null ? "From the conversation" : nameOf(id);
  const parts = [name];
  if (heading && heading !== name) parts.push(heading);
  if (page) parts.push(`page ${page}`);
  return parts.join(" · ");
}

export function lossOf({ lost }) {
  return element("p", { className: "quiet" }, `This document has since been ${lost}.`);
}

export function renderPassage(passage, isBlended) {
  const card = element("article", {}, element("h3", {}, captionOf(passage)));
  if (passage.lost) {
    card.append(lossOf(passage));
  } else if (isBlended) {
    const work = `${passage.recomputed} of ${passage.tokens} tokens recomputed`;
    card.append(element("p", { className: "quiet" }, work), withRecomputedMarked(passage));
  } else {
    card.append(element("p", { className: "passage" }, passage.text));
  }
  return card;
}

function withRecomputedMarked({ text, ranges }) {
  const characters = Array.from(text); // the server counts code points
  const between = (start, end) => characters.slice(start, end).join("");
  const node = element("p", { className: "passage" });
  let done = 0;
  for (const { start, end, score } of ranges) {
    if (end <= done) continue;
    const title = score === null ? "" : `score ${score.toPrecision(2)}`;
    node.append(between(done, start), element("mark", { title }, between(Math.max(done, start), end)));
    done = end;
  }
  node.append(between(done));
  return node;
}
