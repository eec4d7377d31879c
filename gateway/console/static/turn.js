// One message from the user, and the answer to it.

import { asCurl, chat } from "./api.js";
import { copyButton, h, patch } from "./dom.js";
import { count, duration, rate } from "./format.js";
import { markdown } from "./markdown.js";

const ENDINGS = { length: "Reached the token limit", stopped: "Stopped" };

export class Turn {
  text = "";
  error = null;
  #request;
  #reasoning = "";
  #finish = null;
  #sent = performance.now();
  #first = null; // the time and token count of the first chunk that had tokens
  #last = null;
  #frame = 0;

  #thoughts = h("div", { class: "prose" });
  #folded = h("details", { class: "reasoning", hidden: "" }, h("summary", {}, "Reasoning"), this.#thoughts);
  #drawnReasoning = "";
  #answer = h("div", { class: "prose answer" });
  #problem = h("p", { class: "error", role: "alert", hidden: "" });
  #figures = h("span", { class: "figures" });

  constructor(prompt, request, onRetry) {
    this.prompt = prompt;
    this.#request = request;
    this.#folded.ontoggle = () => this.#drawReasoning();
    const actions = [
      copyButton("Copy", () => this.text),
      copyButton("Copy as curl", () => asCurl(request)),
      h("button", { class: "quiet retry", onclick: onRetry }, "Retry"),
    ];
    const footer = h("footer", {}, this.#figures, h("span", { class: "actions" }, actions));
    const parts = [h("p", { class: "question" }, prompt), this.#folded, this.#answer, this.#problem, footer];
    this.node = h("article", { class: "turn", "aria-busy": "true" }, parts);
  }

  async run(signal) {
    try {
      for await (const chunk of chat(this.#request, signal)) {
        this.#take(chunk);
        this.#frame ||= requestAnimationFrame(() => this.#draw());
      }
    } catch (error) {
      if (signal.aborted) this.#finish = "stopped";
      else this.error = error;
    }
    cancelAnimationFrame(this.#frame);
    this.node.ariaBusy = false;
    this.#draw();
  }

  #take({ choices: [choice], usage }) {
    this.text += choice?.delta.content ?? "";
    this.#reasoning += choice?.delta.reasoning_content ?? "";
    this.#finish = choice?.finish_reason ?? this.#finish;
    if (usage?.completion_tokens > (this.#last?.tokens ?? 0)) {
      this.#last = { time: performance.now(), tokens: usage.completion_tokens };
      this.#first ??= this.#last;
    }
  }

  #draw() {
    this.#frame = 0;
    this.#folded.hidden = !this.#reasoning.trim();
    this.#drawReasoning();
    patch(this.#answer, markdown(this.text));
    this.#problem.hidden = !this.error;
    this.#problem.textContent = this.error?.message ?? "";
    this.#figures.textContent = [ENDINGS[this.#finish], ...this.#speed()].filter(Boolean).join(" · ");
  }

  /** Only when it is seen and has grown: it can be far longer than the answer, and take several frames to parse. */
  #drawReasoning() {
    if (!this.#folded.open || this.#drawnReasoning === this.#reasoning) return;
    this.#drawnReasoning = this.#reasoning;
    patch(this.#thoughts, markdown(this.#reasoning));
  }

  #speed() {
    const [first, last] = [this.#first, this.#last];
    if (!first) return [];
    const seconds = (last.time - first.time) / 1000;
    return [
      count(last.tokens, "token"),
      seconds > 0.05 && `${rate((last.tokens - first.tokens) / seconds)} tokens/s`, // any less is the network's timing
      `first in ${duration((first.time - this.#sent) / 1000)}`,
    ];
  }
}
