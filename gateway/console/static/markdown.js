// Markdown as DOM nodes. They are built from the parser's tokens, never from HTML, so text can't become markup.

import { copyButton, h } from "./dom.js";
import { parse } from "./parser.js";

const MAX_DEPTH = 64; // of elements; emphasis can nest without end

export const markdown = (text) => [...build(parse(text), h("div")).childNodes];

function build(tokens, root) {
  const open = [root];
  for (const token of tokens) {
    const parent = open[Math.min(open.length - 1, MAX_DEPTH)];
    if (token.nesting > 0) open.push(parent.appendChild(element(token, parent)));
    else if (token.nesting < 0) open.pop();
    else if (token.type === "inline") build(token.children, parent);
    else parent.append(leaf(token, parent));
  }
  root.normalize();
  return root;
}

function element(token, parent) {
  if (token.type === "link_open") return link(token.attrGet("href"), token.attrGet("title"), parent);
  if (token.type === "heading_open") return h(`h${Math.min(Number(token.tag[1]) + 2, 6)}`); // below the page's own
  const side = token.attrGet("style")?.replace("text-align:", "");
  return h(token.tag, { class: side, start: token.attrGet("start") ?? undefined });
}

function leaf(token, parent) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token.info.trim(), token.content.replace(/\n$/, ""));
    case "code_inline":
      return h("code", {}, token.content);
    case "image": {
      // It is only linked: loading it would let a prompt send the conversation to any host.
      const node = link(token.attrGet("src"), token.attrGet("title"), parent);
      node.append(`Image: ${token.content || token.attrGet("src")}`);
      return node;
    }
    case "hr":
      return h("hr");
    case "softbreak":
    case "hardbreak":
      return "\n";
    default:
      return token.content;
  }
}

function link(href, title, parent) {
  if (!href || parent.closest("a")) return h("span");
  return h("a", { href, title: title ? `${title}\n${href}` : href, target: "_blank", rel: "noopener noreferrer" });
}

function codeBlock(language, text) {
  const copy = copyButton("Copy code", (button) => button.closest(".code").querySelector("code").textContent);
  return h("div", { class: "code" }, h("div", {}, h("span", {}, language), copy), h("pre", {}, h("code", {}, text)));
}
