// Asks with and without blending, and shows the answers with their passages.

import { call, chunks } from "./api.js";
import { $, element } from "./page.js";

export const ANSWER_TOKENS = 160;
let asking = null;

export function clearAnswers() {
  asking?.abort();
  document.querySelectorAll(".answers p, #passages").forEach((part) => part.replaceChildren());
}

// Streams one answer into its card. Returns the seconds to its first token, and the last chunk.
async function answer(request, blend, signal) {
  const card = $(`#${blend.mode}`);
  card.querySelector(".work").textContent = "Working …";
  const started = performance.now();
  const response = await call("v1/chat/completions", { method: "POST", body: { ...request, blend }, signal });
  const seconds = (performance.now() - started) / 1000; // the server sends its headers with the first token
  card.querySelector(".time").textContent = `First token in ${seconds.toFixed(2)} s`;
  let last;
  for await (last of chunks(response)) {
    signal.throwIfAborted();
    card.querySelector(".answer").append(last.choices[0].delta.content ?? "");
  }
  signal.throwIfAborted();
  const { context_tokens: tokens, reused_tokens: reused, segments, warnings } = last.blend;
  card.querySelector(".work").textContent = `${(tokens - reused).toLocaleString()} of ${tokens.toLocaleString()} tokens computed`;
  card.querySelector(".note").textContent = [
    segments.length ? "" : "No passage was used, so this answer is the model's own.",
    last.choices[0].finish_reason === "length" ? `The answer was cut off after ${last.usage.completion_tokens} tokens.` : "",
    ...warnings,
  ].filter(Boolean).join(" ");
  return { seconds, last };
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

function showPassages({ blend, sources = [] }, titles) {
  const numbers = [...$("#blend .answer").textContent.matchAll(/\[([\d,\s]+)\]/g)];
  const cited = new Set(numbers.flatMap((found) => found[1].split(",").map(Number)));
  let next = 0;
  for (const segment of blend.segments) {
    const id = segment.document_id;
    const index = sources.findIndex((source, at) => at >= next && source.document_id === id);
    let caption = titles.get(id) ?? id ?? "From the question";
    if (index >= 0) {
      const { title, heading, page } = sources[index];
      const place = [title ?? id, heading !== title && heading, page && `page ${page}`];
      caption = `[${(next = index + 1)}] ${place.filter(Boolean).join(" · ")}`;
    }
    $("#passages").append(passage(segment, caption, cited.has(index + 1)));
  }
}

// `context` has the request's collection and its documents or search. `blended` hears which ratio was used.
export async function ask(question, context, ratio, titles, blended) {
  clearAnswers();
  const { signal } = (asking = new AbortController());
  const messages = [{ role: "user", content: question }];
  const request = { messages, ...context, max_tokens: ANSWER_TOKENS, temperature: 0, stream: true };
  try {
    const first = await answer(request, { mode: "blend", ratio, explain: true, prefix_cache: false }, signal);
    showPassages(first.last, titles);
    blended(first.last.blend.ratio);
    const full = await answer(request, { mode: "full", prefix_cache: false }, signal);
    const gain = full.seconds / first.seconds;
    if (gain >= 1.05) $("#blend .time").append(`, ${gain.toFixed(1)}× sooner`);
  } catch (error) {
    if (signal.aborted) return;
    document.querySelectorAll(".work").forEach((part) => part.textContent === "Working …" && part.replaceChildren());
    throw error;
  }
}
