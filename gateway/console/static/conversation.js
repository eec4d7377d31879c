// A conversation, and the list of them. Every change is saved as it is made.
//
// Its turns form a tree. Retry and Edit add a version beside a turn, so neither replaces anything, and nor do two
// tabs that send at once. The fields are:
//
//   title, summary    the name that the user gave it; the label and time that the list needs
//   defaults          the settings that it began with
//   setting:NAME      one that was changed since
//   draft, pictures   the message being written
//   question:TURN     {parent, time, text, pictures}
//   answer:TURN       {text, reasoning, finish, tokens, speed, firstIn, settings, history}
//   problem:TURN      {message, kind}, of the last attempt to answer it
//   leftOut:TURN      whether later requests go without it
//   edit:TURN         its new text, while it is being edited
//   choice:TURN       which version follows it

import { erase, onOtherTab, readConversation, readField, write } from "./storage.js";

const ROOT = "root"; // the parent of a first turn
const LABEL_LENGTH = 80;

const conversations = new Map();
const listeners = [];

/** Not `randomUUID`, which plain HTTP lacks. */
export const newId = () => crypto.getRandomValues(new Uint32Array(3)).reduce((id, each) => id + each.toString(36), "");

/** `listener` gets a conversation that has changed, here or in another tab, and the names of the fields. */
export const onChange = (listener) => listeners.push(listener);

export class Conversation {
  attempt = null; // the answer that this tab is getting
  deleted = false;
  #fields = new Map();
  #unsaved = new Set(); // the fields whose last write failed
  #loading = null;

  static withId(id) {
    if (!conversations.has(id)) conversations.set(id, Object.assign(new Conversation(), { id }));
    return conversations.get(id);
  }

  /** Where the browser forbids storage there is nothing to read, and the first write says so. */
  load() {
    this.#loading ??= readConversation(this.id).then((records) => this.fill(records), () => {});
    return this.#loading;
  }

  /** Take stored records, except where a newer value is here already. */
  fill(records) {
    for (const { name, value } of records) if (!this.#fields.has(name)) this.#fields.set(name, value);
  }

  get(name) {
    return this.#fields.get(name);
  }

  /** Change fields in this tab alone. */
  show(changes) {
    for (const [name, value] of Object.entries(changes)) this.#fields.set(name, value);
    this.notify(Object.keys(changes));
  }

  /** Change fields and save them, with any that could not be saved before. */
  set(changes) {
    if (this.deleted) return;
    const names = Object.keys(changes);
    for (const name of names) this.#fields.set(name, changes[name]);
    if (names.some((name) => /^(draft|pictures|question|setting)/.test(name))) {
      this.#fields.set("summary", { label: this.#label(), time: Date.now() });
      names.push("summary", "defaults");
    }
    const due = [...names, ...this.#unsaved];
    const settle = (mark) => {
      due.forEach(mark);
      this.notify([]);
    };
    write(this.id, Object.fromEntries(due.map((name) => [name, this.get(name)]))).then(
      () => this.#unsaved.size && settle((name) => this.#unsaved.delete(name)),
      () => settle((name) => this.#unsaved.add(name)),
    );
    this.notify(names);
  }

  notify(names = []) {
    for (const listener of listeners) listener(this, names);
  }

  /** Drop it from this tab alone. It stays marked, so that a read that is under way can't bring it back. */
  discard() {
    this.deleted = true;
    this.attempt?.stop();
    this.notify(["summary"]);
  }

  async delete() {
    this.discard();
    await erase(this.id).catch(() => {}); // with no storage, it was never saved
  }

  get unsaved() {
    return this.#unsaved.size > 0;
  }

  /** Empty until something is typed in it. */
  get title() {
    return this.get("title")?.trim() || (this.get("summary")?.label ?? "");
  }

  get settings() {
    return { ...this.get("defaults"), ...Object.fromEntries(this.#named("setting:")) };
  }

  turn(id) {
    const [question, answer, problem, leftOut, edit] = ["question", "answer", "problem", "leftOut", "edit"].map(
      (name) => this.get(`${name}:${id}`),
    );
    return { id, question, answer, problem, leftOut: Boolean(leftOut), edit: edit ?? null };
  }

  /** Every version of every turn, oldest first. */
  get turns() {
    const oldestFirst = ([a, first], [b, second]) => first.time - second.time || a.localeCompare(b);
    return this.#named("question:").sort(oldestFirst).map(([id]) => this.turn(id));
  }

  /** The turns that are shown, each with the ids of its `versions`. */
  get path() {
    const children = new Map();
    for (const { id, question } of this.turns) children.set(question.parent, [...(children.get(question.parent) ?? []), id]);
    const path = [];
    for (let id = ROOT; children.has(id); ) {
      const [versions, choice] = [children.get(id), this.get(`choice:${id}`)];
      id = versions.includes(choice) ? choice : versions.at(-1);
      path.push({ ...this.turn(id), versions });
    }
    return path;
  }

  get lastId() {
    return this.path.at(-1)?.id ?? ROOT;
  }

  #named(prefix) {
    const found = [...this.#fields].filter(([name]) => name.startsWith(prefix));
    return found.map(([name, value]) => [name.slice(prefix.length), value]);
  }

  #label() {
    const { text, pictures } = this.path[0]?.question ?? { text: this.get("draft"), pictures: this.get("pictures") };
    const label = text?.trim() || (pictures?.length ? "A picture" : (this.get("setting:system") ?? "").trim());
    return [...label.slice(0, 4 * LABEL_LENGTH).replace(/\s+/g, " ")].slice(0, LABEL_LENGTH).join("");
  }
}

/** All that this tab knows of, listed or not. */
export const known = () => [...conversations.values()].filter((each) => !each.deleted);

/** Those with something in them, newest first. */
export async function listed() {
  const records = await Promise.all(["summary", "title"].map(readField)).catch(() => []);
  for (const record of records.flat()) Conversation.withId(record.id).fill([record]);
  const time = (conversation) => conversation.get("summary")?.time;
  return known().filter((each) => each.title && time(each)).sort((a, b) => time(b) - time(a));
}

onOtherTab((id, changes) => (changes ? Conversation.withId(id).show(changes) : Conversation.withId(id).discard()));
