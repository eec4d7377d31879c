// The model, the mode and the sampling settings. They are remembered in this browser.

import { $, h, patch, stored } from "./dom.js";

const NUMBERS = ["temperature", "top_p", "top_k", "repetition_penalty", "max_tokens"];
const UNUSED_WHEN_GREEDY = ["temperature", "top_p", "top_k"];

const form = $("#settings");
const fields = form.elements;
const saved = stored("localStorage", "settings");
let chosenModel = saved.get()?.model;

export const isInstruct = () => fields.mode.value === "instruct";
export const hasModel = () => Boolean(fields.model.value);

/** Offer these models, and keep the user's choice if it is among them. */
export function setModels(names) {
  const options = names.map((name) => h("option", { value: name }, name));
  patch(fields.model, names.length ? options : [h("option", { value: "" }, "No model")]);
  if (names.includes(chosenModel) && fields.model.value !== chosenModel) fields.model.value = chosenModel;
}

/** Whether all the settings can be sent. If not, the user is shown the one that can't. */
export function checkSettings() {
  if (!form.checkValidity()) showPanel(true);
  return form.reportValidity();
}

/** A field left empty is left out, so that the server's default applies. */
export function buildRequest(messages) {
  const system = fields.system.value.trim() ? [{ role: "system", content: fields.system.value }] : [];
  const request = { model: fields.model.value, messages: [...system, ...messages], stream: true };
  for (const name of NUMBERS) {
    if (fields[name].value && !fields[name].disabled) request[name] = fields[name].valueAsNumber;
  }
  if (fields.greedy.checked) request.temperature = 0;
  return request;
}

function showPanel(shown) {
  $("#panel").hidden = !shown;
  $("#show-settings").ariaExpanded = shown;
}

function reflect() {
  for (const name of UNUSED_WHEN_GREEDY) fields[name].disabled = fields.greedy.checked;
  $("#prompt").placeholder = isInstruct() ? "Give an instruction" : "Send a message";
  // A dot, since settings from an earlier visit would otherwise act unseen.
  const changed = fields.greedy.checked || ["system", ...NUMBERS].some((name) => fields[name].value);
  $("#show-settings").classList.toggle("changed", changed);
}

form.oninput = ({ target }) => {
  if (target === fields.model) chosenModel = target.value;
  const texts = Object.fromEntries(["mode", "system", ...NUMBERS].map((name) => [name, fields[name].value]));
  saved.set({ texts, greedy: fields.greedy.checked, model: chosenModel });
  reflect();
};
form.onsubmit = (event) => event.preventDefault();
$("#show-settings").onclick = () => showPanel($("#panel").hidden);

for (const [name, value] of Object.entries(saved.get()?.texts ?? {})) if (fields[name]) fields[name].value = value;
fields.greedy.checked = Boolean(saved.get()?.greedy);
reflect();
setModels([]);
