// markdown-it, set up for what models write: CommonMark with tables, in which no text goes missing.

import MarkdownIt from "./markdown-it.esm.min.mjs";

const MAX_LEVEL = 24; // of quotes and lists; the library drops what lies deeper than its own limit of 100

// What CommonMark would take marks out of. Each repeat is bounded, so that matching is never quadratic.
const VERBATIM = new RegExp(
  [
    /\\\(.{1,500}?\\\)|\\\[.{1,500}?\\\]|\$\$.{1,500}?\$\$/, // LaTeX
    /(?<=[a-z\d])\*(?=[a-z\d])/, // 2*3*4
    /__[a-z]{1,30}__(?=\(|\.[a-z])/, // __init__.py
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "sy",
);

function verbatim(state, silent) {
  VERBATIM.lastIndex = state.pos;
  const [text] = (!silent && !state.linkLevel && VERBATIM.exec(state.src)) || [];
  if (!text || state.pos + text.length > state.posMax) return false;
  state.pending += text;
  state.pos += text.length;
  return true;
}

function tooDeep(state, line) {
  if (state.level < MAX_LEVEL) return false;
  state.push("text", "", 0).content = state.getLines(line, line + 1, state.blkIndent, true);
  state.line = line + 1;
  return true;
}

/** A link's definition is shown, since models list their sources so. A row keeps the cells that its header lacks. */
function keepUnused({ src, tokens, Token }) {
  const lines = src.split("\n");
  const inline = (content) => Object.assign(new Token("inline", "", 0), { content, children: [] });
  const within = (tag, content) => [new Token("open", tag, 1), content, new Token("close", tag, -1)];
  let [line, cells] = ["", 0];
  for (const token of tokens.splice(0)) {
    if (token.type === "tr_open") [line, cells] = [lines[token.map[0]], 0];
    if (token.type === "td_open") cells += 1;
    if (token.type === "tr_close" && cells) {
      const all = line.replace(/^[\s>]*\|?/, "").trimEnd().split(/(?<!\\)\|/);
      for (const cell of all.slice(cells)) if (cell) tokens.push(...within("td", inline(cell.trim())));
    }
    if (token.type !== "reference_definition") tokens.push(token);
    else tokens.push(...within("p", inline(`\\${lines.slice(...token.map).join("\n").replace(/^[^[]*/, "")}`)));
  }
}

// HTML has no meaning here, and nor have its entities. No link leads to this server or runs a script.
const parser = new MarkdownIt({ html: false, linkify: true }).disable(["entity", "strip_references"]);
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.inline.ruler.before("escape", "verbatim", verbatim);
parser.block.ruler.before("table", "too_deep", tooDeep);
parser.core.ruler.after("block", "keep_unused", keepUnused);

export const parse = (text) => parser.parse(text, {});
