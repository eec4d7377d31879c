// Markdown within a line: code, emphasis and links. HTML has no meaning here, and stays text.

import { h } from "./dom.js";

// Every repeat is bounded, so that a model stuck on one character can't make matching quadratic.
const SPANS = new RegExp(
  [
    /\\(?<escaped>[\\`*_{}#+.!|~<>-])/,
    /(?<!`)(?<ticks>`{1,4})(?!`)(?<code>.{1,500}?)(?<!`)\k<ticks>(?!`)/,
    /(?<image>!)?\[(?<label>[^[\]\n]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/,
    /(?<bare>\bhttps?:\/\/[^\s<>()"`]{0,2000}[^\s<>()"`'.,:;!?*_\]])/,
    /\*\*\*(?<both>[^\s*](?:.{0,500}?[^\s*])??)\*\*\*/,
    /\*\*(?<strong>[^\s*](?:.{0,500}?\S)??)\*\*(?!\*)/,
    /~~(?<del>[^\s~](?:.{0,500}?\S)??)~~/,
    // Not inside a word, where these are a product or a name: 2*3*4, snake_case_name.
    /(?<![\p{L}\p{N}*_])(?<mark>[*_])(?<em>[^\s*_](?:.{0,500}?[^\s*_])??)\k<mark>(?![\p{L}\p{N}*_])/u,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gu",
);
const MAX_DEPTH = 4;

/** A list of strings and nodes. */
export function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(SPANS)) {
    parts.push(text.slice(end, match.index), span(match.groups, depth + 1) ?? match[0]);
    end = match.index + match[0].length;
  }
  return [...parts, text.slice(end)];
}

function span({ escaped, code, image, label, target, bare, both, strong, del, em }, depth) {
  if (escaped) return escaped;
  if (code) return h("code", {}, code);
  if (bare) return link(bare, bare);
  // An image is only linked: loading it would let a prompt send the conversation to any host.
  if (target) return link(target, image ? `Image: ${label || target}` : inline(label || target, depth));
  if (both) return h("strong", {}, h("em", {}, inline(both, depth)));
  return h(strong ? "strong" : del ? "del" : "em", {}, inline(strong ?? del ?? em, depth));
}

function link(target, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return null;
  const node = h("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, label);
  for (const inner of node.querySelectorAll("a")) inner.replaceWith(...inner.childNodes); // a label that is a URL
  return node;
}
