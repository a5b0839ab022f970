// Adds texts and files. `place` is the key and the collection that were shown when the user gave them.

import { Refusal, call, get, getDocument, getDocuments } from "./api.js";
import { refreshList } from "./documents.js";
import { $, element } from "./page.js";
import { Queue } from "./queue.js";

const WITH_ROWS = /\.(csv|tsv|tab|json|jsonl|ndjson)$/i;
const LONGEST_PAGE = 1000;
const JOB_POLL_MS = 300;
// A file is looked for only once those before it are stored, since one of them may have its name.
const uploads = new Queue();

export function addTexts(documents, place) {
  const body = { collection: place.collection, documents, wait: false };
  return showingProgress("Storing …", async (line) => {
    const response = await call("v1/documents", { method: "POST", body, key: place.key });
    await follow(await response.json(), place, line);
  });
}

// Each file has a call of its own, so that one which cannot be read keeps out no other.
export async function addFiles(files, place) {
  $("#warnings").replaceChildren();
  const results = await Promise.allSettled(files.map((file) => addFile(file, place)));
  const failures = results.filter(({ status }) => status === "rejected").map(({ reason }) => reason);
  if (!failures.length) return;
  const messages = new Set(failures.map(({ message }) => message));
  throw new Refusal([...messages].join(" "), failures[0].status);
}

function addFile(file, place) {
  return showingProgress(`Reading ${file.name} …`, async (line) => {
    const job = await uploads.add(() => upload(file, place));
    if (!job) return;
    for (const warning of job.warnings) $("#warnings").append(`${warning} `);
    await follow(job, place, line);
  });
}

// Returns the job for the file's KV, or null if the user keeps the stored file.
async function upload(file, place) {
  if (await isStored(file.name, place)) {
    if (!confirm(`Replace "${file.name}" in the collection "${place.collection}" with this file?`)) return null;
  }
  const body = new FormData();
  body.append("collection", place.collection);
  body.append("wait", "false");
  body.append("file", file);
  try {
    const response = await call("v1/documents/upload", { method: "POST", body, key: place.key });
    return await response.json();
  } catch (error) {
    if (error.status === 413) error.message = `${file.name}: ${error.message}`;
    throw error;
  }
}

// A table's rows have ids of their own, and the file's name as their source.
async function isStored(name, place) {
  if (await getDocument(name, place)) return true;
  if (!WITH_ROWS.test(name)) return false;
  let page = { data: [], has_more: true };
  while (page.has_more) {
    page = await getDocuments(page.data.at(-1), LONGEST_PAGE, place);
    if (page.data.some(({ source }) => source === name)) return true;
  }
  return false;
}

async function follow(job, place, line) {
  while (["queued", "running"].includes(job.status)) {
    line.textContent = `Precomputing … ${job.completed} of ${job.total} done`;
    await new Promise((resolve) => setTimeout(resolve, JOB_POLL_MS));
    job = await get(`v1/jobs/${job.id}`, place.key);
  }
  if (job.errors.length) throw new Refusal(job.errors.map(({ id, message }) => `${id}: ${message}`).join(" "));
}

async function showingProgress(text, work) {
  const line = element("p", {}, text);
  $("#progress").append(line);
  try {
    await work(line);
    await refreshList();
  } finally {
    line.remove();
  }
}
