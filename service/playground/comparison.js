// Compares a blend with full prefill, on the very prompt that an answer had.

import { secondsOf, timeOf, usedPrefixCache, workOf } from "./account.js";
import { chat } from "./api.js";
import { renderAnswer } from "./citations.js";
import { setText } from "./page.js";
import { areSamePassages, passagesOf } from "./passages.js";

const LEAST_GAIN = 1.05;

// The answer itself stands for the blend, unless it was none, or the prefix cache had its passages or earlier turns.
export async function compare(turn, signal) {
  let blended = turn.account;
  let blendedCard = turn.part(".main");
  if (blended.blend.mode !== "blend" || usedPrefixCache(blended) || turn.history.length) {
    blendedCard = turn.part(".trial");
    blended = await run(turn, blendedCard, { mode: "blend", ratio: turn.request.blend.ratio }, signal);
  }
  const full = await run(turn, turn.part(".full"), { mode: "full" }, signal);
  const gain = secondsOf(full) / secondsOf(blended);
  if (gain >= LEAST_GAIN) setText(blendedCard.querySelector(".gain"), `, ${gain.toFixed(1)}× faster`);
}

export function clearComparison(turn) {
  for (const card of [turn.part(".trial"), turn.part(".full")]) {
    card.hidden = true;
    for (const part of card.querySelectorAll(".answer, .time, .gain, .work")) part.replaceChildren();
  }
  setText(turn.part(".main .gain"), "");
}

async function run(turn, card, blend, signal) {
  const request = { ...turn.request, citations: false, blend: { ...blend, explain: true, prefix_cache: false } };
  let text = "";
  card.hidden = false;
  setText(card.querySelector(".work"), "Working …");
  const last = await chat(request, signal, (delta) => {
    text += delta.content ?? "";
    card.querySelector(".answer").replaceChildren(...renderAnswer(text, []));
  });
  // A search may find other passages by now, and a document may have grown.
  const isSameLength = last.usage.prompt_tokens === turn.account.usage.prompt_tokens;
  if (!isSameLength || !areSamePassages(passagesOf(last), passagesOf(turn.account))) {
    throw new Error("The passages have changed since this answer, so it cannot be compared. Retry it first.");
  }
  setText(card.querySelector(".time"), timeOf(last));
  setText(card.querySelector(".work"), workOf(last));
  return last;
}
