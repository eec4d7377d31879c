// The model, the mode and the sampling settings. Each conversation has its own, and a new tab starts with the latest.

import { $, h, patch, setValue, stored } from "./dom.js";
import { NUMBERS, UNUSED_WHEN_GREEDY } from "./request.js";

const TEXTS = ["system", ...NUMBERS];

const form = $("#settings");
const fields = form.elements;
const latest = stored("localStorage", "settings");
let conversation = null;
let models = [];

export const chosenModel = () => fields.model.value;

export function latestSettings() {
  const { texts, ...rest } = latest.get() ?? {};
  return { ...texts, ...rest };
}

/** What the form shows, which is what is sent. */
export function readSettings() {
  const texts = Object.fromEntries(["model", "mode", ...TEXTS].map((name) => [name, fields[name].value]));
  return { ...texts, greedy: fields.greedy.checked };
}

export function showSettings(shown) {
  conversation = shown;
  const settings = conversation.settings;
  for (const name of TEXTS) setValue(fields[name], settings[name] ?? "");
  for (const name of UNUSED_WHEN_GREEDY) fields[name].disabled = Boolean(settings.greedy);
  fields.greedy.checked = Boolean(settings.greedy);
  fields.mode.value = settings.mode ?? "chat";
  if (models.includes(settings.model)) setValue(fields.model, settings.model);
  $("#prompt").placeholder = settings.mode === "instruct" ? "Give an instruction" : "Send a message";
  // A dot, since settings from an earlier visit would otherwise act unseen.
  $("#show-settings").classList.toggle("changed", ["greedy", ...TEXTS].some((name) => settings[name]));
}

/** Offer these models, and keep the user's choice if it is among them. */
export function setModels(names) {
  if (JSON.stringify(names) === JSON.stringify(models)) return;
  const before = chosenModel();
  models = names;
  const options = names.map((name) => h("option", { value: name }, name));
  patch(fields.model, names.length ? options : [h("option", { value: "" }, "No model")]);
  fields.model.value = [conversation?.settings.model, before].find((name) => names.includes(name)) ?? names[0] ?? "";
}

/** Whether all the settings can be sent. If not, the user is shown the one that can't. */
export function checkSettings() {
  if (!form.checkValidity()) showPanel(true);
  return form.reportValidity();
}

function showPanel(shown) {
  $("#panel").hidden = !shown;
  $("#show-settings").ariaExpanded = shown;
}

// Only the field that changed is written, since this tab's copy of the others may be old.
form.oninput = ({ target: { name } }) => {
  const value = readSettings()[name];
  latest.set({ ...latestSettings(), [name]: value });
  conversation.set({ [`setting:${name}`]: value });
};
form.onsubmit = (event) => event.preventDefault();
$("#show-settings").onclick = () => showPanel($("#panel").hidden);
