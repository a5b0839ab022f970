// The collection and its documents, and what each control does.

import { ANSWER_TOKENS, TURNS_SENT, ask, clearConversation, takeBack } from "./answers.js";
import { DOWN, Refusal, call, get, session } from "./api.js";
import { $, alertOf, element, reporting } from "./page.js";

const TOP_K = 8;
const BESIDE_DOCUMENTS = 200 + (TURNS_SENT + 1) * (ANSWER_TOKENS + 40); // tokens: the template, questions and answers
const POLL_MS = 2000;
const unticked = new Set();
let listed = [];
let hasMore = false;
let pages = 1;
let maxTokens = null; // until the model has loaded
let ratio = null;
let searchChosen = false;
let listing = 0;
let storing = 0;
let isRefused = false;
let isPressing = false;
let settling = Promise.resolve();

const collection = () => session.collection;
const inCollection = (more) => new URLSearchParams({ collection: collection(), ...more });
const pathOf = (id) => `v1/documents/${encodeURIComponent(id)}?${inCollection()}`;
const ticked = () => listed.filter(({ id }) => !unticked.has(id));
const sum = (entries, field) => entries.reduce((total, entry) => total + entry[field], 0);

function showRatio(value) {
  if (ratio !== null || value == null) return;
  Object.assign($("#ratio"), { value, disabled: false });
  $("#ratio-value").value = `${value.toFixed(2)}, the model's default`;
}

// Says what a question will be answered from. The default ratio depends on how long that is.
async function showScope() {
  const tooLong = sum(listed, "tokens") + 2 * listed.length + BESIDE_DOCUMENTS > maxTokens;
  const fits = !hasMore && !tooLong && listed.every((entry) => entry.status === "ready");
  if (!searchChosen) $("#search").checked = !fits;
  const searching = $("#search").checked;
  const found = `Questions are answered from the ${TOP_K} passages that a search finds${unticked.size ? ", leaving out the unticked documents" : ""}.`;
  const unlisted = hasMore ? " The collection has more, which are not listed and will not be used." : "";
  $("#scope").textContent = searching
    ? (hasMore || tooLong ? "The collection does not fit in one prompt. " : "") + found
    : `Questions are answered from the ${ticked().length} ticked documents.${unlisted}`;
  const segments = sum(listed, "segments") || 1;
  const tokens = searching ? (sum(listed, "tokens") * Math.min(TOP_K, segments)) / segments : sum(ticked(), "tokens");
  showRatio((await get(`playground/ratio?tokens=${Math.round(tokens) || 4000}`)).ratio);
}

function documentRow({ id, title, status }) {
  const tick = element("input", { type: "checkbox", checked: !unticked.has(id) });
  tick.onchange = reporting(() => {
    unticked[tick.checked ? "delete" : "add"](id);
    return showScope();
  });
  const remove = element("button", { type: "button", ariaLabel: `Delete ${title ?? id}` }, "×");
  remove.onclick = reporting(async () => {
    if (!confirm(`Delete "${title ?? id}" from the store?`)) return;
    await call(pathOf(id), { method: "DELETE" });
    clearConversation();
    await list();
  });
  const name = `${title ?? id}${status === "ready" ? "" : ` (${status})`}`;
  return element("li", {}, element("label", { title: id }, tick, " ", name), remove);
}

function showList(entries, more) {
  [listed, hasMore] = [entries, more];
  $("#documents").replaceChildren(...listed.map(documentRow));
  $("#more").hidden = !hasMore;
}

