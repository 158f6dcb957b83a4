// Builds and updates elements. Strings only ever become text nodes, so none can turn into markup.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter(Boolean);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

// An attribute whose value is a function is an event's listener, and one that is false or null is
// left out. So are empty children, including the number 0.
export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const replace = (parent, ...children) => parent.replaceChildren(...present(children));

function updateNode(old, wanted) {
  if (old.isEqualNode(wanted)) return;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = wanted.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    // It is the user who opens a <details>.
    if (!wanted.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  update(old, [...wanted.childNodes]);
}

// Like `replace`, but changes only what differs, so that focus and selection survive polling. An
// element that stays keeps its old listeners: give it a data-key that says what they do. Rows with
// a data-key also keep their elements when others come and go.
export function update(parent, ...children) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const unused = Map.groupBy(parent.childNodes, keyOf);
  const nodes = present(children).map((child) => {
    const wanted = child instanceof Node ? child : new Text(child);
    const old = unused.get(keyOf(wanted))?.shift();
    if (old) updateNode(old, wanted);
    return old ?? wanted;
  });
  for (const old of [...unused.values()].flat()) old.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}
