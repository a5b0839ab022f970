// The collection and its documents, and what each control does.

import { ANSWER_TOKENS, ask, clearAnswers } from "./answers.js";
import { Refusal, call, get } from "./api.js";
import { $, alertOf, element, reporting } from "./page.js";

const TOP_K = 8;
const PROMPT_TOKENS = 200; // for the template and the question
const unticked = new Set();
let listed = [];
let hasMore = false;
let maxTokens = Infinity;
let ratio = null;
let searchChosen = false;
let listing = 0;
let storing = 0;

const collection = () => $("#collection").value || "default";
const inCollection = (more) => new URLSearchParams({ collection: collection(), ...more });
const ticked = () => listed.filter(({ id }) => !unticked.has(id));
const sum = (entries, field) => entries.reduce((total, entry) => total + entry[field], 0);

function showRatio(value) {
  if (ratio !== null || value == null) return;
  Object.assign($("#ratio"), { value, disabled: false });
  $("#ratio-value").value = `${value.toFixed(2)}, the model's default`;
}

// Says what a question will be answered from. The default ratio depends on how long that is.
async function showScope() {
  const tooLong = sum(listed, "tokens") + 2 * listed.length + PROMPT_TOKENS + ANSWER_TOKENS > maxTokens;
  const fits = !hasMore && !tooLong && listed.every((entry) => entry.status === "ready");
  if (!searchChosen) $("#search").checked = !fits;
  const searching = $("#search").checked;
  const found = `Questions are answered from the ${TOP_K} passages that a search finds.`;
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
    await call(`v1/documents/${encodeURIComponent(id)}?${inCollection()}`, { method: "DELETE" });
    clearAnswers();
    await list();
  });
  const name = `${title ?? id}${status === "ready" ? "" : " (pending)"}`;
  return element("li", {}, element("label", { title: id }, tick, " ", name), remove);
}

function showList(entries, more) {
  [listed, hasMore] = [entries, more];
  $("#documents").replaceChildren(...listed.map(documentRow));
  $("#more").hidden = !hasMore;
}

async function list(kept = []) {
  const own = ++listing;
  const page = await get(`v1/documents?${inCollection(kept.length ? { after: kept.at(-1).id } : {})}`);
  if (own !== listing) return;
  showList([...kept, ...page.data], page.has_more);
  const counted = `${listed.length} listed, ${sum(listed, "tokens").toLocaleString()} tokens`;
  if (!storing) $("#status").textContent = listed.length ? counted : "None yet.";
  await showScope();
}

// What is shown belongs to one key and one collection.
function forget() {
  listing++;
  clearAnswers();
  showList([], false);
  unticked.clear();
  searchChosen = false;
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
  forget();
  const own = listing;
  $("#collections").replaceChildren();
  const [model] = (await get("v1/models")).data;
  $("#model").textContent = model.id;
  if (model.max_model_len === null) {
    $("#status").textContent = "The model is loading …";
    await new Promise((resolve) => setTimeout(resolve, 2000));
    return own === listing && connect();
  }
  maxTokens = model.max_model_len;
  const names = (await get("v1/collections")).data.map((entry) => entry.id);
  $("#collections").replaceChildren(...names.map((value) => element("option", { value })));
  if (!localStorage.collection && names.length && !names.includes(collection())) $("#collection").value = names[0];
  await list();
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

// A file at a time, so that one which cannot be read keeps out no other.
async function upload(files) {
  const [name, failures, warnings] = [collection(), [], []];
  for (const file of files) {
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

function askNow() {
  const given = $("#search").checked ? { retrieve: { top_k: TOP_K, cite: true } } : { documents: ticked().map(({ id }) => ({ id })) };
  const titles = new Map(listed.map(({ id, title }) => [id, title ?? id]));
  $("#ask").scrollIntoView({ block: "start" });
  return ask($("#question").value, { collection: collection(), ...given }, ratio, titles, showRatio);
}

$("#key").onchange = reporting(connect);
$("#collection").value = localStorage.collection ?? "default";
$("#collection").onchange = reporting(() => {
  localStorage.collection = collection();
  forget();
  return list();
});
$("#more").onclick = reporting(() => list(listed));
$("#sample").onclick = reporting(async () => add(await get("playground/sample.json")));
$("#add").onsubmit = reporting(async () => {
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
$("#files").onchange = reporting(() => {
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
  if (hasFiles(event)) reporting(() => upload([...event.dataTransfer.files]))(event);
};
$("#ask").onsubmit = reporting(askNow);
$("#search").onchange = reporting(() => {
  searchChosen = true;
  return showScope();
});
$("#ratio").oninput = () => {
  ratio = $("#ratio").valueAsNumber;
  $("#ratio-value").value = ratio.toFixed(2);
};
$("#ratio").onchange = reporting(() => $("#question").value && askNow());
$("#error button").onclick = () => alertOf("");
reporting(connect)();
showTuning();
