// Asking for the API key.

import { getStatus, hasKey, setKey } from "./api.js";
import { $ } from "./dom.js";

const dialog = $("#key-dialog");
const form = dialog.querySelector("form");

export function askForKey() {
  if (dialog.open) return;
  form.reset();
  $("#key-error").textContent = "";
  dialog.showModal();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const key = form.elements.key.value.trim();
  try {
    await getStatus(key);
    setKey(key);
    dialog.close();
  } catch (error) {
    $("#key-error").textContent = error.status === 401 ? "The server refused that key." : error.message;
    form.elements.key.select();
  }
};

dialog.onclose = () => ($("#change-key").hidden = false);
$("#change-key").onclick = askForKey;
$("#change-key").hidden = !hasKey();

/** Resolves once there is a key, however often the dialog is dismissed first. */
export async function waitForKey() {
  setKey(null);
  askForKey();
  while (dialog.open || !hasKey()) {
    await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  }
}
