// Turns the marks within a line of Markdown into DOM nodes.
//
// A document can make a model write anything. So an image, which would be fetched unasked, is only its caption,
// and a link is one only if it leads to the web or to an e-mail address.

import { element } from "./page.js";

const SAFE_PROTOCOLS = ["http:", "https:", "mailto:"];
const ADDRESS = /\((?<address>(?:[^\s()]|\([^\s()]*\))*)(?: +"[^"]*")?\)/.source;

// Of two marks that begin at the same place, the earlier in this list counts.
const MARKS = [
  { pattern: /\\(?<inner>[!-/:-@[-`{-~])/d, isLiteral: true },
  { pattern: /(?<!`)(`+)(?<inner>[^`].*?)(?<!`)\1(?!`)/d, tag: "code", isLiteral: true },
  { pattern: new RegExp(`!\\[(?<inner>[^[\\]]*)\\]${ADDRESS}`, "d") },
  { pattern: new RegExp(`\\[(?<inner>[^[\\]]+)\\]${ADDRESS}`, "d"), tag: "a" },
  { pattern: /\*\*(?<inner>\S(?:.*?\S)??\*?)\*\*/d, tag: "strong" },
  { pattern: /(?<![\p{L}\p{N}*])\*(?<inner>[^\s*](?:[^*]*[^\s*])?)\*/du, tag: "em" },
  { pattern: /(?<![\p{L}\p{N}_])_(?<inner>[^\s_](?:[^_]*[^\s_])?)_(?![\p{L}\p{N}_])/du, tag: "em" },
  { pattern: /~~(?<inner>\S(?:.*?\S)??)~~/d, tag: "del" },
];

export function renderInline({ text, at }, write) {
  const nodes = [];
  let done = 0;
  for (;;) {
    const rest = text.slice(done);
    const first = firstMark(rest);
    if (!first) return [...nodes, ...write(rest, at + done)];
    nodes.push(...write(rest.slice(0, first.match.index), at + done));
    nodes.push(...marked(first, at + done, write));
    done += first.match.index + first.match[0].length;
  }
}

function firstMark(text) {
  let first = null;
  for (const mark of MARKS) {
    const match = text.match(mark.pattern);
    if (match && (!first || match.index < first.match.index)) first = { mark, match };
  }
  return first;
}

function marked({ mark, match }, at, write) {
  const inner = { text: match.groups.inner, at: at + match.indices.groups.inner[0] };
  const children = mark.isLiteral ? write(inner.text, inner.at) : renderInline(inner, write);
  if (mark.tag === "a") return link(match.groups.address, children);
  if (mark.tag) return [element(mark.tag, {}, ...children)];
  return children;
}

function link(address, children) {
  if (!URL.canParse(address)) return children;
  const { protocol, href } = new URL(address);
  if (!SAFE_PROTOCOLS.includes(protocol)) return children;
  return [element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...children)];
}
