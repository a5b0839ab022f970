// The conversation. One request runs at a time, so a follow-up has the whole answer before it.

import { chat } from "./api.js";
import { sentencesOf } from "./citations.js";
import { clearComparison, compare } from "./comparison.js";
import { list, refreshList, tickedEntries } from "./documents.js";
import { TURNS_SENT, requestFor } from "./options.js";
import { $, copy, report, reporting, setShown } from "./page.js";
import { markLost, passagesOf } from "./passages.js";
import { Queue } from "./queue.js";
import { Turn } from "./turn.js";

const COPIED_MS = 1500;
const NEAR_END = 80; // pixels
const turns = [];
const requests = new Queue();
let running = null; // the AbortController of the request that runs

export function ask(question) {
  const turn = new Turn(question);
  turn.part(".copy").onclick = reporting(() => copyAnswer(turn));
  turn.part(".retry").onclick = () => schedule(turn, answer);
  turn.part(".continue").onclick = () => schedule(turn, continueAnswer);
  turn.part(".compare").onclick = () => schedule(turn, compareAnswer);
  for (const details of document.querySelectorAll("#turns details")) details.open = false;
  turns.push(turn);
  $("#turns").append(turn.view);
  schedule(turn, answer);
  turn.view.scrollIntoView({ block: "nearest" });
}

export function stop() {
  running?.abort();
}

// A question that got no answer goes back to its field, as when the key was wrong.
export function clearConversation() {
  const last = turns.at(-1);
  if (last && !last.text && !$("#question").value) $("#question").value = last.question;
  turns.length = 0;
  stop();
  $("#turns").replaceChildren();
}

function schedule(turn, task) {
  turn.activity = "Waiting for the answer in progress …";
  turn.failure = "";
  turn.showState();
  requests.add(() => perform(turn, task));
}

async function perform(turn, task) {
  if (!turns.includes(turn)) return;
  running = new AbortController();
  setShown($("#stop"), true);
  turn.activity = "Working …";
  turn.showState();
  try {
    await refreshList();
    await checkSources();
    running.signal.throwIfAborted();
    await task(turn, running.signal);
  } catch (error) {
    const isStopped = error.name === "AbortError";
    turn.ending ??= isStopped ? "stopped" : "failed";
    if (!isStopped) turn.failure = error.message;
    if (error.status === 401) report(error);
  }
  running = null;
  setShown($("#stop"), false);
  turn.activity = "";
  keepingEndInView(turn, () => turn.showState());
}

// Marks the answers whose documents have been deleted or changed, here or by any other client.
async function checkSources() {
  const open = turns.flatMap((turn) => [...turn.passages, ...turn.unseen]).filter(({ lost }) => !lost);
  await markLost(open);
  if (!open.some(({ lost }) => lost)) return;
  for (const turn of turns) turn.showState();
}

async function answer(turn, signal) {
  turn.clear();
  clearComparison(turn);
  turn.showText();
  turn.showState();
  const earlier = turns.slice(0, turns.indexOf(turn)).filter((one) => one.text && !one.isOutdated);
  const sent = earlier.slice(-TURNS_SENT);
  const messages = sent.flatMap((one) => [
    { role: "user", content: one.question },
    { role: "assistant", content: one.text },
  ]);
  turn.history = sent.map(({ basis }) => ({ basis }));
  turn.request = requestFor([...messages, { role: "user", content: turn.question }]);
  await stream(turn, turn.request, signal);
}

async function continueAnswer(turn, signal) {
  checkRepeatable(turn);
  const messages = [...turn.request.messages, { role: "assistant", content: turn.text }];
  await stream(turn, { ...turn.request, messages, continue_final_message: true }, signal);
}

async function compareAnswer(turn, signal) {
  checkRepeatable(turn);
  try {
    await compare(turn, signal);
    turn.isCompared = true;
  } catch (error) {
    clearComparison(turn);
    throw error;
  }
}

function checkRepeatable(turn) {
  if (!turn.isRepeatable) throw new Error("The documents have changed since this answer. Retry it first.");
}

// Adds to the turn's answer.
async function stream(turn, request, signal) {
  const offset = turn.text.length;
  const candidates = tickedEntries().map(({ id, tokens }) => ({ id, stored: "", documentTokens: tokens }));
  turn.ending = null;
  let last;
  try {
    last = await chat(request, signal, (delta) => {
      turn.text += delta.content ?? "";
      keepingEndInView(turn, () => turn.showText());
    });
  } catch (error) {
    if (turn.text.length > offset) turn.unseen.push(...candidates);
    throw error;
  }
  const added = passagesOf(last).filter(({ text }) => !turn.passages.some((known) => known.text === text));
  turn.passages.push(...added);
  turn.sentences.push(...sentencesOf(last.citations ?? [], turn.text.slice(offset), offset, turn.passages));
  turn.ending = last.choices[0].finish_reason;
  if (!offset) turn.account = last;
  turn.showText();
  await markLost(added);
}

// The page follows a growing answer, unless the user has scrolled away from its end.
function keepingEndInView(turn, change) {
  const card = turn.part(".main");
  const overhang = card.getBoundingClientRect().bottom - $("#question").getBoundingClientRect().top;
  const isFollowed = turn === turns.at(-1) && overhang < NEAR_END;
  change();
  if (isFollowed) turn.part(".end").scrollIntoView({ block: "nearest" });
}

async function copyAnswer(turn) {
  await copy(turn.text);
  turn.part(".copy").textContent = "Copied";
  setTimeout(() => (turn.part(".copy").textContent = "Copy"), COPIED_MS);
}

// A failure here shows with the next question, which checks again.
list.addEventListener("change", () => checkSources().catch(() => {}));
