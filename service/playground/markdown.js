// Turns Markdown's blocks into DOM nodes. HTML in it stays text.
//
// A line is {text, at}, where `at` is its place in the whole. `write(text, at)` makes the nodes for a run of plain text.

import { renderInline } from "./markdown-inline.js";
import { element } from "./page.js";

const FENCE = /^\s*(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}#{1,6}\s+/;
const RULE = /^ {0,3}([-*_])( *\1){2,}\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const CELL = /(?:\\.|[^|])+/g;
const DEEPEST = 8; // lists and quotations within each other

export function renderMarkdown(text, write) {
  const lines = [];
  let at = 0;
  for (const line of text.split("\n")) {
    lines.push({ text: line, at });
    at += line.length + 1;
  }
  return blocks(lines, write, 0);
}

// Each of the functions for a block takes its lines off the front of `lines`.
function blocks(lines, write, depth) {
  const nodes = [];
  const mayNest = depth < DEEPEST;
  while (lines.length) {
    const { text } = lines[0];
    if (!text.trim()) lines.shift();
    else if (FENCE.test(text)) nodes.push(code(lines, write));
    else if (HEADING.test(text)) nodes.push(heading(lines, write));
    else if (RULE.test(text)) nodes.push(rule(lines));
    else if (mayNest && QUOTE.test(text)) nodes.push(quotation(lines, write, depth));
    else if (mayNest && ITEM.test(text)) nodes.push(list(lines, write, depth));
    else if (startsTable(lines)) nodes.push(table(lines, write));
    else nodes.push(paragraph(lines, write));
  }
  return nodes;
}

function without(line, count) {
  return { text: line.text.slice(count), at: line.at + count };
}

function afterMark(line, mark) {
  return without(line, line.text.match(mark)[0].length);
}

function indentOf(line) {
  return line.text.length - line.text.trimStart().length;
}

function startsTable(lines) {
  return lines.length > 1 && lines[0].text.includes("|") && TABLE_RULE.test(lines[1].text);
}

function endsParagraph(lines) {
  const { text } = lines[0];
  return !text.trim() || startsTable(lines) || [FENCE, HEADING, RULE, QUOTE, ITEM].some((mark) => mark.test(text));
}

function paragraph(lines, write) {
  const node = element("p", {}, ...renderInline(lines.shift(), write));
  while (lines.length && !endsParagraph(lines)) {
    node.append(element("br"), ...renderInline(lines.shift(), write));
  }
  return node;
}

function code(lines, write) {
  const fence = lines.shift().text.match(FENCE)[1];
  const node = element("code");
  while (lines.length) {
    const line = lines.shift();
    if (line.text.trim().startsWith(fence)) break;
    node.append(...write(line.text, line.at), "\n");
  }
  return element("pre", {}, node);
}

// All stand below the question, which is an h2.
function heading(lines, write) {
  return element("h3", {}, ...renderInline(afterMark(lines.shift(), HEADING), write));
}

function rule(lines) {
  lines.shift();
  return element("hr");
}

function quotation(lines, write, depth) {
  const inner = [];
  while (lines.length && QUOTE.test(lines[0].text)) {
    inner.push(afterMark(lines.shift(), QUOTE));
  }
  return element("blockquote", {}, ...blocks(inner, write, depth + 1));
}

function list(lines, write, depth) {
  const number = lines[0].text.match(ITEM)[2];
  const node = number ? element("ol", { start: Number(number) }) : element("ul");
  while (lines.length) {
    const mark = lines[0].text.match(ITEM);
    if (!mark || Boolean(mark[2]) !== Boolean(number)) break;
    node.append(element("li", {}, ...blocks(itemLines(lines, mark), write, depth + 1)));
  }
  return node;
}

// An item goes on for as long as its lines are blank, or indented beyond its mark.
function itemLines(lines, [mark, indent]) {
  const inner = [without(lines.shift(), mark.length)];
  while (lines.length && (!lines[0].text.trim() || indentOf(lines[0]) > indent.length)) {
    const line = lines.shift();
    inner.push(without(line, Math.min(indentOf(line), mark.length)));
  }
  return inner;
}

function table(lines, write) {
  const node = element("table", {}, row(lines.shift(), "th", write));
  lines.shift();
  while (lines.length && lines[0].text.includes("|")) {
    node.append(row(lines.shift(), "td", write));
  }
  return node;
}

function row(line, tag, write) {
  const { text, at } = without(line, indentOf(line));
  const node = element("tr");
  for (const cell of text.trimEnd().matchAll(CELL)) {
    node.append(element(tag, {}, ...renderInline({ text: cell[0], at: at + cell.index }, write)));
  }
  return node;
}
