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

/** Replace only the children that differ, so that focus, scrolling and a selection survive in the others. */
export function patch(parent, nodes) {
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text; // or a screen reader would say it again
}

export function copyButton(label, text) {
  const onclick = async ({ currentTarget: button }) => {
    button.textContent = (await copy(text())) ? "Copied" : "Could not copy";
    setTimeout(() => (button.textContent = label), 1500);
  };
  return h("button", { class: "quiet", type: "button", onclick }, label);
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
