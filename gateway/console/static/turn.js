// One place in the conversation: a message and its answer, in whichever version is chosen.

import { asCurl } from "./api.js";
import { $, button, copyButton, h, isEnter, patch, setText, setValue } from "./dom.js";
import { count, duration, rate } from "./format.js";
import { markdown } from "./markdown.js";
import { buildRequest } from "./request.js";

/** Markdown that is parsed again only when it has changed. */
function prose(className) {
  const node = h("div", { class: className });
  let drawn = "";
  const draw = (text) => text !== drawn && patch(node, markdown((drawn = text)));
  return { node, draw };
}

function figures({ finish, tokens, speed, firstIn, settings }, busy) {
  const filled = tokens < Number(settings.max_tokens || Infinity);
  const endings = { stopped: "Stopped", length: filled ? "The context is full" : "Reached the token limit" };
  const ending = finish || busy ? endings[finish] : "Unfinished";
  const measures = tokens ? [count(tokens, "token"), speed && `${rate(speed)} tokens/s`, `first in ${duration(firstIn)}`] : [];
  return [ending, ...measures].filter(Boolean).join(" · ");
}

export class TurnView {
  #conversation;
  #turn;
  #pictured = null;
  #thoughts = prose("prose");
  #answer = prose("prose answer");
  #parts;

  /** Each of `actions` takes the turn: `retry`, `resend` once it is edited, `makeRoom` and `moveOn`. */
  constructor(conversation, actions) {
    this.#conversation = conversation;
    const act = (label, name) => button(label, () => actions[name](this.#turn));
    const parts = (this.#parts = {
      pictures: h("div", { class: "pictures" }),
      question: h("p", { class: "question" }),
      text: h("textarea", { "aria-label": "Edited text", rows: 3, oninput: () => this.#set("edit", parts.text.value) }),
      resend: act("Save and send", "resend"),
      edit: button("Edit", () => this.#edit(this.#turn.question.text)),
      leaveOut: button("", () => this.#set("leftOut", !this.#turn.leftOut)),
      omitted: h("span", {}, "Left out of later requests"),
      folded: h("details", { class: "reasoning" }, h("summary", {}, "Reasoning"), this.#thoughts.node),
      waiting: h("p", { class: "waiting", role: "status" }),
      problem: h("p", { class: "error", role: "alert" }),
      remedies: h("div", { class: "remedies" }, act("Leave out the older half", "makeRoom"), act("Ask in a new chat", "moveOn")),
      previous: button("‹", () => this.#step(-1), { "aria-label": "Previous version" }),
      place: h("span"),
      next: button("›", () => this.#step(1), { "aria-label": "Next version" }),
      figures: h("span", { class: "figures" }),
      copy: copyButton("Copy", () => this.#turn.answer.text),
      retry: act("Retry", "retry"),
    });
    parts.editor = h("div", { class: "editor" }, parts.text, button("Cancel", () => this.#edit(null)), parts.resend);
    parts.tools = h("div", { class: "tools" }, parts.omitted, parts.leaveOut, parts.edit);
    parts.versions = h("span", { class: "versions" }, parts.previous, parts.place, parts.next);
    parts.folded.ontoggle = () => this.#drawReasoning();
    parts.text.onkeydown = (event) => {
      if (!isEnter(event)) return;
      event.preventDefault();
      actions.resend(this.#turn);
    };
    const buttons = h("span", { class: "actions" }, parts.copy, copyButton("Copy as curl", () => this.#curl()), parts.retry);
    this.node = h(
      "article",
      { class: "turn" },
      h("div", { class: "asked" }, parts.pictures, parts.question, parts.editor, parts.tools),
      [parts.folded, this.#answer.node, parts.waiting, parts.problem, parts.remedies],
      h("footer", {}, parts.versions, parts.figures, buttons),
    );
  }

  /** `delay` says what the conversation's attempt is waiting for, if anything. */
  draw(turn, isLast, delay) {
    this.#turn = turn;
    const [parts, { attempt }] = [this.#parts, this.#conversation];
    const { id, question, answer, problem, leftOut, edit, versions } = turn;
    const [busy, editing, at] = [attempt?.turnId === id, edit !== null, versions.indexOf(id)];
    const shown = {
      question: question.text && !editing,
      editor: editing,
      tools: !editing,
      omitted: leftOut,
      folded: answer.reasoning.trim(),
      problem,
      remedies: problem?.kind === "full" && isLast && !attempt,
      versions: versions.length > 1,
      copy: answer.text,
      retry: isLast && !attempt,
    };
    for (const [name, value] of Object.entries(shown)) parts[name].toggleAttribute("hidden", !value);
    this.node.ariaBusy = busy;
    this.node.classList.toggle("left-out", leftOut);
    parts.resend.disabled = Boolean(attempt);
    parts.previous.disabled = at === 0 || Boolean(attempt);
    parts.next.disabled = at === versions.length - 1 || Boolean(attempt);
    if (this.#pictured !== question.pictures) {
      this.#pictured = question.pictures;
      patch(parts.pictures, question.pictures.map((src) => h("img", { src, alt: "Your picture" })));
    }
    setValue(parts.text, edit ?? "");
    setText(parts.question, question.text);
    setText(parts.leaveOut, leftOut ? "Include" : "Leave out");
    setText(parts.waiting, busy ? delay || (attempt.isRetrying ? "Asking again. This answer is kept." : "") : "");
    setText(parts.problem, problem?.message ?? "");
    setText(parts.place, `${at + 1} of ${versions.length}`);
    setText(parts.figures, figures(answer, busy));
    this.#drawReasoning();
    this.#answer.draw(answer.text);
  }

  /** Only when it is seen: it can be far longer than the answer, and take several frames to parse. */
  #drawReasoning() {
    if (this.#parts.folded.open) this.#thoughts.draw(this.#turn.answer.reasoning);
  }

  #set(name, value) {
    this.#conversation.set({ [`${name}:${this.#turn.id}`]: value });
  }

  #edit(text) {
    this.#set("edit", text);
    (text === null ? $("#prompt") : this.#parts.text).focus();
  }

  #step(by) {
    const { id, question, versions } = this.#turn;
    this.#conversation.set({ [`choice:${question.parent}`]: versions[versions.indexOf(id) + by] });
  }

  #curl() {
    const { question, answer } = this.#turn;
    return asCurl(buildRequest(answer.settings, answer.history.map((id) => this.#conversation.turn(id)), question));
  }
}
