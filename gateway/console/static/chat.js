// The open conversation: sending, stopping, retrying and scrolling.

import { url } from "./api.js";
import { Attempt } from "./attempt.js";
import { Conversation, known, newId, onChange } from "./conversation.js";
import { $, isComposing, setText, stored } from "./dom.js";
import { readDraft, showDraft } from "./draft.js";
import { chatModels, delay } from "./health.js";
import { checkSettings, chosenModel, latestSettings, readSettings, setModels, showSettings } from "./settings.js";
import { TurnView } from "./turn.js";

const [prompt, scroller] = [$("#prompt"), $("#scroller")];
const thisTab = stored("sessionStorage", "conversation");
const views = [];
let current = null;
let fleet = { status: null, error: null };
let following = true; // until the user scrolls up to read

export const isOpen = (conversation) => conversation === current;

/** Show a conversation that has loaded. */
export function open(conversation) {
  current = conversation;
  thisTab.set({ id: current.id, defaults: current.get("defaults") });
  for (const view of views.splice(0)) view.node.remove();
  following = true;
  showSettings(current);
  showDraft(current);
  draw();
}

function openNew() {
  const conversation = Conversation.withId(newId());
  conversation.show({ defaults: current.settings });
  open(conversation);
}

/** Take a reading of /status, or the error that came instead. */
export function showStatus(status, error) {
  fleet = { status, error };
  if (status || error.status === 401) setModels(status ? chatModels(status) : []);
  if (current) draw();
}

function draw() {
  const { attempt, path } = current;
  const why = (model) => fleet.error?.message ?? (fleet.status ? delay(fleet.status, model, Boolean(attempt)) : "");
  for (const view of views.splice(path.length)) view.node.remove();
  path.forEach((turn, at) => {
    if (!views[at]) $("#turns").append((views[at] = new TurnView(current, actions)).node);
    views[at].draw(turn, at === path.length - 1, attempt && why(attempt.model));
  });
  setText($("#notice"), attempt ? "" : why(chosenModel()));

  // Send and Stop each have their own place, so that no click meant for one can reach the other.
  const hadFocus = document.activeElement === (attempt ? $("#send") : $("#stop"));
  $("#send").disabled = Boolean(attempt) || !chosenModel();
  $("#stop").hidden = !attempt;
  if (hadFocus) prompt.focus();
}

const canAsk = () => !current.attempt && chosenModel() && checkSettings();

async function ask(question, { retried, changes } = {}) {
  following = true;
  prompt.focus();
  const text = await new Attempt(current, readSettings(), question, retried).run(changes);
  $("#spoken").textContent = text; // once, as a screen reader can't follow a stream
}

const actions = {
  retry(turn) {
    if (canAsk()) ask(turn.question, { retried: turn });
  },
  resend({ id, question, edit }) {
    if (!(edit.trim() || question.pictures.length) || !canAsk()) return;
    ask({ ...question, text: edit }, { changes: { [`edit:${id}`]: null } });
  },
  makeRoom(turn) {
    if (!canAsk()) return;
    const path = current.path;
    const sent = path.slice(0, path.findIndex(({ id }) => id === turn.id)).filter((each) => !each.leftOut);
    current.set(Object.fromEntries(sent.slice(0, Math.ceil(sent.length / 2)).map(({ id }) => [`leftOut:${id}`, true])));
    actions.retry(turn);
  },
  moveOn({ question }) {
    if (!canAsk()) return;
    openNew();
    ask({ ...question, parent: current.lastId });
  },
};

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  const draft = current && readDraft(current);
  if (!(draft?.text.trim() || draft?.pictures.length) || !canAsk()) return;
  // The model is noted, so that the conversation comes back to it.
  ask({ ...draft, parent: current.lastId }, { changes: { draft: "", pictures: [], "setting:model": chosenModel() } });
};

$("#stop").onclick = () => current.attempt?.stop();
addEventListener("keydown", (event) => {
  // A held key, or one pressed for a dialog, an editor or another view, is not meant for the answer.
  const elsewhere = event.repeat || isComposing(event) || $("dialog[open]") || event.target.closest(".editor, #panel");
  if (event.key === "Escape" && !elsewhere && document.body.dataset.view === "chat") current?.attempt?.stop();
});

$("#new-chat").onclick = () => {
  if (current.path.length || current.get("draft") || current.get("pictures")?.length) openNew();
  prompt.focus();
};

onChange((conversation, names) => {
  $("#unsaved").hidden = !known().some((each) => each.unsaved);
  if (conversation !== current) return;
  if (conversation.deleted) return openNew();
  if (names.some((name) => name.startsWith("setting:"))) showSettings(current);
  if (names.includes("draft") || names.includes("pictures")) showDraft(current);
  draw();
});

// Leaving ends an answer, and loses what could not be saved, so the browser asks first.
const saveAnswers = () => known().forEach((each) => each.attempt?.save());
addEventListener("beforeunload", (event) => {
  saveAnswers();
  if (known().some((each) => each.attempt || each.unsaved)) event.preventDefault();
});
document.addEventListener("visibilitychange", saveAnswers); // all the warning that a phone gives

let scrolledTo = 0;
scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  following = atEnd || (following && scroller.scrollTop >= scrolledTo);
  scrolledTo = scroller.scrollTop;
};
const follower = new ResizeObserver(() => following && scroller.scrollTo(0, scroller.scrollHeight));
follower.observe($("#turns"));
follower.observe(scroller); // which a phone's keyboard shrinks

$("#base-url").textContent = url("v1");

const { id, defaults } = thisTab.get() ?? { id: newId(), defaults: latestSettings() };
const first = Conversation.withId(id);
first.load().then(() => {
  first.fill([{ name: "defaults", value: defaults }]); // one that is still empty has no records
  open(first);
  $("#settings").inert = false;
});
