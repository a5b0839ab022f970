// Calls the server, and words what can go wrong on the way.

export const DOWN = "The server cannot be reached. Check that it is running, and try again.";
const BROKE_OFF = `The answer broke off. ${DOWN}`;

// What the page shows belongs to these, whatever is being typed in their fields.
export const session = { key: "", collection: "default" };

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

function unlessAborted(message) {
  return (error) => {
    throw error.name === "AbortError" ? error : new Refusal(message);
  };
}

export async function call(path, { method = "GET", body, signal, key = session.key } = {}) {
  if (/[^ -~]/.test(key)) throw new Refusal("That API key was refused: a key is plain ASCII.", 401);
  const request = { method, body, signal, headers: {} };
  if (key) request.headers.Authorization = `Bearer ${key}`;
  if (body && !(body instanceof FormData)) {
    request.headers["Content-Type"] = "application/json";
    request.body = JSON.stringify(body);
  }
  const response = await fetch(path, request).catch(unlessAborted(DOWN));
  if (response.status === 401) {
    throw new Refusal(key ? "That API key was refused." : "This server needs an API key.", 401);
  }
  if (!response.ok) {
    const told = await response.json().catch(() => null); // a proxy's page is no JSON
    throw new Refusal(told?.error?.message ?? `${DOWN} (${response.status})`, response.status);
  }
  return response;
}

export async function get(path, key = session.key) {
  const response = await call(path, { key });
  return response.json();
}

export function documentPath(id, collection) {
  return `v1/documents/${encodeURIComponent(id)}?${new URLSearchParams({ collection })}`;
}

// The document with its text, or null if none has this id.
export async function getDocument(id, { key, collection } = session) {
  try {
    return await get(documentPath(id, collection), key);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

// The page of the list that follows the document `last`.
export function getDocuments(last, limit, { key, collection } = session) {
  const query = new URLSearchParams({ collection, limit });
  if (last) query.set("after", last.id);
  return get(`v1/documents?${query}`, key);
}

// Streams an answer, and gives each delta to `onDelta`. Returns the last chunk, which has the account.
export async function chat(request, signal, onDelta) {
  const response = await call("v1/chat/completions", { method: "POST", body: { ...request, stream: true }, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let held = "";
  let last = null;
  for (;;) {
    const read = await reader.read().catch(unlessAborted(BROKE_OFF));
    if (read.done) throw new Refusal(BROKE_OFF);
    const events = (held + read.value).split("\n\n");
    held = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return last;
      if (!event.startsWith("data: ")) continue;
      last = JSON.parse(event.slice("data: ".length));
      if (last.error) throw new Refusal(last.error.message);
      onDelta(last.choices[0].delta);
    }
  }
}
