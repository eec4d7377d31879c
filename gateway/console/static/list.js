// The list of conversations: opening, renaming, exporting and deleting them.

import { isOpen, open } from "./chat.js";
import { known, listed, onChange } from "./conversation.js";
import { confirmDeletion } from "./dialog.js";
import { $, button, h, isComposing, setText } from "./dom.js";
import { exportAs } from "./export.js";
import { count } from "./format.js";

const [dialog, list] = [$("#chats"), $("#chat-list")];
const rows = new WeakMap(); // by conversation

function row(conversation) {
  const [title, time] = [h("span"), h("time")];
  const choose = async () => {
    await conversation.load();
    dialog.close();
    open(conversation);
  };
  const name = button([title, time], choose, { class: "quiet name" });
  const field = h("input", { "aria-label": "Name", hidden: "", oninput: () => conversation.set({ title: field.value }) });
  const showField = (shown) => ([field.hidden, name.hidden] = [!shown, shown]);
  field.onblur = () => showField(false);
  field.onkeydown = (event) => {
    if (!["Enter", "Escape"].includes(event.key) || isComposing(event)) return;
    event.preventDefault();
    showField(false);
    name.focus();
  };
  const rename = () => {
    showField(true);
    field.value = conversation.title;
    field.focus();
    field.select();
  };
  const remove = async () => (await confirmDeletion(`Delete “${conversation.title}”?`)) && conversation.delete();
  const save = () => exportAs($("#format").value, conversation.title, [conversation]);
  const actions = h("div", { class: "actions" }, button("Rename", rename), button("Export", save), button("Delete", remove));
  const node = h("li", {}, name, field, actions);
  const draw = () => {
    const date = new Date(conversation.get("summary").time);
    setText(title, conversation.title);
    setText(time, date.toLocaleString([], { dateStyle: "medium", timeStyle: "short" }));
    node.ariaCurrent = isOpen(conversation) ? "true" : null;
    return node;
  };
  return { draw };
}

async function draw() {
  const conversations = await listed();
  for (const each of conversations) if (!rows.has(each)) rows.set(each, row(each));
  const nodes = conversations.map((each) => rows.get(each).draw());
  // Moving a row would take the focus from it.
  if (nodes.length !== list.children.length || nodes.some((node, at) => node !== list.children[at])) list.replaceChildren(...nodes);
  $("#export-all").disabled = $("#delete-all").disabled = !nodes.length;
}

$("#show-chats").onclick = async () => {
  await draw();
  dialog.showModal();
};
$("#export-all").onclick = async () => exportAs($("#format").value, "Baton chats", await listed());
$("#delete-all").onclick = async () => {
  const { length } = await listed();
  const all = known(); // as it is now, so that one begun in another tab meanwhile stays
  if (await confirmDeletion(`Delete ${count(length, "conversation")}?`)) for (const each of all) each.delete();
};
onChange((_, names) => dialog.open && (names.includes("summary") || names.includes("title")) && draw());
