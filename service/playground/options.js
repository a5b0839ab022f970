// The controls under the question, and the request that they make of it.

import { session } from "./api.js";
import { choices, saveChoices } from "./choices.js";
import { list, tickedEntries, tokensOf } from "./documents.js";
import { $, counted, setShown, setText } from "./page.js";

export const TURNS_SENT = 3; // of the earlier ones
const ANSWER_TOKENS = 256;
const TOP_K = 8;
const BESIDE_DOCUMENTS = 200 + (TURNS_SENT + 1) * (ANSWER_TOKENS + 40); // tokens: the template, questions and answers
const BESIDE_A_DOCUMENT = 2;
let windowTokens = 0;
let ratio = null; // the server's choice

export function setWindow(tokens) {
  windowTokens = tokens;
  showScope();
}

function fits() {
  const entries = tickedEntries();
  const tokens = tokensOf(entries) + BESIDE_A_DOCUMENT * entries.length + BESIDE_DOCUMENTS;
  return !list.hasMore && tokens <= windowTokens;
}

function isSearching() {
  const isAllReady = list.entries.every(({ status }) => status === "ready");
  return choices.search ?? !(fits() && isAllReady);
}

export function requestFor(messages) {
  const request = {
    messages,
    collection: session.collection,
    max_tokens: ANSWER_TOKENS,
    temperature: 0,
    reasoning_effort: "none",
    citations: true,
    blend: { mode: "auto", explain: true },
  };
  if (isSearching()) request.retrieve = { top_k: TOP_K, exclude_ids: [...choices.unticked] };
  else request.documents = tickedEntries().map(({ id }) => ({ id }));
  if (ratio !== null) Object.assign(request.blend, { mode: "blend", ratio });
  return request;
}

function scope() {
  if (!list.entries.length) return "There are no documents yet, so an answer is the model's own.";
  if (!isSearching()) {
    const unlisted = list.hasMore ? " Those that are not listed will not be used." : "";
    return `Answers come from the ${counted(tickedEntries().length, "ticked document")}.${unlisted}`;
  }
  const why = fits() ? "" : "The collection does not fit in one prompt. ";
  const among = choices.unticked.size ? ", leaving out the unticked documents" : "";
  return `${why}Answers come from the ${TOP_K} passages that a search finds${among}.`;
}

function showScope() {
  $("#search").checked = isSearching();
  setText($("#scope"), scope());
}

// It holds from the next question or Retry on.
function setRatio(value) {
  ratio = value;
  const isForced = ratio !== null;
  const said = isForced ? `${ratio.toFixed(2)}, forced` : "automatic";
  $("#ratio").classList.toggle("unset", !isForced);
  $("#ratio").ariaValueText = said;
  $("#ratio-value").value = said;
  $("#forced").hidden = !isForced;
  setShown($("#automatic"), isForced);
}

list.addEventListener("change", showScope);
list.addEventListener("tick", showScope);
$("#search").onchange = () => {
  choices.search = $("#search").checked;
  saveChoices();
  showScope();
};
$("#ratio").oninput = () => setRatio($("#ratio").valueAsNumber);
$("#automatic").onclick = () => setRatio(null);
setRatio(null);