// As many pages as are shown. The rows are made anew only if they have changed, which keeps the focus and a click.
async function list() {
  const [own, entries] = [++listing, []];
  let more = true;
  for (let count = 0; more && count < pages; count++) {
    const page = await get(`v1/documents?${inCollection(entries.length ? { after: entries.at(-1).id } : {})}`);
    if (own !== listing) return;
    entries.push(...page.data);
    more = page.has_more;
  }
  const shown = (all) => JSON.stringify(all.map(({ id, title, status, tokens }) => [id, title, status, tokens]));
  const isSame = shown(entries) === shown(listed) && more === hasMore;
  if (!isSame) showList(entries, more);
  const counted = `${listed.length} listed, ${sum(listed, "tokens").toLocaleString()} tokens`;
  if (!storing) $("#status").textContent = listed.length ? counted : "None yet.";
  if (!isSame || !$("#scope").textContent) await showScope();
}

// What is shown belongs to one key and one collection.
function forget() {
  listing++;
  clearConversation();
  showList([], false);
  unticked.clear();
  [pages, searchChosen] = [1, false];
  $("#search").checked = true; // until the list shows that the collection fits
  $("#status").textContent = $("#scope").textContent = $("#warnings").textContent = "";
}

// Until the model has a profile, a blend here uses a ratio that nobody has measured.
async function showTuning() {
  const { profile, tuning } = await get("ready").catch(() => ({}));
  const state = { tuning: `The model is being tuned (${tuning}).`, none: "The model has no profile." }[profile];
  const wasShown = !$("#tuning").hidden;
  if (profile) $("#tuning").hidden = !state;
  if (state) $("#tuning").textContent = `${state} Requests are prefilled exactly, and a blend on this page is only a trial.`;
  if (!profile || profile === "tuning") setTimeout(showTuning, 2000);
  else if (wasShown) await showScope().catch(() => {});
}

async function connect() {
  const own = listing;
  const [model] = (await get("v1/models")).data;
  $("#model").textContent = model.id;
  if (model.max_model_len === null) {
    $("#status").textContent = "The model is loading …";
    return;
  }
  const names = (await get("v1/collections")).data.map((entry) => entry.id);
  if (own !== listing) return;
  maxTokens = model.max_model_len;
  $("#collections").replaceChildren(...names.map((value) => element("option", { value })));
  const isUntouched = !localStorage.collection && $("#collection").value === collection();
  if (isUntouched && names.length && !names.includes(collection())) $("#collection").value = session.collection = names[0];
  await list();
}

async function refresh() {
  try {
    await (maxTokens === null ? connect() : list());
    isRefused = false;
  } catch (error) {
    [isRefused, maxTokens] = [error.status === 401, null];
    throw error;
  }
}

// Takes up a key or a collection that has been typed. Whatever needs them waits for this.
function settle() {
  const typed = { key: $("#key").value.trim(), collection: $("#collection").value || "default" };
  if (typed.key !== session.key || typed.collection !== session.collection) {
    if (typed.key !== session.key) {
      maxTokens = null;
      $("#collections").replaceChildren();
    }
    if (typed.collection !== session.collection) localStorage.collection = typed.collection;
    Object.assign(session, typed);
    forget();
    return (settling = refresh());
  }
  return settling.catch(() => {}); // that has been reported
}

const settled = (action) => reporting(async (event) => action(event, await settle()));

// Follows what other clients do, and notices a server that is back.
async function poll() {
  if (!document.hidden && !isRefused && !isPressing) {
    await settling.catch(() => {});
    const wasAway = () => !$("#error").hidden && $("#error span").textContent.includes(DOWN);
    await refresh().then(() => wasAway() && alertOf("The server was away, and is back. Try again."), () => {});
  }
  setTimeout(poll, POLL_MS);
}

// `send` starts a job, which takes documents of any length.
async function store(send) {
  storing++;
  $("#status").textContent = "Precomputing …";
  try {
    let job = await (await send()).json();
    $("#warnings").textContent = (job.warnings ?? []).join(" ");
    while (["queued", "running"].includes(job.status)) {
      $("#status").textContent = `Precomputing … ${job.completed} of ${job.total} done`;
      await new Promise((resolve) => setTimeout(resolve, 300));
      job = await get(`v1/jobs/${job.id}`);
    }
    if (job.errors.length) throw new Refusal(job.errors.map(({ id, message }) => `${id}: ${message}`).join(" "), 400);
  } finally {
    storing--;
    $("#status").textContent = "";
    await list();
  }
}

