// Makes an answer's sentences clickable, and shows where one came from.

import { renderMarkdown } from "./markdown.js";
import { nameOf } from "./names.js";
import { element } from "./page.js";
import { captionOf, lossOf } from "./passages.js";

const AROUND = 160; // characters of the passage on each side of a quoted sentence

// The server's citations for `text`, which stands at `offset` in the answer. A sentence's `source` may be null.
export function sentencesOf(citations, text, offset, passages) {
  const characters = Array.from(text); // the server counts code points, and JavaScript does not
  const placeOf = (count) => offset + characters.slice(0, count).join("").length;
  return citations.map((citation) => ({
    start: placeOf(citation.answer_start),
    end: placeOf(citation.answer_end),
    source: sourceOf(citation, passages),
  }));
}

function sourceOf({ document_id: id, page, text, start }, passages) {
  if (text === null) return null;
  const holders = passages.filter((passage) => passage.id === id && passage.text.includes(text));
  const around = holders.find((holder) => holder.start <= start && start < holder.end);
  const passage = around ?? holders.find((holder) => holder.page === page) ?? holders[0];
  return { id, page, text, heading: passage?.heading, passage };
}

// Markdown may cut a sentence into several spans. Each has the sentence's index, and the first takes the focus.
export function renderAnswer(text, sentences) {
  const begun = new Set();

  function spanOf(index, words) {
    const span = element("span", { className: "sentence" }, words);
    span.dataset.index = index;
    if (!sentences[index].source) {
      span.classList.add("unsourced");
      span.title = "No source";
    }
    if (!begun.has(index) && words.trim()) {
      Object.assign(span, { tabIndex: 0, role: "button", ariaExpanded: "false" });
      begun.add(index);
    }
    return span;
  }

  function write(run, at) {
    const nodes = [];
    let done = 0;
    for (const [index, sentence] of sentences.entries()) {
      const start = Math.max(sentence.start - at, done);
      const end = Math.min(sentence.end - at, run.length);
      if (start >= end) continue;
      nodes.push(run.slice(done, start), spanOf(index, run.slice(start, end)));
      done = end;
    }
    return [...nodes, run.slice(done)];
  }

  return renderMarkdown(text, write);
}

// `lost` is a passage of the source's document that is no longer stored, if there is one.
export function renderSource(source, lost) {
  if (!source) {
    const advice = "No passage was found that says this. The model may have made it up.";
    return [element("h3", {}, "No source"), element("p", {}, advice)];
  }
  return [element("h3", {}, captionOf(source)), lost ? lossOf(lost) : quotationOf(source)];
}

function quotationOf({ id, text, passage }) {
  const whole = passage?.text ?? text;
  const start = whole.indexOf(text);
  let before = whole.slice(0, start);
  let after = whole.slice(start + text.length);
  const titleLine = `${nameOf(id)}\n`; // the caption has it
  if (before.startsWith(titleLine)) before = before.slice(titleLine.length);
  if (before.length > AROUND) before = `… ${before.slice(-AROUND).replace(/^\S*\s/, "")}`;
  if (after.length > AROUND) after = `${after.slice(0, AROUND).replace(/\s\S*$/, "")} …`;
  return element("blockquote", {}, before, element("mark", {}, text), after);
}
