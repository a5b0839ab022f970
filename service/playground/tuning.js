// Says how far the model's tuning has come.

import { get } from "./api.js";
import { $, setText } from "./page.js";

const POLL_MS = 2000;
const EXACT = "Answers use full prefill, and a blend that you force or compare is only a trial.";

export async function showTuning() {
  const { profile, tuning } = await get("ready").catch(() => ({}));
  if (profile === "tuning") setText($("#tuning"), `The model is being tuned (${tuning}). ${EXACT}`);
  else if (profile === "none") setText($("#tuning"), `The model has no profile. ${EXACT}`);
  else if (profile) setText($("#tuning"), "");
  if (!profile || profile === "tuning") setTimeout(showTuning, POLL_MS);
}
