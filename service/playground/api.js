// Calls the server, and words what can go wrong on the way.

export const DOWN = "The server cannot be reached. Check that it is running, and try again.";

// What the page shows belongs to these, whatever is being typed in their fields.
export const session = { key: "", collection: "default" };

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

const unlessAborted = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Refusal(message);
};

export async function call(path, { method = "GET", body, signal } = {}) {
  const { key } = session;
  if (/[^ -~]/.test(key)) throw new Refusal("That API key was refused: a key is plain ASCII.", 401);
  const isForm = body instanceof FormData;
  const headers = { ...(key && { Authorization: `Bearer ${key}` }), ...(!isForm && { "Content-Type": "application/json" }) };
  const sent = { method, headers, signal, body: isForm ? body : JSON.stringify(body) };
  const response = await fetch(path, sent).catch(unlessAborted(DOWN));
  if (response.status === 401) {
    throw new Refusal(key ? "That API key was refused." : "This server needs an API key.", 401);
  }
  if (!response.ok) {
    const told = await response.json().catch(() => null); // a proxy's page is no JSON
    throw new Refusal(told?.error?.message ?? `${DOWN} (${response.status})`, response.status);
  }
  return response;
}

export const get = async (path) => (await call(path)).json();

export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let held = "";
  for (;;) {
    const read = await reader.read().catch(unlessAborted(`The answer broke off. ${DOWN}`));
    if (read.done) throw new Refusal(`The answer broke off. ${DOWN}`);
    const events = (held + read.value).split("\n\n");
    held = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.message);
      yield chunk;
    }
  }
}
