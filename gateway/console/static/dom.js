// Building and updating nodes. A string always becomes a text node, so nothing that a model writes is ever markup.

export const $ = (selector) => document.querySelector(selector);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined) continue;
    if (name.startsWith("--")) node.style.setProperty(name, value); // the page's policy forbids a style attribute
    else if (typeof value === "function") node[name] = value;
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/**
 * Make a node's children like `nodes`, in place, so that a click, focus, scrolling and a selection outlast the change.
 * An element that stays keeps its handlers, so they must not depend on what it held when it was made.
 */
export function patch(parent, nodes) {
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof Text) patchText(old, node.data);
    else if (!old.isEqualNode(node)) patchElement(old, node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function patchText(old, text) {
  if (!text.startsWith(old.data)) old.data = text;
  else if (text.length > old.length) old.appendData(text.slice(old.length));
}

function patchElement(old, node) {
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (name === "style") old.style.cssText = value;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (!old.matches(".copy")) patch(old, [...node.childNodes]); // which may be saying "Copied"
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text; // or a screen reader would say it again
}

export function setValue(field, value) {
  if (field.value !== value) field.value = value; // or the caret would jump
}

// Safari ends a composition before the key that ends it arrives, and tells that key only by its code.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** Whether a key means "send". Enter also picks a word in an input method, and a phone has no Shift+Enter. */
export const isEnter = (event) =>
  event.key === "Enter" && !event.shiftKey && !isComposing(event) && !matchMedia("(pointer: coarse)").matches;

export function download(name, blob) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function button(label, onclick, attributes = {}) {
  // A growing answer moves its buttons, even between a press and its release.
  const onpointerdown = ({ currentTarget, pointerId }) => currentTarget.setPointerCapture(pointerId);
  return h("button", { class: "quiet", type: "button", onclick, onpointerdown, ...attributes }, label);
}

/** `text` is called with the button. If it gives nothing, the clipboard keeps what it has. */
export function copyButton(label, text) {
  const onclick = async ({ currentTarget: node }) => {
    const value = text(node);
    node.textContent = !value ? "Nothing to copy" : (await copy(value)) ? "Copied" : "Could not copy";
    setTimeout(() => (node.textContent = label), 1500);
  };
  return button(label, onclick, { class: "quiet copy" });
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Browsers have no `clipboard` on plain HTTP, which is how a server on another machine is often reached.
    const [focused, area] = [document.activeElement, h("textarea", { class: "unseen" }, text)];
    document.body.append(area);
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    focused.focus();
    return copied;
  }
}

/** Storage that does nothing where the browser forbids it. `kind` is "localStorage" or "sessionStorage". */
export function stored(kind, name) {
  const attempt = (action) => {
    try {
      return action(window[kind]);
    } catch {
      return null;
    }
  };
  return {
    get: () => attempt((storage) => JSON.parse(storage.getItem(`baton.${name}`))),
    set: (value) => attempt((storage) => storage.setItem(`baton.${name}`, JSON.stringify(value))),
  };
}
