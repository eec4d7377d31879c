// The message being written: its text, and the pictures that are pasted into it.

import { $, h, isEnter, setValue } from "./dom.js";

const [prompt, shelf] = [$("#prompt"), $("#pictures")];
let conversation = null;
let shelved = null;

export const readDraft = (of) => ({ text: of.get("draft") ?? "", pictures: of.get("pictures") ?? [] });

export function showDraft(shown) {
  const early = conversation ? "" : prompt.value; // typed while the page was loading
  conversation = shown;
  const { text, pictures } = readDraft(conversation);
  if (early) return conversation.set({ draft: text + early });
  setValue(prompt, text);
  prompt.style.height = "auto";
  if (text && prompt.scrollHeight) prompt.style.height = `${prompt.scrollHeight}px`; // which is 0 in another view
  if (shelved !== pictures) shelf.replaceChildren(...(shelved = pictures).map(removable));
}

function removable(src, index) {
  const label = "Remove this picture";
  const onclick = () => conversation.set({ pictures: shelved.filter((_, at) => at !== index) });
  return h("button", { type: "button", title: label, "aria-label": label, onclick }, h("img", { src, alt: "" }));
}

prompt.oninput = () => conversation?.set({ draft: prompt.value });

prompt.onkeydown = (event) => {
  if (!isEnter(event)) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};

prompt.onpaste = (event) => {
  if (event.clipboardData.getData("text/rtf")) return; // an office program's text, which comes with a picture of itself
  for (const file of event.clipboardData.files) {
    if (!file.type.startsWith("image/")) continue;
    event.preventDefault();
    const [reader, target] = [new FileReader(), conversation];
    reader.onload = () => target.set({ pictures: [...readDraft(target).pictures, reader.result] });
    reader.readAsDataURL(file);
  }
};

addEventListener("hashchange", () => requestAnimationFrame(() => conversation && showDraft(conversation)));
