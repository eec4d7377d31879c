// One attempt to answer a message. It goes on when the user looks at another conversation.

import { chat, fitsContext } from "./api.js";
import { newId } from "./conversation.js";
import { buildRequest } from "./request.js";

const SAVE_INTERVAL = 500; // milliseconds

export class Attempt {
  #conversation;
  #question;
  #answer;
  #id;
  #controller = new AbortController();
  #sent = performance.now();
  #first = null; // the time and token count of the first chunk that had tokens
  #frame = 0;
  #timer = 0;

  /** With `retried`, that turn stays as it is until there is something to show in its place. */
  constructor(conversation, settings, question, retried = null) {
    const path = conversation.path;
    const before = path.slice(0, path.findIndex((turn) => turn.id === question.parent) + 1);
    const history = settings.mode === "instruct" ? [] : before.filter((turn) => !turn.leftOut).map((turn) => turn.id);
    // A turn that ended with nothing is reused. One that has not ended may be another tab's.
    const isSpent = retried?.answer.finish && !retried.answer.text && !retried.answer.reasoning;
    this.#conversation = conversation;
    this.#question = { ...question, time: isSpent ? question.time : Date.now() };
    this.#answer = { text: "", reasoning: "", finish: null, settings, history };
    this.#id = isSpent ? retried.id : newId();
    this.turnId = retried?.id ?? this.#id; // the turn that shows its progress
  }

  get model() {
    return this.#answer.settings.model;
  }

  /** Whether an earlier answer still stands in for this one. */
  get isRetrying() {
    return this.turnId !== this.#id;
  }

  /** Resolves to the answer's text. `changes` are saved together with the message. */
  async run(changes = {}) {
    const [conversation, { signal }] = [this.#conversation, this.#controller];
    const { settings, history } = this.#answer;
    const request = buildRequest(settings, history.map((id) => conversation.turn(id)), this.#question);
    conversation.attempt = this;
    conversation.set({ ...changes, [`problem:${this.turnId}`]: null, ...(!this.isRetrying && this.#newTurn()) });
    let problem = null;
    try {
      for await (const chunk of chat(request, signal)) this.#take(chunk);
      this.#answer.finish ??= "stop";
    } catch (error) {
      this.#answer.finish ??= signal.aborted ? "stopped" : "error";
      if (!signal.aborted) problem = await this.#explain(error);
    }
    cancelAnimationFrame(this.#frame);
    conversation.attempt = null;
    this.#end(problem);
    return this.#answer.text;
  }

  stop() {
    this.#controller.abort();
  }

  save(changes = {}) {
    clearTimeout(this.#timer);
    this.#timer = 0;
    this.#conversation.set({ ...changes, ...this.#progress() });
  }

  #progress() {
    return this.isRetrying ? {} : { [`answer:${this.#id}`]: this.#answer };
  }

  #newTurn() {
    const [id, question] = [this.#id, this.#question];
    return { [`question:${id}`]: question, [`choice:${question.parent}`]: id, [`leftOut:${id}`]: false, ...this.#progress() };
  }

  #take({ choices: [choice], usage }) {
    const answer = this.#answer;
    answer.text += choice?.delta.content ?? "";
    answer.reasoning += choice?.delta.reasoning_content ?? "";
    answer.finish = choice?.finish_reason ?? answer.finish;
    if (usage?.completion_tokens > (answer.tokens ?? 0)) {
      const [time, tokens] = [performance.now(), usage.completion_tokens];
      const first = (this.#first ??= { time, tokens });
      // Any less than 50 ms is the network's timing.
      const speed = time - first.time > 50 ? ((tokens - first.tokens) * 1000) / (time - first.time) : null;
      Object.assign(answer, { tokens, speed, firstIn: (first.time - this.#sent) / 1000 });
    }
    if (this.isRetrying && (answer.text + answer.reasoning).trim()) {
      this.turnId = this.#id;
      this.#conversation.set(this.#newTurn());
    }
    this.#timer ||= setTimeout(() => this.save(), SAVE_INTERVAL);
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      this.#conversation.show(this.#progress());
    });
  }

  #end(problem) {
    const id = this.turnId;
    const leftOut = problem?.kind === "refused" && { [`leftOut:${id}`]: true };
    if (!this.isRetrying) return this.save({ [`problem:${id}`]: problem, ...leftOut });
    const message = `The retry failed, so this answer stays. ${problem?.message ?? "The model gave no text."}`;
    this.save({ [`problem:${id}`]: this.#controller.signal.aborted ? null : { ...problem, message } });
  }

  /** Its `kind` is "full" if earlier turns are to blame, and "refused" if this message would fail every later request. */
  async #explain({ message, status, code }) {
    const [{ settings, history }, { text, pictures }] = [this.#answer, this.#question];
    if (code !== "context_length_exceeded") {
      return { message, kind: status === 413 || (status === 400 && pictures.length) ? "refused" : null };
    }
    if (history.length && (await fitsContext(buildRequest(settings, [], this.#question), this.#controller.signal))) {
      return { message: `This conversation has filled the context of ${settings.model}.`, kind: "full" };
    }
    if (!pictures.length && settings.system.length > text.length) {
      return { message: `The system prompt leaves no room in the context of ${settings.model}. Shorten it in Settings.` };
    }
    return { message, kind: "refused" };
  }
}
