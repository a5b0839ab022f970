// Users' text reaches the page through text nodes alone.

const $ = (selector) => document.querySelector(selector);
const unticked = new Set();
let listed = [];
let ratio = null;
let asking = null;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function call(path, { method = "GET", body, signal } = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("#key").value) headers.Authorization = `Bearer ${$("#key").value}`;
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.status === 401) $("#key-field").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

const get = async (path) => (await call(path)).json();
const collection = () => $("#collection").value || "default";
const inCollection = (more) => new URLSearchParams({ collection: collection(), ...more });

function reporting(action) {
  return async (event) => {
    if (event?.type === "submit") event.preventDefault();
    $("#error").hidden = true;
    try {
      await action();
    } catch (error) {
      if (error.name !== "AbortError") Object.assign($("#error"), { hidden: false, textContent: error.message });
    }
  };
}

function documentRow({ id, title }) {
  const tick = element("input", { type: "checkbox", checked: !unticked.has(id) });
  tick.onchange = () => (tick.checked ? unticked.delete(id) : unticked.add(id));
  const remove = element("button", { type: "button", ariaLabel: `Delete ${title ?? id}` }, "×");
  remove.onclick = reporting(async () => {
    if (!confirm(`Delete "${title ?? id}" from the store?`)) return;
    await call(`v1/documents/${encodeURIComponent(id)}?${inCollection()}`, { method: "DELETE" });
    await list();
  });
  return element("li", {}, element("label", { title: id }, tick, " ", title ?? id), remove);
}

async function list(kept = []) {
  const page = await get(`v1/documents?${inCollection(kept.length ? { after: kept.at(-1).id } : {})}`);
  listed = [...kept, ...page.data];
  $("#documents").replaceChildren(...listed.map(documentRow));
  $("#more").hidden = !page.has_more;
  const tokens = listed.reduce((sum, entry) => sum + entry.tokens, 0);
  $("#status").textContent = listed.length ? `${listed.length} listed, ${tokens.toLocaleString()} tokens` : "None yet.";
}

async function connect() {
  $("#model").textContent = (await get("v1/models")).data[0].id;
  const names = (await get("v1/collections")).data.map((entry) => entry.id);
  $("#collections").replaceChildren(...names.map((value) => element("option", { value })));
  if (names.length && !names.includes(collection())) $("#collection").value = names[0];
  await list();
}

async function add(documents) {
  const buttons = document.querySelectorAll("#add button");
  buttons.forEach((button) => (button.disabled = true));
  $("#status").textContent = "Precomputing …";
  try {
    await call("v1/documents", { method: "POST", body: { collection: collection(), documents } });
  } finally {
    buttons.forEach((button) => (button.disabled = false));
    await list();
  }
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let held = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (held + read.value).split("\n\n");
    held = events.pop();
    for (const event of events.filter((event) => event !== "data: [DONE]")) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Streams one answer into its card. Returns the seconds to its first token, and the server's account.
async function answer(request, blend, signal) {
  const card = $(`#${blend.mode}`);
  card.querySelector(".work").textContent = "Working …";
  const started = performance.now();
  const response = await call("v1/chat/completions", { method: "POST", body: { ...request, blend }, signal });
  const seconds = (performance.now() - started) / 1000; // the server sends its headers with the first token
  card.querySelector(".time").textContent = `First token in ${seconds.toFixed(2)} s`;
  let account;
  for await (const chunk of chunks(response)) {
    card.querySelector(".answer").append(chunk.choices[0].delta.content ?? "");
    account = chunk.blend;
  }
  const computed = (account.context_tokens - account.reused_tokens).toLocaleString();
  card.querySelector(".work").textContent = `${computed} of ${account.context_tokens.toLocaleString()} tokens computed`;
  return { seconds, account };
}

function passage(segment) {
  const characters = Array.from(segment.text); // the server counts code points
  const text = element("p", { className: "passage" });
  let at = 0;
  for (const { start, end, score } of segment.ranges) {
    if (end <= at) continue;
    const marked = characters.slice(Math.max(at, start), end).join("");
    const title = score === null ? "" : `score ${score.toPrecision(2)}`;
    text.append(characters.slice(at, start).join(""), element("mark", { title }, marked));
    at = end;
  }
  text.append(characters.slice(at).join(""));
  const about = `${segment.document_id ?? "inline"} · ${segment.source} · ${segment.recomputed} of ${segment.tokens}`;
  return element("article", {}, element("p", { className: "quiet" }, about), text);
}

async function ask() {
  asking?.abort();
  const { signal } = (asking = new AbortController());
  document.querySelectorAll(".answers p, #passages").forEach((part) => part.replaceChildren());
  const ticked = listed.filter(({ id }) => !unticked.has(id)).map(({ id }) => ({ id }));
  const request = {
    messages: [{ role: "user", content: $("#question").value }],
    collection: collection(),
    ...($("#search").checked ? { retrieve: {} } : { documents: ticked }),
    max_tokens: 96,
    temperature: 0,
    stream: true,
  };
  try {
    const blended = await answer(request, { mode: "blend", ratio, explain: true, prefix_cache: false }, signal);
    $("#passages").append(...blended.account.segments.map(passage));
    if (ratio === null) {
      $("#ratio").value = blended.account.ratio;
      $("#ratio-value").value = `${blended.account.ratio.toFixed(2)}, the model's default`;
    }
    const full = await answer(request, { mode: "full", prefix_cache: false }, signal);
    const gain = full.seconds / blended.seconds;
    if (gain >= 1.05) $("#blend .time").append(`, ${gain.toFixed(1)}× sooner`);
  } catch (error) {
    if (!signal.aborted) document.querySelectorAll(".work").forEach((part) => part.replaceChildren());
    throw error;
  }
}

$("#key").onchange = reporting(connect);
$("#collection").onchange = reporting(list);
$("#more").onclick = reporting(() => list(listed));
$("#sample").onclick = reporting(async () => add(await get("playground/sample.json")));
$("#add").onsubmit = reporting(async () => {
  await add([{ title: $("#title").value, text: $("#text").value }]);
  $("#add").reset();
});
$("#ask").onsubmit = reporting(ask);
$("#ratio").oninput = () => {
  ratio = $("#ratio").valueAsNumber;
  $("#ratio-value").value = ratio.toFixed(2);
};
$("#ratio").onchange = reporting(() => $("#question").value && ask());
reporting(connect)();
