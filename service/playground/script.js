// Starts the page, and says what its forms and keys do.

import { get, session } from "./api.js";
import { applyFields, start } from "./connection.js";
import { ask, clearConversation, stop } from "./conversation.js";
import { $, reporting, showBanner } from "./page.js";
import { addFiles, addTexts } from "./storing.js";
import { showTuning } from "./tuning.js";

// Where something that is added now belongs, even if the user turns to another collection before it is stored.
async function currentPlace() {
  const applying = applyFields();
  const place = { ...session };
  await applying;
  return place;
}

async function submitQuestion() {
  await applyFields();
  const question = $("#question").value.trim();
  if (!question) return;
  $("#question").value = "";
  ask(question);
}

async function submitText() {
  const title = $("#title").value;
  const text = $("#text").value;
  $("#add button").disabled = true;
  try {
    await addTexts([{ title, text }], await currentPlace());
  } finally {
    $("#add button").disabled = false;
  }
  if ($("#title").value === title) $("#title").value = "";
  if ($("#text").value === text) $("#text").value = "";
}

async function addSamples() {
  const place = await currentPlace();
  await addTexts(await get("playground/sample.json"), place);
}

async function addChosenFiles() {
  const files = [...$("#files").files];
  $("#files").value = "";
  await addFiles(files, await currentPlace());
}

async function addDroppedFiles(event) {
  const files = [...event.dataTransfer.files];
  await addFiles(files, await currentPlace());
}

function hasFiles(event) {
  return event.dataTransfer.types.includes("Files");
}

$("#ask").onsubmit = reporting(submitQuestion);
$("#stop").onclick = stop;
$("#restart").onclick = () => {
  clearConversation();
  $("#question").focus();
};
$("#add").onsubmit = reporting(submitText);
$("#sample").onclick = reporting(addSamples);
$("#files").onchange = reporting(addChosenFiles);
$("#error button").onclick = () => showBanner("");
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) stop();
};
document.ondragover = (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  document.body.classList.remove("dropping");
  if (hasFiles(event)) reporting(addDroppedFiles)(event);
};

// Whatever is scrolled into view must stop above the form, which stays at the bottom of the window.
new ResizeObserver(() => {
  document.documentElement.style.setProperty("--form-height", `${$("#ask").offsetHeight}px`);
}).observe($("#ask"));

start();
showTuning();
