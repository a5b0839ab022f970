// A question with its answer: what is known of them, and their part of the page.

import { timeOf, workOf } from "./account.js";
import { renderAnswer, renderSource } from "./citations.js";
import { nameOf } from "./names.js";
import { $, setShown, setText } from "./page.js";
import { renderPassage } from "./passages.js";

export class Turn {
  view = $("#turn").content.firstElementChild.cloneNode(true);
  activity = ""; // what it is doing or waiting for
  #chosen = null; // the index of the sentence whose source is shown

  constructor(question) {
    this.question = question;
    this.part(".question").textContent = question;
    this.part(".answer").onclick = (event) => this.#choose(event);
    this.part(".answer").onkeydown = (event) => {
      if (["Enter", " "].includes(event.key)) this.#choose(event);
    };
    this.clear();
  }

  clear() {
    this.text = "";
    this.sentences = [];
    this.request = null;
    this.history = []; // the turns that were sent with it
    this.account = null; // the last chunk of its first request
    this.passages = [];
    this.unseen = []; // stands for the passages of an answer that ended before the server named them
    this.ending = null; // "stop", "length", "stopped" or "failed"
    this.failure = "";
    this.isCompared = false;
    this.#chosen = null;
  }

  part(selector) {
    return this.view.querySelector(selector);
  }

  // The passages that the answer may repeat. A sentence without a source may come from anything in its prompt.
  get basis() {
    const sources = this.sentences.map(({ source }) => source);
    const isTraced = sources.length && sources.every((source) => source?.passage) && !this.unseen.length;
    if (isTraced) return sources.map(({ passage }) => passage);
    const inherited = this.history.flatMap(({ basis }) => basis);
    return [...new Set([...this.passages, ...this.unseen, ...inherited])];
  }

  // Then it is not sent with later questions, which it would otherwise answer from text that is gone.
  get isOutdated() {
    return this.basis.some(({ lost }) => lost);
  }

  // Whether its request would still give the prompt that it had.
  get isRepeatable() {
    const inPrompt = [...this.passages, ...this.unseen, ...this.history.flatMap(({ basis }) => basis)];
    return !inPrompt.some(({ lost }) => lost);
  }

  showText() {
    this.part(".answer").replaceChildren(...renderAnswer(this.text, this.sentences));
  }

  showState() {
    const { account, activity, ending } = this;
    const isIdle = !activity;
    const isCutShort = Boolean(this.text) && ending !== "stop";
    const isComparable = Boolean(account) && this.passages.length > 0 && this.isRepeatable;
    this.view.ariaBusy = String(!isIdle);
    this.view.classList.toggle("outdated", this.isOutdated);
    setText(this.part(".activity"), activity);
    setText(this.part(".failure"), this.failure);
    setText(this.part(".note"), this.#notes().join(" "));
    setText(this.part(".hint"), this.#hint());
    setText(this.part(".time"), account ? timeOf(account) : "");
    setText(this.part(".work"), account ? `${workOf(account)} ${account.blend.reason}` : "");
    setShown(this.part(".copy"), isIdle && Boolean(this.text));
    setShown(this.part(".retry"), isIdle);
    setShown(this.part(".continue"), isIdle && isCutShort && this.isRepeatable);
    setShown(this.part(".compare"), isIdle && isComparable && !this.isCompared);
    this.#showPassages();
    this.#showSource();
  }

  #notes() {
    if (!this.text && this.ending === "stopped") return ["Stopped before the answer began."];
    const notes = [];
    const lost = this.basis.filter((passage) => passage.lost);
    if (this.text && lost.length) {
      const losses = new Set(lost.map((passage) => `"${nameOf(passage.id)}" has been ${passage.lost}`));
      notes.push(`${[...losses].join(", and ")}. This answer may rest on that, so later questions do not see it.`);
    }
    if (this.activity) return notes;
    if (this.ending === "stopped") notes.push("You stopped this answer.");
    if (this.unseen.length) notes.push("Text that came before a stop or a failure is not checked for sources.");
    if (this.ending === "length") notes.push("The answer was cut off at its length limit.");
    if (this.account && !this.passages.length) notes.push("No passage was used, so this answer is the model's own.");
    return [...notes, ...(this.account?.blend.warnings ?? [])];
  }

  #hint() {
    if (!this.passages.length || !this.sentences.length) return "";
    const sourced = this.sentences.filter(({ source }) => source).length;
    if (!sourced) return "No source was found for this answer.";
    if (sourced === this.sentences.length) return "Click a sentence to see its source.";
    return "Click a sentence to see its source. Those with a wavy line have none.";
  }

  #showPassages() {
    const isBlended = this.account?.blend.mode === "blend";
    const cards = this.passages.map((passage) => renderPassage(passage, isBlended));
    this.part("details").hidden = !cards.length;
    this.part(".legend").hidden = !isBlended;
    this.part(".passages").replaceChildren(...cards);
  }

  #choose(event) {
    const span = event.target.closest(".sentence");
    if (!span || event.target.closest("a")) return;
    event.preventDefault();
    const index = Number(span.dataset.index);
    this.#chosen = index === this.#chosen ? null : index;
    this.#showSource();
    this.part(".source").scrollIntoView({ block: "nearest" });
  }

  #showSource() {
    for (const span of this.view.querySelectorAll(".sentence")) {
      const isChosen = Number(span.dataset.index) === this.#chosen;
      span.classList.toggle("chosen", isChosen);
      if (span.role) span.ariaExpanded = String(isChosen);
    }
    const sentence = this.sentences[this.#chosen];
    if (!sentence) {
      this.part(".source").replaceChildren();
      return;
    }
    const lost = this.passages.find((passage) => passage.lost && passage.id === sentence.source?.id);
    this.part(".source").replaceChildren(...renderSource(sentence.source, lost));
  }
}
