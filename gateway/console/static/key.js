// Asking for the API key, and forgetting it.

import { getStatus, hasKey, setKey } from "./api.js";
import { $ } from "./dom.js";

const dialog = $("#key-dialog");
const form = dialog.querySelector("form");
const field = form.elements.key;
let refused = false;

export function askForKey(title = refused ? "This server needs an API key" : "Change the key") {
  if (dialog.open) return;
  $("#key-title").textContent = title;
  $("#key-error").textContent = "";
  $("#forget-key").hidden = !hasKey();
  dialog.showModal();
  field.select();
}

/** Take the outcome of a reading of /status. The dialog opens once for a refusal, and never over a message being typed. */
export function showRefusal(now) {
  const was = refused;
  refused = now;
  const isTyping = document.activeElement.matches("textarea, input") && document.activeElement.value;
  if (refused && !was && !isTyping) askForKey();
  if (was && !refused && !field.value) dialog.close();
  $("#change-key").hidden = !refused && !hasKey();
}

function finish(key) {
  form.reset();
  dialog.close();
  setKey(key);
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const key = field.value.trim();
  try {
    await getStatus(key);
    finish(key);
  } catch (error) {
    $("#key-error").textContent = error.status === 401 ? "The server refused that key." : error.message;
    field.select();
  }
};

$("#forget-key").onclick = () => {
  refused = true; // as the user expects, so the dialog needn't come back to say it
  finish(null);
};
$("#change-key").onclick = () => askForKey();
$("#change-key").hidden = !hasKey();
