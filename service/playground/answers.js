// The conversation: each question with its blended answer, its passages, and on request the answer of full prefill.

import { call, chunks } from "./api.js";
import { $, element, reporting } from "./page.js";

export const ANSWER_TOKENS = 160;
export const TURNS_SENT = 3; // of the earlier ones
const CITATIONS = /(?<![\w)\]])(\[[\d,\s]+\])+/g; // items[1] is none
const turns = [];

export function clearConversation() {
  turns.splice(0).forEach((turn) => turn.stopping.abort());
  $("#turns").replaceChildren();
}

// Takes the last question out of the conversation, and returns it.
export function takeBack() {
  const turn = turns.pop();
  turn?.stopping.abort();
  turn?.view.remove();
  return turn?.question;
}

// Streams one answer into its card. Returns the seconds to its first token, and the last chunk.
async function answer(card, request, blend, signal) {
  const part = (name) => card.querySelector(`.${name}`);
  card.querySelectorAll("p").forEach((one) => one.replaceChildren());
  part("work").textContent = "Working …";
  const started = performance.now();
  try {
    const response = await call("v1/chat/completions", { method: "POST", body: { ...request, blend }, signal });
    const seconds = (performance.now() - started) / 1000; // the server sends its headers with the first token
    part("time").textContent = `${blend.mode === "full" ? "Full prefill" : "Blended"}: first token in ${seconds.toFixed(2)} s`;
    let last;
    for await (last of chunks(response)) part("answer").append(last.choices[0].delta.content ?? "");
    const { context_tokens: tokens, reused_tokens: reused, segments, warnings } = last.blend;
    part("work").textContent = `${(tokens - reused).toLocaleString()} of ${tokens.toLocaleString()} tokens computed`;
    part("note").textContent = [
      segments.length ? "" : "No passage was used, so this answer is the model's own.",
      last.choices[0].finish_reason === "length" ? `The answer was cut off after ${last.usage.completion_tokens} tokens.` : "",
      ...warnings,
    ].filter(Boolean).join(" ");
    return { seconds, last, text: part("answer").textContent };
  } catch (error) {
    part("work").textContent = "This answer did not come to its end.";
    throw error;
  }
}

function passage(segment, caption, cited) {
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
  const about = `${cited ? "cited · " : ""}${segment.source} · ${segment.recomputed} of ${segment.tokens} tokens recomputed`;
  const head = [element("h3", {}, caption), element("p", { className: "quiet" }, about)];
  return element("article", { className: cited ? "cited" : "" }, ...head, text);
}

function passages({ text, last: { blend, sources = [] } }, titles) {
  const cited = new Set((text.match(CITATIONS) ?? []).flatMap((found) => found.match(/\d+/g) ?? []).map(Number));
  let next = 0;
  return blend.segments.map((segment) => {
    const id = segment.document_id;
    const index = sources.findIndex((source, at) => at >= next && source.document_id === id);
    const { title, heading, page } = sources[index] ?? { title: titles.get(id), page: segment.page };
    const place = [title ?? id ?? "From the conversation", heading !== title && heading, page && `page ${page}`];
    const number = index < 0 ? "" : `[${(next = index + 1)}] `;
    return passage(segment, number + place.filter(Boolean).join(" · "), index >= 0 && cited.has(index + 1));
  });
}

// `context` has the request's collection and its documents or search. Returns the ratio that was used.
export async function ask(question, context, ratio, titles) {
  const view = $("#turn").content.firstElementChild.cloneNode(true);
  const [blended, full, compare, details] = [".blend", ".full", "button", "details"].map((one) => view.querySelector(one));
  const earlier = turns.filter((one) => one.text).slice(-TURNS_SENT);
  const history = earlier.flatMap((one) => [{ role: "user", content: one.question }, { role: "assistant", content: one.text }]);
  const messages = [...history, { role: "user", content: question }];
  const request = { messages, ...context, max_tokens: ANSWER_TOKENS, temperature: 0, stream: true };
  const turn = { question, view, stopping: new AbortController() };
  const { signal } = turn.stopping;
  document.querySelectorAll("#turns details").forEach((one) => (one.open = false));
  view.querySelector(".question").textContent = question;
  turns.push(turn);
  $("#turns").append(view);
  $("#ask").scrollIntoView({ block: "nearest" });

  // Neither answer takes anything from the prefix cache, so that their times can be compared.
  const first = await answer(blended, request, { mode: "blend", ratio, explain: true, prefix_cache: false }, signal);
  turn.text = first.text;
  details.append(...passages(first, titles));
  details.hidden = !first.last.blend.segments.length;
  compare.hidden = false;
  compare.onclick = reporting(async () => {
    [compare.hidden, full.hidden] = [true, false];
    try {
      const gain = (await answer(full, request, { mode: "full", prefix_cache: false }, signal)).seconds / first.seconds;
      if (gain >= 1.05) blended.querySelector(".time").append(`, ${gain.toFixed(1)}× sooner`);
    } catch (error) {
      compare.hidden = false;
      throw error;
    }
  });
  $("#ask").scrollIntoView({ block: "nearest" });
  return first.last.blend.ratio;
}
