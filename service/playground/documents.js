// The list of the collection's documents.

import { call, documentPath, getDocuments, session } from "./api.js";
import { choices, loadChoices, saveChoices } from "./choices.js";
import { detailOf, forgetNames, learnName, nameOf } from "./names.js";
import { $, counted, element, reporting, setShown, setText } from "./page.js";
import { Queue } from "./queue.js";

const PAGE = 100;
const STEPS = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
const listings = new Queue();
let pages = 1;
let opened = 0; // counts the changes of key or collection

// It fires "change" when its entries have changed, and "tick" when the user's choice among them has.
export const list = Object.assign(new EventTarget(), { entries: [], hasMore: false });

export function tickedEntries() {
  return list.entries.filter(({ id }) => !choices.unticked.has(id));
}

export function tokensOf(entries) {
  return entries.reduce((total, entry) => total + entry.tokens, 0);
}

export function resetList() {
  opened++;
  pages = 1;
  forgetNames();
  loadChoices();
  show([], false);
  setText($("#status"), "");
}

export function refreshList() {
  return listings.add(async () => {
    const own = opened;
    const { entries, hasMore } = await fetchPages();
    if (own !== opened) return;
    await Promise.all(entries.map(learnName));
    if (own !== opened) return;
    // Rows that stay as they are keep a click that has begun on them.
    if (summary(entries, hasMore) !== summary(list.entries, list.hasMore)) show(entries, hasMore);
    const size = `${counted(entries.length, "document")}, ${counted(tokensOf(entries), "token")}`;
    setText($("#status"), entries.length ? size : "None yet.");
  });
}

async function fetchPages() {
  const entries = [];
  let hasMore = true;
  for (let count = 0; hasMore && count < pages; count++) {
    const page = await getDocuments(entries.at(-1), PAGE);
    entries.push(...page.data);
    hasMore = page.has_more;
  }
  return { entries, hasMore };
}

function summary(entries, hasMore) {
  return JSON.stringify([hasMore, entries.map(({ id, title, status, tokens }) => [id, title, status, tokens])]);
}

function rows() {
  return [...$("#documents").children];
}

function show(entries, hasMore) {
  const focused = rows().findIndex((row) => row.contains(document.activeElement));
  const sameDocument = entries.findIndex(({ id }) => id === list.entries[focused]?.id);
  Object.assign(list, { entries, hasMore });
  $("#documents").replaceChildren(...entries.map(rowOf));
  setShown($("#more"), hasMore);
  if (focused < 0) makeTabStop(rows()[0]);
  else focusRow(sameDocument < 0 ? focused : sameDocument);
  list.dispatchEvent(new Event("change"));
}

function rowOf({ id, status }) {
  const tick = element("input", { type: "checkbox", checked: !choices.unticked.has(id), tabIndex: -1 });
  tick.onchange = () => setTicked(id, tick.checked);
  const remove = element("button", { type: "button", ariaLabel: `Delete ${nameOf(id)}`, tabIndex: -1 }, "×");
  remove.onclick = reporting(() => deleteDocument(id));
  const label = element("label", { title: `${nameOf(id)}\n${detailOf(id)}`.trim() }, tick);
  label.append(element("span", { className: "name" }, nameOf(id)));
  if (status !== "ready") label.append(` (${status})`);
  if (detailOf(id)) label.append(" ", element("span", { className: "quiet" }, detailOf(id)));
  return element("li", {}, label, remove);
}

function setTicked(id, isTicked) {
  if (isTicked) choices.unticked.delete(id);
  else choices.unticked.add(id);
  saveChoices();
  list.dispatchEvent(new Event("tick"));
}

async function deleteDocument(id) {
  if (!confirm(`Delete "${nameOf(id)}" from the store?`)) return;
  await call(documentPath(id, session.collection), { method: "DELETE" });
  setTicked(id, true);
  await refreshList();
}

// Tab stops at one row only, and the arrow keys go from row to row.
function makeTabStop(row) {
  for (const control of $("#documents").querySelectorAll("[tabindex='0']")) control.tabIndex = -1;
  for (const control of row?.querySelectorAll("input, button") ?? []) control.tabIndex = 0;
}

function focusRow(index) {
  const within = Math.max(0, Math.min(index, rows().length - 1));
  rows()[within]?.querySelector("input").focus();
}

$("#documents").addEventListener("focusin", (event) => makeTabStop(event.target.closest("li")));
$("#documents").onkeydown = (event) => {
  if (!(event.key in STEPS)) return;
  event.preventDefault();
  focusRow(rows().indexOf(event.target.closest("li")) + STEPS[event.key]);
};
$("#more").onclick = reporting(() => {
  pages++;
  return refreshList();
});
