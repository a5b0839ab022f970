// The key and the collection that the page shows, and its watch on the server.

import { DOWN, get, session } from "./api.js";
import { lastCollection, saveCollection } from "./choices.js";
import { clearConversation } from "./conversation.js";
import { refreshList, resetList } from "./documents.js";
import { setWindow } from "./options.js";
import { $, element, reporting, showBanner } from "./page.js";

const POLL_MS = 2000;
let isConnected = false;
let isRefused = false;
let isPressing = false;
let opening = Promise.resolve();

export async function start() {
  session.collection = lastCollection() ?? "default";
  $("#collection").value = session.collection;
  await reporting(open)();
  setTimeout(poll, POLL_MS);
}

// Takes up a key or a collection that has been typed. Whatever needs them waits for this.
export async function applyFields() {
  const key = $("#key").value.trim();
  const collection = $("#collection").value || "default";
  if (key === session.key && collection === session.collection) {
    await opening.catch(() => {}); // that has been reported
    return;
  }
  if (key !== session.key) {
    isConnected = false;
    $("#collections").replaceChildren();
  }
  if (collection !== session.collection) saveCollection(collection);
  Object.assign(session, { key, collection });
  await open();
}

// What is shown belongs to one key and one collection.
function open() {
  clearConversation();
  resetList();
  $("#warnings").replaceChildren();
  opening = refresh();
  return opening;
}

async function refresh() {
  try {
    if (!isConnected) await connect();
    if (isConnected) await refreshList();
    isRefused = false;
  } catch (error) {
    isRefused = error.status === 401;
    isConnected = false;
    throw error;
  }
}

async function connect() {
  const { key } = session;
  const [model] = (await get("v1/models")).data;
  $("#model").textContent = model.id;
  if (model.max_model_len === null) {
    $("#status").textContent = "The model is loading …";
    return;
  }
  const names = (await get("v1/collections")).data.map(({ id }) => id);
  if (key !== session.key) return;
  $("#collections").replaceChildren(...names.map((value) => element("option", { value })));
  const isUntouched = lastCollection() === null && $("#collection").value === session.collection;
  if (isUntouched && names.length && !names.includes(session.collection)) {
    session.collection = names[0];
    $("#collection").value = names[0];
    saveCollection(names[0]);
    resetList();
  }
  setWindow(model.max_model_len);
  isConnected = true;
}

// Follows what other clients do, and notices a server that is back.
async function poll() {
  if (!document.hidden && !isRefused && !isPressing) {
    await opening.catch(() => {});
    await refresh().then(noteReturn, () => {});
  }
  setTimeout(poll, POLL_MS);
}

function noteReturn() {
  if ($("#error span").textContent.includes(DOWN)) showBanner("The server was away, and is back. Try again.");
}

// A field is left as the mouse goes down. If the page changed then, the click would end on something else.
function onFieldChange() {
  const apply = reporting(applyFields);
  if (isPressing) document.addEventListener("mouseup", () => setTimeout(apply), { once: true });
  else apply();
}

document.addEventListener("mousedown", () => (isPressing = true));
for (const type of ["mouseup", "dragend", "contextmenu"]) {
  document.addEventListener(type, () => (isPressing = false));
}
$("#key").onchange = onFieldChange;
$("#collection").onchange = onFieldChange;