const add = (documents) =>
  store(() => call("v1/documents", { method: "POST", body: { collection: collection(), documents, wait: false } }));

// A table's rows have ids of their own, and the file's name as their source.
async function isStored(name) {
  if (listed.some(({ id, source }) => name === id || name === source)) return true;
  return call(pathOf(name)).then(() => true, (error) => (error.status === 404 ? false : Promise.reject(error)));
}

// A file at a time, so that one which cannot be read keeps out no other.
async function upload(files) {
  const [name, failures, warnings] = [collection(), [], []];
  for (const file of files) {
    if ((await isStored(file.name)) && !confirm(`Replace the stored "${file.name}" with this file?`)) continue;
    const body = new FormData();
    Object.entries({ collection: name, wait: "false", file }).forEach((part) => body.append(...part));
    try {
      await store(() => call("v1/documents/upload", { method: "POST", body }));
      warnings.push($("#warnings").textContent);
    } catch (error) {
      if (![400, 413].includes(error.status)) throw error;
      failures.push(error.status === 413 ? `${file.name}: ${error.message}` : error.message);
    }
  }
  $("#warnings").textContent = warnings.join(" ").trim();
  if (failures.length) throw new Error(failures.join(" "));
}

async function askNow(question) {
  const retrieve = { top_k: TOP_K, cite: true, exclude_ids: [...unticked] };
  const given = $("#search").checked ? { retrieve } : { documents: ticked().map(({ id }) => ({ id })) };
  const titles = new Map(listed.map(({ id, title }) => [id, title]));
  showRatio(await ask(question, { collection: collection(), ...given }, ratio, titles));
}

// A field is left as the mouse goes down. If the page changed then, the click would end on something else.
document.onmousedown = () => (isPressing = true);
document.onmouseup = document.ondragend = document.oncontextmenu = () => void (isPressing = false);
$("#key").onchange = $("#collection").onchange = () => {
  if (isPressing) document.addEventListener("mouseup", () => setTimeout(reporting(settle)), { once: true });
  else reporting(settle)();
};
$("#collection").value = session.collection = localStorage.collection ?? "default";
$("#more").onclick = reporting(() => {
  [pages, searchChosen] = [pages + 1, true];
  return list();
});
$("#sample").onclick = settled(async () => add(await get("playground/sample.json")));
$("#add").onsubmit = settled(async () => {
  const [title, text] = [$("#title").value, $("#text").value];
  $("#add button").disabled = true;
  try {
    await add([{ title, text }]);
  } finally {
    $("#add button").disabled = false;
  }
  if ($("#title").value === title) $("#title").value = "";
  if ($("#text").value === text) $("#text").value = "";
});
$("#files").onchange = settled(() => {
  const files = [...$("#files").files];
  $("#files").value = "";
  return upload(files);
});
const hasFiles = (event) => event.dataTransfer.types.includes("Files");
document.ondragover = (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  document.body.classList.remove("dropping");
  const files = [...event.dataTransfer.files];
  if (hasFiles(event)) settled(() => upload(files))(event);
};
$("#ask").onsubmit = settled(() => {
  const question = $("#question").value;
  $("#question").value = "";
  return askNow(question);
});
$("#restart").onclick = clearConversation;
$("#search").onchange = reporting(() => {
  searchChosen = true;
  return showScope();
});
$("#ratio").oninput = () => {
  ratio = $("#ratio").valueAsNumber;
  $("#ratio-value").value = ratio.toFixed(2);
};
$("#ratio").onchange = settled(() => {
  const question = takeBack();
  return question && askNow(question);
});
$("#error button").onclick = () => alertOf("");
forget();
reporting(() => (settling = refresh()))().then(() => setTimeout(poll, POLL_MS));
showTuning();
