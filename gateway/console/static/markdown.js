// The Markdown that models write, as DOM nodes. Text that is cut off mid-stream renders as far as it goes.

import { copyButton, h } from "./dom.js";
import { inline } from "./inline.js";

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(.*)/s;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/s;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const MAX_DEPTH = 12;

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [h("p", {}, lines.join("\n"))];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at += 1;
      continue;
    }
    const [node, next] = (readerAt(lines, at) ?? paragraph)(lines, at, depth + 1);
    nodes.push(node);
    at = next;
  }
  return nodes;
}

// A reader takes the lines and where its block starts, and gives the block's node and where the next one starts.
function readerAt(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [h("hr"), at + 1];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && isTableRule(lines[at + 1] ?? "", cells(line).length)) return table;
  return null;
}

/** The first line from `at` on that doesn't belong. */
function until(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at += 1;
  return at;
}

const indent = (line) => line.length - line.trimStart().length;
const dedent = (line, width) => line.slice(Math.min(width, indent(line)));

function paragraph(lines, at) {
  const end = until(lines, at + 1, (line, index) => line.trim() && !readerAt(lines, index));
  return [h("p", {}, inline(lines.slice(at, end).join("\n"))), end];
}

function heading(lines, at) {
  const [, marks, text] = lines[at].match(HEADING);
  return [h(`h${Math.min(marks.length + 2, 6)}`, {}, inline(text)), at + 1]; // below the page's own headings
}

function code(lines, at) {
  const [, spaces, fence, language] = lines[at].match(FENCE);
  const closes = (line) => line.startsWith(fence) && /^(`+|~+)$/.test(line);
  const end = until(lines, at + 1, (line) => !closes(line.trim()));
  const text = lines.slice(at + 1, end).map((line) => dedent(line, spaces.length)).join("\n");
  const bar = h("div", {}, h("span", {}, language), copyButton("Copy code", () => text));
  return [h("div", { class: "code" }, bar, h("pre", {}, h("code", {}, text))), end + 1];
}

function quote(lines, at, depth) {
  const end = until(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [h("blockquote", {}, blocks(inner, depth)), end];
}

function list(lines, at, depth) {
  const start = lines[at].match(ITEM)[2];
  const items = [];
  for (let item; (item = lines[at]?.match(ITEM)) && !item[2] === !start && !RULE.test(lines[at]); ) {
    const [marker, spaces] = item;
    const end = until(lines, at + 1, (line) => !line.trim() || indent(line) > spaces.length + 1);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, marker.length));
    items.push(h("li", {}, blocks([lines[at].slice(marker.length), ...rest], depth)));
    at = end;
  }
  return [h(start ? "ol" : "ul", { start }, items), at];
}

const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());

function isTableRule(line, width) {
  const parts = cells(line);
  return line.includes("|") && parts.length === width && parts.every((cell) => /^:?-+:?$/.test(cell));
}

function table(lines, at) {
  const sides = cells(lines[at + 1]).map((rule) => (!rule.endsWith(":") ? "" : rule[0] === ":" ? "center" : "right"));
  const row = (line, tag) => h("tr", {}, cells(line).map((cell, index) => h(tag, { class: sides[index] }, inline(cell))));
  const end = until(lines, at + 2, (line) => line.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row(line, "td"));
  return [h("table", {}, h("thead", {}, row(lines[at], "th")), h("tbody", {}, body)), end];
}
