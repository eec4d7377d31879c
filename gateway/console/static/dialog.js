// What all dialogs share, and the question that comes before a deletion.

import { $ } from "./dom.js";

// A phone has no Escape key, so each has a button that closes it, and so does a tap outside it.
for (const dialog of document.querySelectorAll("dialog")) {
  const isOutside = ({ target, clientX: x, clientY: y }) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    return target === dialog && (x < left || x > right || y < top || y > bottom);
  };
  let beganOutside = false; // a selection that is dragged out of it also ends in a click
  dialog.onpointerdown = (event) => (beganOutside = isOutside(event));
  dialog.onclick = (event) => {
    if (event.target.closest(".close") || (beganOutside && isOutside(event))) dialog.close();
  };
}

export function confirmDeletion(question) {
  const dialog = $("#confirm");
  $("#confirm-title").textContent = question;
  $("#confirm-yes").onclick = () => dialog.close("yes");
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}
