// Words how a prompt was computed, from an answer's last chunk.

// The server's work on this prompt alone. It leaves out the search, and all waiting for other requests.
export function secondsOf({ blend }) {
  const { load, probe, blend: layers } = blend.timings_ms;
  return (load + probe + layers) / 1000;
}

export function usedPrefixCache({ blend }) {
  return blend.segments.some(({ source }) => source === "prefix");
}

export function timeOf(last) {
  const time = `${secondsOf(last).toFixed(2)} s`;
  if (usedPrefixCache(last)) return `Prefilled from the cache in ${time}`;
  if (last.blend.mode === "blend") return `Blended in ${time}`;
  return `Full prefill in ${time}`;
}

export function workOf({ usage }) {
  const all = usage.prompt_tokens;
  const computed = all - usage.prompt_tokens_details.cached_tokens;
  return `${computed.toLocaleString()} of ${all.toLocaleString()} tokens computed.`;
}
