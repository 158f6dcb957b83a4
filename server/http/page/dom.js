// Builds elements. Strings only ever become text nodes, so no name can turn into markup.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

// An attribute whose value is a function is an event's listener. Empty children are left out.
export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function scaled(value, unit) {
  const step = Math.min(Math.max(Math.floor(Math.log10(value) / 3), 0), 4);
  return `${Number((value / 1000 ** step).toPrecision(3))} ${["", ..."kMGT"][step]}${unit}`;
}
