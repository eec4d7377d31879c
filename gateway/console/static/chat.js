// The conversation: sending, stopping, retrying and scrolling.

import { url } from "./api.js";
import { $, setText } from "./dom.js";
import { buildRequest, checkSettings, hasModel, isInstruct, setModels } from "./settings.js";
import { Turn } from "./turn.js";

const [prompt, scroller] = [$("#prompt"), $("#scroller")];
const turns = [];
let running = null; // the AbortController of the answer under way
let following = true; // until the user scrolls up to read

/** Offer the models that generate text, and say so if there is none. */
export function showModels({ workers }) {
  const names = [...new Set(workers.filter((worker) => worker.task === "generate").map((worker) => worker.model))];
  const loading = !workers.length || workers.some((worker) => !worker.task);
  setModels(names);
  const reason = loading ? "Waiting for a model to load." : "No model here generates text, so there is none to chat with.";
  setText($("#notice"), names.length ? "" : reason);
  reflect();
}

const canAsk = () => !running && hasModel() && checkSettings();

async function ask(text) {
  // A turn with no answer is left out, since many templates insist that roles alternate.
  const history = (isInstruct() ? [] : turns.filter((turn) => turn.text)).flatMap((turn) => [
    { role: "user", content: turn.prompt },
    { role: "assistant", content: turn.text },
  ]);
  const turn = new Turn(text, buildRequest([...history, { role: "user", content: text }]), retry);
  turns.push(turn);
  $("#turns").append(turn.node);
  following = true;
  running = new AbortController();
  reflect();
  await turn.run(running.signal);
  running = null;
  reflect();
  $("#spoken").textContent = turn.text; // once, as a screen reader can't follow a stream
}

function retry() {
  if (!canAsk()) return;
  const last = turns.pop();
  last.node.remove();
  ask(last.prompt);
  prompt.focus();
}

function reflect() {
  const hadFocus = document.activeElement === (running ? $("#send") : $("#stop"));
  $("#send").hidden = Boolean(running);
  $("#send").disabled = !hasModel();
  $("#stop").hidden = !running;
  if (hadFocus) prompt.focus();
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  if (!prompt.value.trim() || !canAsk()) return;
  ask(prompt.value);
  prompt.value = "";
  fitPrompt();
};

// Safari ends a composition before the key that ends it arrives, and tells that key only by its code.
const isComposing = (event) => event.isComposing || event.keyCode === 229;

prompt.oninput = fitPrompt;
prompt.onkeydown = (event) => {
  // Enter also picks a word in an input method, and a phone has no Shift+Enter for a new line.
  if (event.key !== "Enter" || event.shiftKey || isComposing(event) || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};

$("#stop").onclick = () => running?.abort();
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !isComposing(event) && !$("dialog[open]")) running?.abort();
});

$("#clear").onclick = () => {
  running?.abort();
  for (const turn of turns.splice(0)) turn.node.remove();
  prompt.focus();
};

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
reflect();
